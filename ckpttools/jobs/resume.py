"""`ckpt resume`."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ckpttools import fixes
from ckpttools.errors import CkptError, NotFoundError, StorageError, UsageError
from ckpttools.health.report import RunReport
from ckpttools.jobs.reshard import reshard
from ckpttools.resuming import choose, escalate, run_folder
from ckpttools.resuming.attempts import Attempts, Supervision
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.command import check_words, require_runnable, require_single_supervisor, stated_rank_count
from ckpttools.resuming.download import Download, with_local_run
from ckpttools.resuming.plan import Plan, make_plan
from ckpttools.resuming.record import FoundRecord, Record, record_for
from ckpttools.resuming.result import TrainingResult
from ckpttools.storage.address import StrPath, Url, path_of


def resume(
    run: StrPath | None = None,
    command: Sequence[str] = (),
    *,
    lr_scale: float | None = None,
    precision: Literal["fp32", "bf16", "script"] | None = None,
    fp32_steps: int | None = None,
    split_batch: int | None = None,
    gradient_checkpointing: bool | None = None,
    step: int | None = None,
    trained_on: int | None = None,
    output: StrPath | None = None,
    auto: bool = False,
    max_attempts: int = 5,
    grace_seconds: float = 30,
    quick: bool = False,
    dry_run: bool = False,
    stdout_to_stderr: bool = False,
    confirm: Callable[[str], bool] = lambda _: False,
    say: Callable[[str], None] = lambda _: None,
    alert: Callable[[str], None] | None = None,
    show_diagnosis: Callable[[RunReport], None] = lambda _: None,
    progress: Callable[[int, int], None] | None = None,
) -> TrainingResult:
    """Continue a training from its last good step, in a new run folder. No checkpoint of `run` changes.

    A change left as None is inherited from the resume that made `run`. A training that fails is a result; `CkptError`
    is for one that could not be resumed as asked.

    Args:
        run: The run folder, or one of its checkpoints, on a disk or in a bucket. By default the run that was last
            started here.
        command: The command that started the training. By default the recorded one.
        lr_scale: The factor on the script's own learning rate.
        precision: What to compute in. `script` drops the precision that an earlier resume set.
        fp32_steps: Compute in fp32 for this many steps, and then as the script does.
        split_batch: Split the micro-batch in this many parts, and keep the global batch.
        gradient_checkpointing: Recompute activations to save memory.
        step: The step to resume from, in place of the last good one.
        trained_on: The number of ranks, for an Accelerate loop that saves on its main process alone.
        output: The new run folder. By default `RUN-resume-1` beside the old one.
        dry_run: Plan the launch, and start nothing.
        confirm: Asked before a command that somebody else recorded is run.
        auto: Watch the training; when it dies, roll back and try a remedy.
        max_attempts: The launches that `auto` may use.
        grace_seconds: How long the ranks get to stop before they are killed.
        quick: Judge checkpoints as `doctor` does with `quick`.
        stdout_to_stderr: Send the training's standard output to standard error.
        say: Gets each message as it arises.
        alert: Gets the warnings and the command that is about to run, in place of `say`.
        show_diagnosis: Gets doctor's report on the run.
        progress: Called with the bytes examined and the bytes in all.
    """
    attempts = Attempts(
        Supervision(auto, max_attempts, grace_seconds, quick, stdout_to_stderr, say, alert or say, reshard_for_launch)
    )
    words = check_words(command)
    _check_changes(lr_scale, precision, fp32_steps)
    for flag, count in (("--fp32-steps", fp32_steps), ("--split-batch", split_batch), ("--trained-on", trained_on)):
        if count is not None and count < 1:
            raise UsageError(f"`{flag}` is {count}.", "Give 1 or more.")
    source, named = choose.locate_run(None if run is None else path_of(run))
    found = _find_record(source, attempts, is_needed=not words)
    earlier_runs = _earlier_runs(source, found)

    changes = inherited = found.record.changes if found else Changes()
    if precision or fp32_steps:
        forced = None if precision == "script" else precision or "fp32"
        changes = replace(changes, precision=forced, precision_until_step=None)
    changes = replace(
        changes,
        lr_scale=lr_scale or changes.lr_scale,
        split_batch=split_batch or changes.split_batch,
        gradient_checkpointing=changes.gradient_checkpointing
        if gradient_checkpointing is None
        else gradient_checkpointing,
    )

    if found and not found.trusted and inherited != Changes():
        attempts.warn(f"{found.path} was not written by you on this machine, and has changes to inherit: {inherited}.")

    def chosen(report: RunReport | None) -> choose.Choice:
        if step is not None or named:
            return choose.as_asked(source, report, step, named)
        ancestors = found.record.earlier_runs if found and found.trusted and not isinstance(source, Url) else ()
        last_good = choose.last_good(source, report, stays_in_fp16=changes.precision is None)
        if not (last_good := last_good or attempts.last_good([*ancestors], changes)):
            raise choose.no_good_checkpoint(source, report)
        if unreadable := choose.unreadable_after(last_good, report):
            raise unreadable
        return last_good

    target = _new_run_folder(source, output)
    if isinstance(source, Url):
        earlier_runs = _local_forms(earlier_runs, target)
    run_folder.require_usable(target, earlier_runs, choose.saved_in_any(earlier_runs))
    report = (
        choose.examine(source, attempts.log, quick=True)
        if isinstance(source, Url)
        else attempts.examine(source, progress)
    )
    if report:
        show_diagnosis(report)
    choice = chosen(report)
    if isinstance(source, Url) and report and (words or found):
        download = Download(source, target.parent, attempts.log, say, progress)
        choice, report = download.chosen(report, chosen, quick=quick, dry_run=dry_run)
        earlier_runs, words = (choice.run, *earlier_runs), with_local_run(words, source, choice.run)
    if choice.checkpoint.status != "good":
        attempts.warn(f"{choice.checkpoint.path} is not a good checkpoint: {choice.checkpoint.reason}.")
    if fp32_steps:
        changes = replace(changes, precision_until_step=choice.checkpoint.step + fp32_steps)
    if auto and changes == inherited and report and escalate.died_of_numerics(report):
        # Unchanged, the run would die again at the same step.
        changes = escalate.after_numerical_death(changes, changes.precision)

    if words:
        record = Record(words, Path.cwd(), None, earlier_runs, changes)
    elif found:
        record = replace(found.record, earlier_runs=earlier_runs, changes=changes)
    else:
        raise _no_command(source, choice, changes, auto=auto)
    record = replace(record, world_size=trained_on or (found.record.world_size if found else None))
    plan = make_plan(record, target, choice, stated_rank_count(record.command), auto=auto)
    _warn_of_limits(plan, attempts)
    if dry_run:
        return attempts.dry_run(plan)
    if found and not words and not found.trusted:
        _require_consent(found, confirm)
    require_single_supervisor()
    require_runnable(record.command, record.cwd, needs_hook=True)
    return attempts.resume(plan)


def reshard_for_launch(checkpoint: Path, output: Path, world_size: int) -> list[str]:
    return reshard(checkpoint, output, world_size=world_size).warnings


def _check_changes(lr_scale: float | None, precision: str | None, fp32_steps: int | None) -> None:
    if lr_scale is not None and not 0 < lr_scale < math.inf:
        raise UsageError(f"`--lr-scale` is {lr_scale}.", "Give a number above 0, such as 0.5.")
    if precision not in (None, "fp32", "bf16", "script"):
        raise UsageError(f"{precision!r} is not a precision.", "Give fp32, bf16 or script.")
    if fp32_steps is not None and precision not in (None, "fp32"):
        raise UsageError("`--fp32-steps` asks for fp32, and another precision was given too.", "Leave one out.")


def _find_record(run: Path, attempts: Attempts, *, is_needed: bool) -> FoundRecord | None:
    try:
        return record_for(run)
    except CkptError as error:
        if is_needed or isinstance(error, StorageError):
            raise
        attempts.warn(f"{error.message} No earlier change is inherited.")
        return None


def _earlier_runs(source: Path, found: FoundRecord | None) -> tuple[Path, ...]:
    """Return the runs that led here, newest first. One that was moved keeps its first name in its command."""
    recorded = (found.record.run, *found.record.earlier_runs) if found else ()
    return tuple(dict.fromkeys(filter(None, (source, *recorded))))


def _new_run_folder(source: Path, output: StrPath | None) -> Path:
    if output is None:
        return run_folder.default_output(Path.cwd() / source.name if isinstance(source, Url) else source)
    if isinstance(target := path_of(output), Url):
        raise UsageError(f"A training cannot save into {target}.", "Pass `--output` a folder on a disk.")
    return run_folder.absolute(target)


def _local_forms(runs: tuple[Path, ...], target: Path) -> tuple[Path, ...]:
    """Replace a run in a bucket with the folder of its name, which is where a command most likely has it."""
    local = (Path.cwd() / run.name if isinstance(run, Url) else run for run in runs)
    return tuple(run for run in dict.fromkeys(local) if run != target)


def _no_command(run: Path, choice: choose.Choice, changes: Changes, *, auto: bool) -> NotFoundError:
    line = [
        "ckpt",
        "resume",
        fixes.as_typed(run),
        "--step",
        str(choice.checkpoint.step),
        *changes.flags(choice.checkpoint.step),
    ]
    return NotFoundError(
        "no_command",
        f"Step {choice.checkpoint.step} is the one to resume from, but checkpoints do not record the training command.",
        f"Complete this line with it: `{shlex.join([*line, *(['--auto'] if auto else [])])} -- COMMAND`. "
        "Next time, start with `ckpt run -- COMMAND`.",
        run,
    )


def _require_consent(found: FoundRecord, confirm: Callable[[str], bool]) -> None:
    recorded = f"{fixes.command(*found.record.command)} in {found.record.cwd}"
    if not confirm(f"{found.path} was not written by you on this machine. It would run {recorded}."):
        raise CkptError(
            "untrusted_record",
            f"{found.path} was not written by you on this machine, so its command was not run: {recorded}.",
            "If you trust it, add `--yes`. Otherwise give your own command after `--`.",
            found.path,
        )


def _warn_of_limits(plan: Plan, attempts: Attempts) -> None:
    if plan.command() == plan.record.command:
        attempts.warn(
            f"No argument of the command names {plan.record.earlier_runs[0]}. Checkpoints still go to the new folder, "
            "but if the script has the old one written into it, its own writes and deletions go there."
        )
    if plan.changes.precision_until_step and not choose.support_for(plan.choice.checkpoint).saves_on_request:
        attempts.warn(
            f"Only the script can save its state, so fp32 lasts until its first save "
            f"at or after step {plan.changes.precision_until_step}."
        )
