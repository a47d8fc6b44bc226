"""Finding the run, and the checkpoint to go on from."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import CkptError, NotFoundError, UnsupportedError
from ckpttools.health.report import CheckpointReport, RunReport, errors_in
from ckpttools.health.run import TRAINING_FAULTS, examine_run
from ckpttools.health.saves import find_saves
from ckpttools.resuming.record import IN_RUN, WHERE_STARTED, read_record
from ckpttools.tensors.stream import Progress
from ckpttools.wording import command, listed

_FRAMEWORKS = ("trainer", "accelerate", "deepspeed")


@dataclass(frozen=True)
class Choice:
    """`run` is the folder that holds `checkpoint`."""

    run: Path
    checkpoint: CheckpointReport
    reason: str


def saved_in(run: Path) -> list[Path]:
    return [save.path for save in find_saves(run)]


def saved_in_any(runs: Iterable[Path]) -> set[Path]:
    """An earlier run may be gone, or out of reach."""
    found: set[Path] = set()
    for run in runs:
        with suppress(CkptError, OSError):
            found.update(saved_in(run))
    return found


def examine(run: Path, *, quick: bool, progress: Progress | None = None) -> RunReport | None:
    return examine_run(run, quick=quick, progress=progress) if saved_in(run) else None


def locate_run(given: Path | None) -> tuple[Path, Path | None]:
    """The run folder, and the checkpoint if that is what was named."""
    path = _run_started_here() if given is None else given.resolve()
    if not path.is_dir():
        raise NotFoundError("not_a_run", f"{path} is not a folder.", "Name the training's output folder.", path)
    named = next((save for save in saved_in(path) if path.is_relative_to(save)), None)
    if named is not None and saved_in(named.parent) == [named.parent]:  # The tag inside a checkpoint.
        named = named.parent
    run = path if named is None else named.parent
    # Accelerate's automatic naming saves one level down, in a folder that may hold nothing else.
    is_automatic = run.name == "checkpoints" and any(run.glob("checkpoint_[0-9]*"))
    return run.parent if is_automatic else run, named


def _run_started_here() -> Path:
    here = Path.cwd()
    if (here / IN_RUN).exists():
        return here
    found = read_record(here / WHERE_STARTED)
    if found and found.record.run is not None:
        return found.record.run
    if saved_in(here):
        return here
    reason = "The training last started here saved no checkpoint." if found else f"{here} holds no run, nor a record."
    raise NotFoundError("no_run", reason, "Name the training's output folder: `ckpt resume RUN`.", here)


def last_good(
    run: Path, report: RunReport | None, *, stays_in_fp16: bool, too_late: Collection[Path] = ()
) -> Choice | None:
    """`too_late` are the saves made after the watch saw the run start to die."""
    saves = report.checkpoints if report else []
    usable = [save for save in saves if save.status == "good" and save.resumable and save.path not in too_late]
    calm = [save for save in usable if not (stays_in_fp16 and save.recent_overflow)]
    if not usable:
        return None
    chosen = (calm or usable)[-1]
    later = saves[saves.index(chosen) + 1 :]
    if not later:
        return Choice(run, chosen, "it is the newest checkpoint, and it is good")
    return Choice(
        run, chosen, f"it is the last good one before step {later[0].step} ({_objection(later[0], too_late)})"
    )


def _objection(save: CheckpointReport, too_late: Collection[Path]) -> str:
    if save.status != "good":
        return save.reason
    if not save.resumable:
        return "no optimizer state"
    return "saved as the run began to die" if save.path in too_late else "saved just after an overflow"


def as_asked(run: Path, report: RunReport | None, step: int | None, path: Path | None) -> Choice:
    saves = report.checkpoints if report else []
    matching = [save for save in saves if step in (None, save.step) and path in (None, save.path)]
    if not matching:
        fix = f"Its steps are {listed((save.step for save in saves), 20)}." if saves else "Name the run's folder."
        raise NotFoundError("no_such_step", f"{path or run} has no checkpoint of step {step}.", fix, run)
    chosen = matching[-1]
    # A verdict on the training can be overruled. Missing state cannot: Trainer would carry on without it.
    damage = [finding.message for finding in errors_in(chosen.findings) if finding.code not in TRAINING_FAULTS]
    if damage or (chosen.status == "good" and not chosen.resumable):
        message = damage[0] if damage else f"{chosen.path} has no optimizer state, so training cannot go on from it."
        raise UnsupportedError("not_resumable", message, "Choose another step with `--step`.", chosen.path)
    return Choice(run, chosen, "you asked for it")


def require_supported(choice: Choice) -> None:
    save = choice.checkpoint
    if save.framework not in _FRAMEWORKS:
        raise UnsupportedError(
            "unsupported_framework",
            f"{save.path} was saved by {save.framework}; ckpt resumes Trainer, Accelerate and DeepSpeed.",
            "Give that checkpoint to the script yourself.",
            save.path,
        )


def no_good_checkpoint(run: Path, report: RunReport | None) -> NotFoundError:
    if report is None:
        return NotFoundError("no_checkpoint", f"{run} holds no checkpoint.", "Name the training's output folder.", run)
    return NotFoundError(
        "no_good_checkpoint",
        f"No checkpoint in {run} is good enough to resume from, so nothing was launched.",
        f"{command('ckpt', 'doctor', run)} says why. To overrule it, name a step with `--step`.",
        run,
    )


def saved_since(step: int, save_steps: Mapping[Path, int]) -> set[Path]:
    return {path for path, saved_at in save_steps.items() if saved_at >= step}
