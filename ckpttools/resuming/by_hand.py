"""Turning the request of `ckpt resume` into its first launch, or finding that it was begun before."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools import fixes
from ckpttools.errors import CkptError, MismatchError, NotFoundError, StorageError
from ckpttools.health.report import RunReport
from ckpttools.resuming import choose, escalate, history, run_folder
from ckpttools.resuming.attempts import Attempts
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.choose import Choice
from ckpttools.resuming.command import output_named_by, require_runnable, require_single_supervisor, stated_rank_count
from ckpttools.resuming.decision import decide
from ckpttools.resuming.download import Download, with_local_run
from ckpttools.resuming.inherited import among, marks_of
from ckpttools.resuming.journal import Journal
from ckpttools.resuming.plan import Plan, make_plan
from ckpttools.resuming.record import IN_RUN, WHERE_STARTED, FoundRecord, Record, record_for
from ckpttools.resuming.request import Request
from ckpttools.resuming.result import TrainingResult
from ckpttools.resuming.sameness import scheduler_job
from ckpttools.resuming.staging import saves_after, steps_of_saves
from ckpttools.resuming.supervision import Supervision
from ckpttools.storage.address import Url
from ckpttools.tensors.stream import Progress

_CUT_SHORT = (None, "interrupted", "crashed", "hung", "node_lost", "handed_over")


@dataclass(frozen=True)
class Dialogue:
    confirm: Callable[[str], bool]
    show_diagnosis: Callable[[RunReport], None]
    progress: Progress | None


class Resume:
    def __init__(
        self, request: Request, how: Supervision, attempts: Attempts, dialogue: Dialogue, *, dry_run: bool
    ) -> None:
        self._request, self._how, self._attempts, self._dialogue = request, how, attempts, dialogue
        self._dry_run = dry_run

    def run(self) -> TrainingResult:
        request, here = self._request, Path.cwd()
        is_requeue = (here / WHERE_STARTED).exists() and not (here / IN_RUN).exists()
        if self._how.auto and request.is_only_a_command and is_requeue and not self._dry_run:
            # The batch script of release 0.1.0. What was last started here may be another experiment.
            require_runnable(request.command, here, needs_hook=True)
            return self._attempts.start(Record(request.command, here), adopts=True)
        source, named = choose.locate_run(request.run)
        output = request.output and run_folder.absolute(request.output)
        begun = history.journal_of_request(request.digest, _on_a_disk(source), output)
        if begun and (self._how.auto or begun.outcome in _CUT_SHORT) and (result := self._go_on(begun)):
            return result
        target = source if request.in_place else output or run_folder.default_output(_on_a_disk(source))
        return self._begin(source, named, target)

    def _go_on(self, journal: Journal) -> TrainingResult | None:
        words = self._request.command
        record = replace(journal.record, command=words, cwd=Path.cwd()) if words else journal.record
        if not self._dry_run:
            self._require_launchable(record)
            return self._attempts.go_on(journal, record)
        plan = decide(replace(journal, record=record), self._how, self._attempts.log, is_rerun=True)
        return self._attempts.dry_run(plan) if isinstance(plan, Plan) else None

    def _begin(self, source: Path, named: Path | None, target: Path) -> TrainingResult:
        request, attempts, words = self._request, self._attempts, self._request.command
        found = self._usable_record(source)
        earlier_runs = _earlier_runs(source, found)
        if request.run is None:
            _require_own_run(words, earlier_runs)
        inherited = found.record.changes if found else Changes()
        changes = request.applied_to(inherited)
        ancestors = found.record.earlier_runs if found and found.trusted and not isinstance(source, Url) else ()
        before = None if isinstance(source, Url) else history.journal_about(source, ancestors)
        if isinstance(source, Url):
            earlier_runs = _local_forms(earlier_runs, target)
        if request.in_place:
            earlier_runs = earlier_runs[1:]
        else:
            run_folder.require_usable(target, earlier_runs, choose.saved_in_any(earlier_runs))

        if isinstance(source, Url):
            choice, report = self._choose_in_bucket(source, named, changes, target if words or found else None)
            earlier_runs, words = (choice.run, *earlier_runs), with_local_run(words, source, choice)
        else:
            choice, report = self._choose(source, named, changes, ancestors, before)
        save = choice.checkpoint
        if save.status != "good":
            attempts.warn(f"{save.path} is not a good checkpoint: {save.reason}.")
        if request.fp32_steps:
            changes = replace(changes, precision_until_step=choice.counted_step + request.fp32_steps)
        if self._how.auto and changes == inherited and report and escalate.died_of_numerics(report):
            # Unchanged, the run would die again at the same step.
            changes = escalate.after_numerical_death(changes, changes.precision)

        if words:
            record = Record(words, Path.cwd(), None, earlier_runs, changes)
        elif found:
            record = replace(found.record, earlier_runs=earlier_runs, changes=changes)
        else:
            raise _no_command(source, choice, changes, auto=self._how.auto)
        record = replace(record, world_size=request.trained_on or (found.record.world_size if found else None))
        plan = make_plan(record, target, choice, stated_rank_count(record.command), auto=self._how.auto)
        plan = replace(plan, skipped_steps=tuple(before.skipped_steps) if before else ())
        _warn_of_limits(plan, attempts, in_place=request.in_place)
        if self._dry_run:
            return attempts.dry_run(plan)
        if found and not found.trusted:
            _require_consent(found, self._dialogue.confirm)
        self._require_launchable(record)
        journal = self._new_journal(plan, _on_a_disk(source), before)
        return attempts.resume(plan, journal, is_recorded_command=not words)

    def _new_journal(self, plan: Plan, source: Path, before: Journal | None) -> Journal:
        save = plan.choice.checkpoint
        journal = Journal(plan.record, plan.output, self._request.digest, self._request.in_place)
        journal.asked_for, journal.scheduler_job = (save.path, save.step), scheduler_job()
        journal.origin = marks_of([save.path] if plan.choice.run == source else [])
        if (training := before.training if before else history.training_in(source)) is not None:
            journal.training = training
        if before:
            journal.skipped_steps, journal.settings, journal.files = before.skipped_steps, before.settings, before.files
            journal.too_late, journal.inherited = before.too_late - {journal.asked_for}, before.inherited
            journal.resume_flag, journal.resume_flag_takes = before.resume_flag, before.resume_flag_takes
            journal.hook = before.hook if self._request.in_place else None
        return journal

    def _usable_record(self, source: Path) -> FoundRecord | None:
        """Return the run's record. With a command of the user's own, only one that is trusted."""
        has_command = bool(self._request.command)
        found = _find_record(source, self._attempts, is_needed=not has_command)
        if found and not found.trusted and (changes := found.record.changes) != Changes():
            fate = "which are not inherited" if has_command else "to inherit"
            self._attempts.warn(
                f"{found.path} was not written by you on this machine, and has changes {fate}: {changes}."
            )
        return None if found and has_command and not found.trusted else found

    def _choose(
        self, source: Path, named: Path | None, changes: Changes, ancestors: tuple[Path, ...], before: Journal | None
    ) -> tuple[Choice, RunReport | None]:
        log, quick, progress = self._attempts.log, self._how.quick, self._dialogue.progress
        choice: Choice | None

        def last_good(run: Path) -> tuple[Choice | None, RunReport | None]:
            # Later saves of an earlier run are of a branch that was left.
            left = saves_after(run, -1) & before.too_late if before and run != source else ()
            too_late, fp16 = {path for path, _ in left}, changes.precision is None
            too_late |= among(steps_of_saves(run), before.inherited) if before and before.inherited else set()
            return choose.last_good_checked(
                run, log, quick=quick, stays_in_fp16=fp16, too_late=too_late, progress=progress
            )

        is_asked = self._request.step is not None or named
        if is_asked:
            choice, report = choose.asked_checked(
                source, log, self._request.step, named, quick=quick, progress=progress
            )
        else:
            choice, report = last_good(source)
        if report:
            self._dialogue.show_diagnosis(report)
        choice = choice or next(filter(None, (last_good(run)[0] for run in ancestors)), None)
        if choice is None:
            raise choose.no_good_checkpoint(source, report)
        if not is_asked and (unreadable := choose.unreadable_after(choice, report)):
            raise unreadable
        return choice, report

    def _choose_in_bucket(
        self, source: Url, named: Path | None, changes: Changes, target: Path | None
    ) -> tuple[Choice, RunReport | None]:
        """Choose, and download the choice beside `target` if there is one."""

        def chosen(report: RunReport | None) -> Choice:
            if self._request.step is not None or named:
                return choose.as_asked(source, report, self._request.step, named)
            if not (last_good := choose.last_good(source, report, stays_in_fp16=changes.precision is None)):
                raise choose.no_good_checkpoint(source, report)
            if unreadable := choose.unreadable_after(last_good, report):
                raise unreadable
            return last_good

        if report := choose.examine(source, self._attempts.log, quick=True):
            self._dialogue.show_diagnosis(report)
        if report is None or target is None:
            return chosen(report), report
        download = Download(source, target.parent, self._attempts.log, self._how.say, self._dialogue.progress)
        return download.chosen(report, chosen, quick=self._how.quick, dry_run=self._dry_run)

    def _require_launchable(self, record: Record) -> None:
        if not (self._how.auto and self._request.command):
            require_single_supervisor()
        require_runnable(record.command, record.cwd, needs_hook=True)


def _on_a_disk(run: Path) -> Path:
    return Path.cwd() / run.name if isinstance(run, Url) else run


def _require_own_run(words: tuple[str, ...], runs: tuple[Path, ...]) -> None:
    """Raise if no run was named, and the command is for another folder than the one last trained in."""
    output = output_named_by(words, Path.cwd())
    if output and not any(run.is_relative_to(output) or output.is_relative_to(run) for run in runs):
        message = f"The command trains in {output}, and the training last started here was in {runs[0]}."
        raise MismatchError("other_run", message, "Name the run to go on from: `ckpt resume RUN -- COMMAND`.", output)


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
        *changes.flags(choice.counted_step),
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


def _warn_of_limits(plan: Plan, attempts: Attempts, *, in_place: bool) -> None:
    if not in_place and plan.command() == plan.record.command:
        attempts.warn(
            f"No argument of the command names {plan.record.earlier_runs[0]}. Checkpoints still go to the new folder, "
            "but what a wrapper or the script itself writes, copies or deletes there does not follow. "
            "`--in-place` stays in the old one."
        )
    if plan.changes.precision_until_step and not choose.support_for(plan.choice.checkpoint).saves_on_request:
        attempts.warn(
            f"Only the script can save its state, so fp32 lasts until its first save "
            f"at or after step {plan.changes.precision_until_step}."
        )
