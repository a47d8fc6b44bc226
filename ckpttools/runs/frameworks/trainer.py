"""transformers' Trainer, and the trainers that are built on it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckpttools.errors import DamagedError, UnsupportedError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.tree import attributes_of
from ckpttools.layouts import Weights, find_weights
from ckpttools.log import Entry
from ckpttools.runs.framework import (
    Framework,
    History,
    ResumeSupport,
    has_optimizer,
    has_portable_fsdp_state,
    tags_among,
)
from ckpttools.storage.catalog import Folder
from ckpttools.storage.long_json import read_json_around

TRAINER_CHECKPOINT = re.compile(r"checkpoint-\d+")
TRAINER_STATE = "trainer_state.json"
_ARGUMENTS = "training_args.bin"
SIGNS_OF_TRAINER = (TRAINER_STATE, _ARGUMENTS, "rng_state.pth", "rng_state_0.pth")

_WELL_ABOVE_ZERO = 0.01
_SIGNS_OF_REINFORCEMENT = frozenset(("reward", "kl", "objective/kl", "objective/scores"))
# fp16 skips this many steps, or a few less, while its loss scale settles.
_SKIPPED_STEPS = 20


class _Trainer(Framework):
    name = "trainer"
    title = "Trainer"
    resume = ResumeSupport(saves_on_request=True)
    random_state = re.compile(r"rng_state(?:_(\d{1,6}))?\.pth")

    def wrote(self, folder: Folder, weights: list[Weights]) -> bool:
        # A run folder can hold the state file and the final model too, but no optimizer or random state.
        if any(map(TRAINER_CHECKPOINT.fullmatch, folder.names)):
            return False
        if any(map(TRAINER_CHECKPOINT.fullmatch, (folder.name, folder.catalog.real_path(folder.path).name))):
            return any(name in folder for name in SIGNS_OF_TRAINER)
        has_state = self.random_states(folder.names) or "optimizer.pt" in folder or "scheduler.pt" in folder
        return TRAINER_STATE in folder and bool(has_state)

    def recorded_step(self, folder: Folder) -> int | None:
        with suppress(DamagedError):
            step = trainer_state(folder).get("global_step")
            return step if type(step) is int else None
        return None

    def is_model_only(self, folder: Folder, weights: list[Weights]) -> bool:
        # The state file is written last, so this is `save_only_model` and no save that was cut short.
        has_state = tags_among(weights) or any(n.startswith(("optimizer", "scheduler", "rng_")) for n in folder.names)
        return TRAINER_STATE in folder and not has_state

    def required(self, folder: Folder, weights: list[Weights], *, is_model_only: bool) -> list[str]:
        present = {
            "its weights": any(found.is_model for found in weights) or "pytorch_model_fsdp.bin" in folder,
            TRAINER_STATE: TRAINER_STATE in folder,
            "optimizer.pt": is_model_only or has_optimizer(folder, weights),
            # Without it Trainer skips the optimizer's state too. DeepSpeed may keep the scheduler in its own files.
            "scheduler.pt": is_model_only or "scheduler.pt" in folder or bool(tags_among(weights)),
        }
        return [name for name, is_there in present.items() if not is_there]

    def leftovers(self, folder: Folder, weights: list[Weights]) -> list[Path]:
        tags, ranks = tags_among(weights), self.random_states(folder.names)
        has_two_optimizers = bool(tags) and "optimizer.pt" in folder
        arguments = _arguments(folder) if has_two_optimizers or "scaler.pt" in folder or len(ranks) > 1 else {}
        names = []
        if has_two_optimizers and "deepspeed" in arguments:
            uses_deepspeed = arguments["deepspeed"] or arguments.get("deepspeed_plugin")
            names += ["optimizer.pt"] if uses_deepspeed else ["latest", *(tag.path.name for tag in tags)]
        if "scaler.pt" in folder and arguments.get("fp16") is False and self._ends_without_overflow(folder):
            names.append("scaler.pt")
        if type(size := attributes_of(arguments.get("distributed_state")).get("num_processes")) is int:
            own = {self.random_state_name(rank, size) for rank in range(min(size, len(ranks)))}
            saved = [name for name in folder.names if self.random_states([name])]
            # A resharded copy keeps the arguments of its old launch, so the shards' own count is never overruled.
            names += [name for name in saved if name not in own and own <= {*saved} and not tags]
        return [folder.path / name for name in names]

    def final_model(self, run: Folder) -> list[Path]:
        # Where ZeRO-3 does not gather the weights, `save_model` writes a tag, from which Trainer cannot resume.
        return [tag.path for tag in tags_among(find_weights(run))] if _ARGUMENTS in run else []

    def fits_any_rank_count(self, folder: Folder) -> bool:
        return has_portable_fsdp_state(folder)

    def samples_per_rank(self, folder: Folder) -> int | None:
        arguments = _arguments(folder)
        micro_batch, parts = arguments.get("per_device_train_batch_size"), arguments.get("gradient_accumulation_steps")
        shares_batches = attributes_of(arguments.get("accelerator_config")).get("split_batches")
        if shares_batches or arguments.get("parallelism_config") is not None:
            return None
        return micro_batch * parts if type(micro_batch) is int and type(parts) is int else None

    def history(self, folder: Folder) -> History:
        if TRAINER_STATE not in folder:
            return History()
        losses = _LossLog()
        state = read_json_around(folder.file(TRAINER_STATE), "log_history", losses.add)
        counts = {key: value for key, value in state.items() if type(value) is int}
        return History(
            losses.points,
            folder.path / TRAINER_STATE,
            counts.get("save_steps"),
            counts.get("global_step"),
            losses.is_reinforcement,
            losses.nan_gradients_at_end,
        )

    def doubts(self, folder: Folder, step: int, history: History, optimizer_steps: dict[Path, int]) -> Iterator[Entry]:
        if not self.random_states(folder.names) and "scheduler.pt" in folder:
            message = f"{folder.path} has no random state for rank 0, so a resume will not replay exactly."
            yield Entry("warning", "missing_file", message, "Copy those files from their nodes.", folder.path)
        # The optimizer tells a state file from another save from a folder that was only renamed.
        if history.step not in (None, step) and optimizer_steps.get(folder.path / "optimizer.pt") == step:
            message = f"{history.file} is of step {history.step:,}, so a resume from step {step:,} would count from it."
            yield Entry("warning", "stale_state", message, "Copy the right file into place.", history.file)
        interval = history.steps_between_saves or _SKIPPED_STEPS
        too_far_behind = (max if "scaler.pt" in folder else min)(interval, _SKIPPED_STEPS)
        path = folder.path / "optimizer.pt"
        if step and not 0 <= step - optimizer_steps.get(path, step) < too_far_behind:
            message = f"{path} has counted {optimizer_steps[path]:,} steps, but the checkpoint is of step {step:,}."
            fix = "Unless the training skipped steps or restarted its optimizer, copy the right file into place."
            yield Entry("warning", "stale_optimizer", message, fix, path)

    def random_state_name(self, rank: int, world_size: int) -> str:
        return f"rng_state_{rank}.pth" if world_size > 1 else "rng_state.pth"

    def _ends_without_overflow(self, folder: Folder) -> bool:
        """Return True if the last logged gradient is finite. A launcher can turn on fp16 behind the arguments' back."""
        losses = _LossLog()
        with suppress(DamagedError):
            if TRAINER_STATE in folder:
                read_json_around(folder.file(TRAINER_STATE), "log_history", losses.add)
        return math.isfinite(losses.last_norm)


TRAINER = _Trainer()


def trainer_state(folder: Folder) -> dict[str, Any]:
    """Return the state file without its log, or nothing if there is no such file."""
    return read_json_around(folder.file(TRAINER_STATE), "log_history", bool) if TRAINER_STATE in folder else {}


class _LossLog:
    """The losses in Trainer's log, which by default shows a NaN loss as 0.0.

    A gradient norm that is not finite betrays that. Where none is logged, a fall to exactly 0.0 from well above does.
    """

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self.last_norm = math.nan
        self.is_reinforcement = False
        self.nan_gradients_at_end = 0
        self._last_nonzero = 0.0

    def add(self, entry: object) -> None:
        if isinstance(entry, dict) and "loss" in entry and type(entry.get("step")) is int:
            loss, norm = _number(entry["loss"]), entry.get("grad_norm")
            self.last_norm = _number(norm)
            self.is_reinforcement |= not _SIGNS_OF_REINFORCEMENT.isdisjoint(entry)
            has_nan_gradient = norm is not None and not math.isfinite(self.last_norm)
            self.nan_gradients_at_end = self.nan_gradients_at_end + 1 if has_nan_gradient else 0
            fell_to_zero = self._last_nonzero > _WELL_ABOVE_ZERO and not self.is_reinforcement
            is_masked = fell_to_zero if norm is None else has_nan_gradient
            self.points.append((entry["step"], math.nan if loss == 0 and is_masked else loss))
            self._last_nonzero = loss or self._last_nonzero


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _arguments(folder: Folder) -> dict[str, Any]:
    with suppress(DamagedError, UnsupportedError):  # Doctor reports that of the file itself.
        return attributes_of(read_torch_file(folder.file(_ARGUMENTS)).tree) if _ARGUMENTS in folder else {}
    return {}
