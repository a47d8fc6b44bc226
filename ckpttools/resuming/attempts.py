"""Launching a training, and launching it again until it finishes or `--auto` has nothing left to try."""

from __future__ import annotations

import math
import os
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools.errors import CkptError, OutputError, UsageError
from ckpttools.fixes import command
from ckpttools.health.report import RunReport
from ckpttools.log import Log
from ckpttools.resuming import choose, escalate, run_folder
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.choose import Choice
from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.hook_folder import HookFolder
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.plan import Plan, make_plan
from ckpttools.resuming.record import IN_RUN, OWN_FOLDER, WHERE_STARTED, Record, write_record
from ckpttools.resuming.result import Attempt, TrainingResult
from ckpttools.resuming.supervise import Ending, Launch, supervise
from ckpttools.resuming.watch import Watch
from ckpttools.runs.framework import ResumeSupport
from ckpttools.runs.frameworks import framework_named
from ckpttools.tensors.stream import Progress
from ckpttools.wording import counted

_STDERR = 2
_REMEDIES_THAT_MAY_NOT_APPLY = ("cannot_split", "no_gradient_checkpointing")


@dataclass(frozen=True)
class Supervision:
    """How a training is watched. `reshard` writes a checkpoint for a rank count, and returns warnings."""

    auto: bool
    max_attempts: int
    grace_seconds: float
    quick: bool
    stdout_to_stderr: bool
    say: Callable[[str], None]
    alert: Callable[[str], None]
    reshard: Callable[[Path, Path, int], list[str]]

    def __post_init__(self) -> None:
        if self.max_attempts < 1:
            raise UsageError(f"`--max-attempts` is {self.max_attempts}.", "Give 1 or more.")
        if not 0 <= self.grace_seconds < math.inf:
            raise UsageError(f"`--grace` is {self.grace_seconds}.", "Give a number of seconds, 0 or more.")


class Attempts:
    def __init__(self, how: Supervision) -> None:
        self._how = how
        self._done: list[Attempt] = []
        self.log = Log(listener=lambda entry: how.alert(f"Warning: {self.log.text_of(entry)}"))
        self._watch = Watch()
        self._reports: dict[Path, RunReport | None] = {}
        self._too_late: set[Path] = set()
        self._ranks_were_reported = False

    def warn(self, message: str) -> None:
        self.log.warn(message)

    def examine(self, run: Path, progress: Progress | None = None) -> RunReport | None:
        if run not in self._reports:
            self._reports[run] = choose.examine(run, self.log, quick=self._how.quick, progress=progress)
        return self._reports[run]

    def last_good(self, runs: list[Path], changes: Changes) -> Choice | None:
        """Choose from the newest run that has a good save. A resumed one may have rotated away where it began."""
        fp16 = changes.precision is None
        found = (choose.last_good(run, self.examine(run), stays_in_fp16=fp16, too_late=self._too_late) for run in runs)
        return next(filter(None, found), None)

    def dry_run(self, plan: Plan) -> TrainingResult:
        self._announce(plan, "Would resume")
        save = plan.choice.checkpoint
        planned = Attempt(plan.command(), save.step, save.path, plan.choice.reason, plan.changes, "planned", "planned")
        return TrainingResult(
            "planned", 0, plan.output, plan.record.cwd, (planned,), None, tuple(self.log.warnings), True
        )

    def start(self, record: Record) -> TrainingResult:
        """Train from scratch."""

        def remember(run: Path) -> None:
            nonlocal record
            record = replace(record, run=run, world_size=seen.world_size)
            self._remember(record)

        self._remember(record)
        seen = Observed(self._watch, self.warn, remember)
        ending = self._launch(
            record, record.command, _folder_for_first_hook(record.cwd), Settings(self._how.auto), seen
        )
        if record.run is None and seen.own_resume is not None:
            remember(seen.own_resume)
        self._note(record.command, None, record.changes, ending, seen)
        if not self._how.auto or ending.outcome in ("finished", "interrupted"):
            return self._result(record, ending, None)
        if record.run is None:
            return self._result(record, ending, None, "It saved no checkpoint to go back to.")
        self._distrust_saves(seen)
        report = self.examine(record.run)
        support = framework_named(report.checkpoints[-1].framework).resume if report else None
        step = self._next_step(record, [record.run], support, ending, seen)
        if isinstance(step, str):
            return self._result(record, ending, support, step)
        resumed = replace(record, earlier_runs=(record.run,), changes=step[0])
        return self.resume(make_plan(resumed, run_folder.default_output(record.run), step[1], None, auto=True))

    def resume(self, plan: Plan) -> TrainingResult:
        runs = list(plan.record.earlier_runs)
        while True:
            plan, ending, seen = self._resume_once(plan)
            support = choose.support_for(plan.choice.checkpoint)
            if ending.outcome == "handed_over":
                choice = choose.as_asked(
                    plan.output, choose.examine(plan.output, self.log, quick=True), None, seen.hand_over
                )
                changes = replace(plan.changes, precision=None, precision_until_step=None)
                plan = self._replan(plan, changes, replace(choice, reason=f"{plan.changes.precision} ends here"))
                continue
            if not self._how.auto or ending.outcome in ("finished", "interrupted"):
                return self._result(plan.record, ending, support)
            self._distrust_saves(seen)
            if seen.death and seen.precision == "fp32" and seen.death.onset <= plan.choice.checkpoint.step + 1:
                # No remedy reaches a checkpoint that is dead on its first step in fp32.
                self._too_late |= {run / plan.staged.relative_to(plan.output) for run in (plan.output, *runs)}
            self._reports.pop(plan.output, None)
            step = self._next_step(plan.record, [plan.output, *runs], support, ending, seen)
            if isinstance(step, str):
                return self._result(plan.record, ending, support, step)
            changes, choice = step
            aside = run_folder.set_aside(plan.output, len(self._done))
            self._too_late = {_moved(path, plan.output, aside) for path in self._too_late}
            runs.insert(0, aside)
            if choice.run == plan.output:
                choice = choice.moved(aside)
            plan = self._replan(plan, changes, choice)

    def _replan(self, plan: Plan, changes: Changes, choice: Choice, world_size: int | None = None) -> Plan:
        record = replace(plan.record, changes=changes)
        return make_plan(record, plan.output, choice, world_size or plan.world_size, auto=plan.auto)

    def _resume_once(self, plan: Plan) -> tuple[Plan, Ending, Observed]:
        self._announce(plan, "Resuming")
        self._watch = self._watch.rolled_back(plan.choice.checkpoint.step)
        seen = Observed(self._watch, self.warn, lambda _: None)
        words, staged = plan.command(), self._stage(plan)
        undo = self._remember(plan.record)
        try:
            ending = self._launch(plan.record, words, plan.output / OWN_FOLDER / "hook", plan.settings(), seen)
        except CkptError as error:
            if self._done and error.code in _REMEDIES_THAT_MAY_NOT_APPLY:
                ending = Ending("refused", error.message.rstrip("."), 1)
            else:
                is_first = not self._done and seen.last_step is None
                if is_first:
                    undo()
                    run_folder.unstage(plan.output, [*staged, plan.output / OWN_FOLDER])
                if is_first and error.code == "rank_count" and seen.world_size and not self._ranks_were_reported:
                    self._ranks_were_reported = True
                    return self._resume_once(self._replan(plan, plan.changes, plan.choice, seen.world_size))
                raise
        self._note(words, plan.choice, plan.changes, ending, seen)
        return plan, ending, seen

    def _announce(self, plan: Plan, verb: str) -> None:
        save, say = plan.choice.checkpoint, self._how.say
        say(f"{verb} from step {save.step}, {_short(save.path)}: {plan.choice.reason}.")
        if plan.reshards:
            say(f"  Reshard: from {counted(save.world_size or 0, 'rank')} to {plan.world_size}")
        say(f"  Changes: {plan.changes}")
        say(f"  Output:  {_short(plan.output)}")
        if plan.record.cwd != Path.cwd():
            say(f"  Run in:  {plan.record.cwd}")
        self._how.alert(f"  Command: {shlex.join(plan.command())}")

    def _stage(self, plan: Plan) -> list[Path]:
        """Put the checkpoint into the new folder, and return all that is then in it."""
        source, staged = plan.choice.checkpoint.path, plan.staged
        if source == staged:
            return []
        try:
            staged.parent.mkdir(parents=True, exist_ok=True)
            if plan.reshards and plan.world_size:
                self._reshard(plan, plan.world_size)
            else:
                run_folder.link_checkpoint(source, staged)
            if tag_folder := plan.settings().tag_folder:
                run_folder.name_latest(Path(tag_folder))
            run_folder.carry_best_checkpoint(staged, source)
        except BaseException as error:
            with suppress(OSError):
                (plan.output / OWN_FOLDER).rmdir()
            run_folder.unstage(plan.output, [staged])
            if not isinstance(error, OSError):
                raise
            message = f"{plan.output} cannot be prepared: {error}."
            raise OutputError("write_failed", message, "Pass `--output` another folder.", plan.output) from error
        return list(plan.output.iterdir())

    def _reshard(self, plan: Plan, world_size: int) -> None:
        """Reshard by way of links, so that a bare tag does not bring along the files of the run around it."""
        save = plan.choice.checkpoint
        (plan.output / OWN_FOLDER).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=plan.output / OWN_FOLDER) as work:
            links, resharded = Path(work, "links", save.path.name), Path(work, "resharded")
            run_folder.link_checkpoint(save.path, links)
            for warning in self._how.reshard(links, resharded, world_size):
                self.warn(warning)
            (resharded / save.path.name if save.tag_folder == save.path else resharded).rename(plan.staged)

    def _remember(self, record: Record) -> Callable[[], None]:
        """Write the record in the run and where it starts. Returns a function that takes the second back."""
        pointer, before = record.cwd / WHERE_STARTED, None
        with suppress(OSError):
            before = pointer.read_bytes()
        for path in (pointer, *([record.run / IN_RUN] if record.run else [])):
            try:
                if record.run:  # The script may not have made it yet.
                    record.run.mkdir(parents=True, exist_ok=True)
                write_record(record, path)
            except OSError as error:
                self.warn(f"The command could not be recorded in {path}: {error.strerror}.")

        def undo() -> None:
            with suppress(OSError):
                pointer.unlink() if before is None else pointer.write_bytes(before)

        return undo

    def _launch(
        self, record: Record, words: tuple[str, ...], folder: Path, settings: Settings, seen: Observed
    ) -> Ending:
        hook = HookFolder(folder, settings)
        try:
            stdout = _STDERR if self._how.stdout_to_stderr else None
            return supervise(Launch(words, record.cwd, hook, self._how.grace_seconds, stdout), seen)
        finally:
            hook.remove()

    def _note(
        self, words: tuple[str, ...], choice: Choice | None, changes: Changes, ending: Ending, seen: Observed
    ) -> None:
        step, path, reason = (
            (choice.checkpoint.step, choice.checkpoint.path, choice.reason) if choice else (None, None, None)
        )
        self._done.append(
            Attempt(
                words, step, path, reason, changes, ending.outcome, ending.detail, ending.exit_status, seen.last_step
            )
        )
        if ending.outcome == "handed_over" or (self._how.auto and ending.outcome not in ("finished", "interrupted")):
            self._how.say(f"Attempt {len(self._done)} ended: {ending.detail}.")

    def _distrust_saves(self, seen: Observed) -> None:
        if seen.death:
            self._too_late |= choose.saved_since(seen.death.onset, seen.save_steps)

    def _next_step(
        self, record: Record, runs: list[Path], support: ResumeSupport | None, ending: Ending, seen: Observed
    ) -> tuple[Changes, Choice] | str:
        """Return what to try next and from where, or why there is nothing."""
        failures = [attempt for attempt in self._done if attempt.outcome != "handed_over"]
        if len(failures) >= self._how.max_attempts:
            return f"Gave up after {counted(len(failures), 'attempt')}; `--max-attempts` allows more."
        changes: Changes | None = record.changes
        if ending.outcome in escalate.NUMERICAL:
            changes = escalate.after_numerical_death(record.changes, seen.precision)
        elif ending.outcome == "out_of_memory":
            changes = escalate.after_running_out_of_memory(record.changes, seen, can_split=self._can_split(support))
        elif ending.outcome == "refused":
            changes = escalate.after_refused_remedy(record.changes, self._done[-2].changes)
        if changes is None:
            return "Nothing is left that would save memory."
        choice = self.last_good(runs, changes)
        if choice is None:
            return "No good checkpoint is left to go back to."
        if unreadable := choose.unreadable_after(choice, self.examine(runs[0])):
            self.warn(unreadable.message)
        crashed_twice = [attempt.outcome for attempt in failures[-2:]] == ["crashed", "crashed"]
        if crashed_twice and choice.checkpoint.step == failures[-1].step:
            return "It crashed twice in a row without reaching a new checkpoint."
        return changes, choice

    def _can_split(self, support: ResumeSupport | None) -> bool:
        return (support is None or support.controls_batch) and all(
            attempt.outcome != "refused" for attempt in self._done
        )

    def _result(
        self, record: Record, ending: Ending, support: ResumeSupport | None, gave_up: str = ""
    ) -> TrainingResult:
        advice = " ".join(filter(None, (gave_up, _advice(record, ending.outcome, support)))) or None
        status = (ending.exit_status if ending.outcome in ("crashed", "out_of_memory") else 0) or 1
        return TrainingResult(
            ending.outcome,
            status if gave_up else ending.exit_status,
            record.run,
            record.cwd,
            tuple(self._done),
            advice,
            tuple(self.log.warnings),
        )


def _advice(record: Record, outcome: str, support: ResumeSupport | None) -> str:
    changes = record.changes
    if outcome == "finished":
        return ""
    if record.run is None:
        return "Lower the script's batch size, or turn on gradient checkpointing." if outcome == "out_of_memory" else ""
    again = ("ckpt", "resume", _short(record.run))
    if outcome in escalate.NUMERICAL:
        return f"Try {command(*again, '--fp32', '--lr-scale', f'{changes.lr_scale / 2:g}')}."
    if outcome not in ("out_of_memory", "refused"):
        return f"To go on from the last good step, run {command(*again)}."
    if support is not None and not support.controls_batch:
        return (
            f"Try {command(*again, '--gradient-checkpointing')}, or `--bf16`. `--split-batch` cannot reach the "
            "script's loop: lower the batch size and raise the accumulation with the script's own flags."
        )
    return (
        f"Try {command(*again, '--split-batch', changes.split_batch * 2)}, which keeps the global batch, "
        "or `--gradient-checkpointing`, or `--bf16` in place of fp32."
    )


def _folder_for_first_hook(cwd: Path) -> Path:
    """Make a folder for the hook while the run's is not known. Other nodes see the working directory, not /tmp."""
    is_usable = os.access(cwd, os.W_OK) and os.pathsep not in str(cwd)
    return Path(tempfile.mkdtemp(prefix=".ckpt-hook-", dir=cwd if is_usable else None))


def _moved(path: Path, old: Path, new: Path) -> Path:
    is_moved = path.is_relative_to(old) and not path.is_relative_to(old / OWN_FOLDER)
    return new / path.relative_to(old) if is_moved else path


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
