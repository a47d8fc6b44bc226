"""`ckpt reshard`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import UnsupportedError, UsageError
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.formats.tree import mapping_of
from ckpttools.jobs.commit import Commit, write_plan
from ckpttools.layouts.destination import require_new_output
from ckpttools.layouts.model_plan import ModelPlan
from ckpttools.layouts.run_names import random_state_name, random_states
from ckpttools.layouts.zero.consolidate import Reading
from ckpttools.layouts.zero.files import is_tag_folder, list_tag, ranks_in_name
from ckpttools.layouts.zero.locate import Located, holds_zero_checkpoint, locate_tag
from ckpttools.layouts.zero.read import has_experts, model_files
from ckpttools.layouts.zero.reshard import reshard_ranks
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.storage.hub import StrPath, existing_path, local_path
from ckpttools.storage.source import SourceFile, list_folder, logging_retries
from ckpttools.storage.staging import clear_stale_staging, require_space
from ckpttools.tensors.stream import Progress
from ckpttools.tensors.writer import plan_copy


@dataclass(frozen=True)
class ReshardResult:
    output: Path
    source: Path
    stage: int
    old_world_size: int
    world_size: int
    global_batch: int | None
    """Samples a step, which the new launch should keep."""
    files: dict[str, int]
    """The size of each in bytes, by path within the output."""
    dry_run: bool
    notes: list[str]
    warnings: list[str]


def reshard(
    checkpoint: StrPath,
    output: StrPath,
    *,
    world_size: int,
    tag: str | None = None,
    trust_shards: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ReshardResult:
    """Write a ZeRO checkpoint, optimizer state and side files included, that resumes on `world_size` processes.

    `output` must be new. Tensor and pipeline parallelism stay as they are; the data-parallel ranks change.
    """
    if world_size < 1:
        raise UsageError(f"{world_size} is not a number of ranks.", "Give `--world-size` the new number of GPUs.")
    target = local_path(output)
    with logging_retries() as retries:
        located = locate_tag(existing_path(checkpoint), tag)
        reading = Reading(False, trust_shards, [] if dry_run else clear_stale_staging(target))
        require_new_output(target, located.folder, is_folder=True)
        files = list_tag(located.tag_folder)
        models = model_files(files, trust_shards=trust_shards)
        if has_experts(files, models[0]):
            message = f"{files.folder} is an expert-parallel (MoE) checkpoint, which cannot be resharded."
            raise UnsupportedError("unsupported", message, "Take its weights with `ckpt zero-to-fp32`.", files.folder)
        if world_size % len(models):
            message = f"{files.folder} is split over {len(models)} model-parallel ranks, which stay as they are."
            raise UsageError(message, f"Give a `--world-size` that is a multiple of {len(models)}.")
        name = located.tag_folder.resolve().name
        plan = ModelPlan({}, {"latest": os.fsencode(name)})
        for rank, model in enumerate(models):
            for file, tree in reshard_ranks(files.of_mp_rank(rank), model, world_size // len(models), reading):
                plan.weights[f"{name}/{file}"] = plan_torch_file(tree, keep_views=True)
        for copy_name, path in _side_files(located, name, world_size, reading.warnings):
            plan.weights[copy_name] = plan_copy(SourceFile(path))
        require_space(target, sum(plan.sizes.values()))
        if not dry_run and write_plan(plan, Commit(target, allow_non_finite=True, progress=progress)):
            reading.warnings.append("The checkpoint holds NaN or infinite values; `ckpt doctor` says where.")
    old_size, batch = reading.data_ranks * len(models), _global_batch(models[0], reading.data_ranks)
    if "scheduler.bin" in plan.weights and old_size != world_size:
        reading.warnings.append(
            "Accelerate steps a prepared scheduler once for each process, so its position in scheduler.bin is in "
            f"units of {old_size} processes. Check the learning rate after resuming."
        )
    notes = [*located.notes, *_batch_advice(batch, world_size // len(models))]
    warnings = reading.warnings + retries.warnings()
    return ReshardResult(
        target, files.folder, reading.stage, old_size, world_size, batch, plan.sizes, dry_run, notes, warnings
    )


def _side_files(located: Located, tag: str, world_size: int, warnings: list[str]) -> Iterator[tuple[str, Path]]:
    """Everything but the rank files. New ranks take the random state of the old ones in turn."""
    waiting = {located.folder: "", located.tag_folder: f"{tag}/"}
    while waiting:
        folder, prefix = waiting.popitem()
        paths = {path.name: path for path in list_folder(folder)}
        for framework in ("trainer", "accelerate"):
            by_rank = random_states(paths, framework)
            old = [paths.pop(name) for name in by_rank.values()]
            if old and max(by_rank) >= len(old):
                warnings.append(f"{folder} lacks the random state of some ranks; the others' is used in its place.")
            for rank in range(world_size if old else 0):
                yield prefix + random_state_name(framework, rank, world_size), old[rank % len(old)]
        for name, path in paths.items():
            if path.is_file() and name != "latest" and ranks_in_name(name) is None:
                yield prefix + name, path
            elif path.is_dir() and not (name.startswith(".") or path.is_symlink() or holds_zero_checkpoint(path)):
                waiting[path] = f"{prefix}{name}/"
            elif name.startswith("pytorch_model") and name != tag and is_tag_folder(path):
                warnings.append(f"{path} is another model of this run. Reshard it too, with `--tag {name}`.")


def _global_batch(model: ModelStates, data_ranks: int) -> int | None:
    config = mapping_of(model.entries.get("ds_config"))
    total, micro = config.get("train_batch_size"), config.get("train_micro_batch_size_per_gpu")
    steps = config.get("gradient_accumulation_steps", 1)
    if type(total) is int:
        return total
    return micro * steps * data_ranks if type(micro) is int and type(steps) is int else None


def _batch_advice(batch: int | None, data_ranks: int) -> list[str]:
    if batch is None:
        return []
    if batch % data_ranks:
        return [f"The global batch was {batch}, which {data_ranks} ranks cannot share evenly, so it will change."]
    return [f"To keep the global batch of {batch}, make micro-batch times accumulation steps {batch // data_ranks}."]
