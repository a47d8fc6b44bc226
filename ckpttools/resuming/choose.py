"""Finding the run, and the checkpoint to go on from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ckpttools.errors import NotFoundError, StorageError, UnsupportedError
from ckpttools.fixes import UseOption, command
from ckpttools.health.last_good import with_picked_saves_read
from ckpttools.health.report import TRAINING_FAULTS, CheckpointReport, RunReport, errors_in
from ckpttools.health.run import examine_run
from ckpttools.log import Log
from ckpttools.resuming.counted_steps import counted_step_of
from ckpttools.resuming.hook.paths import rank_in
from ckpttools.resuming.record import IN_RUN, WHERE_STARTED, read_record
from ckpttools.runs.file_saves import series_of
from ckpttools.runs.find import find_saves, run_around
from ckpttools.runs.framework import ResumeSupport
from ckpttools.runs.frameworks import FRAMEWORKS, framework_named
from ckpttools.runs.frameworks.plain import PLAIN
from ckpttools.storage.address import Url
from ckpttools.storage.catalog import Folder
from ckpttools.storage.retry import is_denied
from ckpttools.storage.stores import disk_catalog
from ckpttools.tensors.stream import Progress
from ckpttools.wording import listed


@dataclass(frozen=True)
class Choice:
    """The checkpoint to go on from, with the run folder that holds it and why it was chosen."""

    run: Path
    checkpoint: CheckpointReport
    reason: str

    @cached_property
    def counted_step(self) -> int:
        """The updates behind the checkpoint, from which the next launch counts on."""
        return counted_step_of(self.checkpoint)

    def moved(self, run: Path) -> Choice:
        """Return the same choice in a folder that its run was moved or copied to."""
        save = self.checkpoint
        tag_folder = save.tag_folder and run / save.tag_folder.relative_to(self.run)
        return Choice(
            run, replace(save, path=run / save.path.relative_to(self.run), tag_folder=tag_folder), self.reason
        )


def folder_now(path: Path, log: Log | None = None) -> Folder:
    """Return a new view of a folder, since a training keeps changing it."""
    return disk_catalog(log or Log()).folder(path)


def saved_in(run: Path, log: Log | None = None) -> list[Path]:
    folder = folder_now(run, log)
    status = folder.catalog.status(run)
    return [save.path for save in find_saves(folder)] if status and status.is_folder else []


def saved_in_any(runs: Iterable[Path]) -> set[Path]:
    """Return the saves of all the runs. An earlier one may be gone, or closed to this user."""
    found: set[Path] = set()
    for run in runs:
        try:
            found.update(saved_in(run))
        except StorageError as error:
            if not is_denied(error):
                raise
    return found


def examine(
    run: Path, log: Log, *, quick: bool, progress: Progress | None = None, as_the_watch: bool = False
) -> RunReport | None:
    if not saved_in(run, log):
        return None
    return examine_run(folder_now(run, log), log, quick=quick, progress=progress, as_the_watch=as_the_watch)


def locate_run(given: Path | None) -> tuple[Path, Path | None]:
    """Return the run folder, and the checkpoint if that is what was named."""
    disk = disk_catalog(Log())
    path = _run_started_here() if given is None else disk.real_path(disk.open(given).path)
    if (status := disk.status(path)) is None or not status.is_folder:
        raise NotFoundError("not_a_run", f"{path} is not a folder.", "Name the training's output folder.", path)
    named = next((save for save in saved_in(path) if path.is_relative_to(save)), None)
    if named is not None and saved_in(named.parent) == [named.parent]:  # The tag inside a checkpoint.
        named = named.parent
    inside = named or next((save for save in saved_in(path) if save.parent == path), None)
    return run_around(folder_now(inside)).path if inside else path, named


def _run_started_here() -> Path:
    here = Path.cwd()
    if folder_now(here).catalog.exists(here / IN_RUN):
        return here
    found = read_record(here / WHERE_STARTED)
    if found and found.record.run is not None:
        return found.record.run
    if saved_in(here):
        return here
    reason = "The training last started here saved no checkpoint." if found else f"{here} holds no run, nor a record."
    raise NotFoundError("no_run", reason, "Name the training's output folder: `ckpt resume RUN`.", here)


def is_link_to_a_sibling(save: Path) -> bool:
    return not isinstance(save, Url) and save.is_symlink() and save.is_file() and save.resolve().parent == save.parent


def _distinct_saves(report: RunReport | None) -> list[CheckpointReport]:
    """Leave out a plain loop's `latest.pt` where it only points at another save."""
    saves = report.checkpoints if report else []
    return [save for save in saves if not (save.framework == PLAIN.name and is_link_to_a_sibling(save.path))]


def _of_all_ranks(save: CheckpointReport, saves: list[CheckpointReport]) -> list[CheckpointReport]:
    """Return the saves of any step that are named as this one is, if a plain loop's ranks each write their own."""
    if save.framework != PLAIN.name or rank_in(save.path.name) is None:
        return []
    alike = [other for other in saves if series_of(other.path.name) == series_of(save.path.name)]
    ranks = {rank_in(other.path.name) for other in alike}
    return alike if ranks == set(range(len(ranks))) else []  # Otherwise it is a metric, or LoRA's rank.


def _missing_ranks(save: CheckpointReport, good: list[CheckpointReport], saves: list[CheckpointReport]) -> list[int]:
    ranks = {rank_in(other.path.name) or 0 for other in _of_all_ranks(save, saves)}
    return sorted(ranks - {rank_in(other.path.name) for other in _of_all_ranks(save, good) if other.step == save.step})


def last_good(
    run: Path, report: RunReport | None, *, stays_in_fp16: bool, too_late: Collection[Path] = ()
) -> Choice | None:
    """Choose the newest save to resume from. `too_late` are those made after the watch saw the run start to die."""
    saves = _distinct_saves(report)
    usable = [save for save in saves if save.status == "good" and save.resumable and save.path not in too_late]
    usable = [save for save in usable if not _missing_ranks(save, usable, saves)]
    calm = [save for save in usable if not (stays_in_fp16 and save.recent_overflow)]
    if not usable:
        return None
    chosen = (calm or usable)[-1]
    later = saves[saves.index(chosen) + 1 :]
    if later and (missing := _missing_ranks(later[0], [s for s in later if s.status == "good"], saves)):
        reason = f"it is the last good one before step {later[0].step} (no good file of rank {listed(missing)})"
        return Choice(run, chosen, reason)
    if not later:
        return Choice(run, chosen, "it is the newest checkpoint, and it is good")
    return Choice(
        run, chosen, f"it is the last good one before step {later[0].step} ({_objection(later[0], too_late)})"
    )


def last_good_checked(
    run: Path,
    log: Log,
    *,
    quick: bool,
    stays_in_fp16: bool,
    too_late: Collection[Path] = (),
    progress: Progress | None = None,
    as_the_watch: bool = False,
) -> tuple[Choice | None, RunReport | None]:
    """Choose as `last_good` does, reading the data of the newest saves only, until one is good.

    `as_the_watch` is for an unattended run: a rise of the loss that did not stop it must not undo it at a restart.
    """

    def pick(report: RunReport) -> list[CheckpointReport]:
        choice = last_good(run, report, stays_in_fp16=stays_in_fp16, too_late=too_late)
        if choice is None:
            return []
        alike = _of_all_ranks(choice.checkpoint, report.checkpoints)
        return [save for save in alike if save.step == choice.checkpoint.step] or [choice.checkpoint]

    report = _read_picked(examine(run, log, quick=True, as_the_watch=as_the_watch), pick, log, quick, progress)
    return last_good(run, report, stays_in_fp16=stays_in_fp16, too_late=too_late), report


def asked_checked(
    run: Path, log: Log, step: int | None, path: Path | None, *, quick: bool, progress: Progress | None = None
) -> tuple[Choice, RunReport | None]:
    """Choose as `as_asked` does, reading the data of that save alone."""
    report = examine(run, log, quick=True)
    report = _read_picked(report, lambda known: [as_asked(run, known, step, path).checkpoint], log, quick, progress)
    return as_asked(run, report, step, path), report


def _read_picked(
    report: RunReport | None,
    pick: Callable[[RunReport], list[CheckpointReport]],
    log: Log,
    quick: bool,
    progress: Progress | None,
) -> RunReport | None:
    if quick or report is None:
        return report
    return with_picked_saves_read(report, pick, lambda save: examine_save(save.path, log, progress))


def examine_save(save: Path, log: Log, progress: Progress | None) -> RunReport:
    """Read all the data of one save."""
    return examine_run(folder_now(save, log).catalog.open(save), log, progress=progress)


def unreadable_after(choice: Choice, report: RunReport | None) -> StorageError | None:
    """Return the error for a newer save that could not be read, and so may be the last good one."""
    later = (save for save in (report.checkpoints if report else []) if save.step > choice.checkpoint.step)
    failed = next((found for save in later for found in errors_in(save.findings) if found.code == "read_failed"), None)
    if failed is None:
        return None
    without = UseOption("To do without that checkpoint, pass {}.", "step", choice.checkpoint.step)
    return StorageError(failed.code, failed.message, ("Check its permissions and its mount.", without), failed.file)


def _objection(save: CheckpointReport, too_late: Collection[Path]) -> str:
    if save.status != "good":
        return save.reason
    if not save.resumable:
        return "no optimizer state"
    return "saved as the run began to die" if save.path in too_late else "saved just after an overflow"


def as_asked(run: Path, report: RunReport | None, step: int | None, path: Path | None) -> Choice:
    saves = _distinct_saves(report)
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
    if missing := _missing_ranks(chosen, saves, saves):
        message = f"Step {chosen.step} in {run} has no file of rank {listed(missing)}."
        raise UnsupportedError("not_resumable", message, "Choose another step with `--step`.", chosen.path)
    return Choice(run, chosen, "you asked for it")


def support_for(save: CheckpointReport) -> ResumeSupport:
    """Return what a resume can change under the save's framework. Raises if ckpt cannot resume that."""
    framework = framework_named(save.framework)
    if framework.resume is None:
        supported = listed(known.title for known in FRAMEWORKS if known.resume)
        message = f"{save.path} was saved by {framework.title}; ckpt resumes {supported}."
        raise UnsupportedError(
            "unsupported_framework", message, "Give that checkpoint to the script yourself.", save.path
        )
    return framework.resume


def no_good_checkpoint(run: Path, report: RunReport | None) -> NotFoundError:
    if report is None:
        return NotFoundError("no_checkpoint", f"{run} holds no checkpoint.", "Name the training's output folder.", run)
    return NotFoundError(
        "no_good_checkpoint",
        f"No checkpoint in {run} is good enough to resume from, so nothing was launched.",
        f"{command('ckpt', 'doctor', run)} says why. To overrule it, name a step with `--step`.",
        run,
    )
