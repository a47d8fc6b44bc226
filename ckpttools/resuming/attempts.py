"""Launching a training, and launching it again until it finishes or `--auto` has nothing left to try."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.fixes import command
from ckpttools.log import Log
from ckpttools.resuming import escalate, history, inherited, run_folder, sameness, staging
from ckpttools.resuming.advice import advice_after, short
from ckpttools.resuming.decision import NO_GOOD_SAVE, Afresh, GiveUp, controls_batch, decide
from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.journal import Journal, Launched, cannot_write
from ckpttools.resuming.launcher import UNSEEN_ENDING, Launcher
from ckpttools.resuming.locks import RunLocks, wait_for_stragglers
from ckpttools.resuming.nodes.follower import follow
from ckpttools.resuming.nodes.leader import Leader
from ckpttools.resuming.nodes.meeting import join_meeting
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.plan import Plan, make_plan
from ckpttools.resuming.record import Record, remember
from ckpttools.resuming.result import Attempt, TrainingResult
from ckpttools.resuming.resume_flag import FlagTrials
from ckpttools.resuming.supervision import Supervision
from ckpttools.resuming.telling import Teller
from ckpttools.resuming.watch import Watch
from ckpttools.resuming.watch_record import load_watch, store_watch
from ckpttools.wording import listed

_REMEDIES_THAT_MAY_NOT_APPLY = ("cannot_split", "no_gradient_checkpointing")
_UNSEEN = (UNSEEN_ENDING.outcome, UNSEEN_ENDING.detail)
_Step = Plan | Afresh | TrainingResult


class Attempts:
    """The launches of one `ckpt run` or `ckpt resume`. `start`, `resume` and `go_on` are called within `carry_out`."""

    _journal: Journal

    def __init__(self, how: Supervision) -> None:
        self._how = how
        self.log = Log(listener=lambda entry: how.alert(f"Warning: {self.log.text_of(entry)}"))
        self.warn: Callable[[str], None] = self.log.warn
        self._tell = Teller(how, self.warn)
        self._locks = RunLocks(self.warn)
        self._leader: Leader | None = None
        self._watch = Watch()
        self._adopts = False
        self._ranks_were_reported = False
        self._may_give_resume_flag = how.auto
        """False for a command that was typed for this resume, which can have the flag."""

    def carry_out(self, words: tuple[str, ...], job: Callable[[], TrainingResult]) -> TrainingResult:
        """Do the job and tell how it ended. Of a ckpt on each node, one does the job and the others follow it."""
        meeting = join_meeting(words, self.warn) if self._how.auto and words else None
        if meeting and not meeting.is_leader:
            return follow(meeting, words, self._how, self.log)
        self._leader = Leader(meeting, self._how.say) if meeting else None
        ending: TrainingResult | CkptError | None = None
        try:
            if self._leader:
                self._leader.gather()
            ending = result = job()
        except CkptError as error:
            ending = error
            self._tell.error(error)
            raise
        finally:
            self._locks.release_all()
            if self._leader:
                self._leader.dismiss(ending)
        self._tell.ending(result)
        return replace(result, warnings=tuple(self.log.warnings))

    def start(self, record: Record, *, adopts: bool = False) -> TrainingResult:
        """Run the command. Under `auto`, go on from the journal of the folder that it turns out to train in."""
        self._adopts = adopts
        if self._how.auto and (run := history.run_named_by(record)):
            self._locks.take(run)
            if earlier := history.journal_to_go_on_from(run, record, adopts=adopts):
                return self.go_on(earlier, record)
        if self._how.auto and (run := history.likely_run(record)):
            # A wrapper starts its log anew before the hook can tell which run this is.
            staging.Aside(run, 1).copy_logs()
        self._journal = Journal(record, in_place=self._how.in_place)
        return self._until_the_end(Afresh([]))

    def resume(self, plan: Plan, journal: Journal, *, is_recorded_command: bool) -> TrainingResult:
        """Begin a new journal with this plan."""
        self._may_give_resume_flag |= is_recorded_command
        if journal.hook:
            self._locks.take(plan.output)
            wait_for_stragglers(journal.hook)
        self._journal, self._watch = journal, load_watch(plan.choice.run)
        return self._until_the_end(plan)

    def go_on(self, journal: Journal, record: Record) -> TrainingResult:
        """Go on from an earlier ckpt's journal, with the command of `record`."""
        return self._until_the_end(self._take_up(journal, record))

    def dry_run(self, plan: Plan) -> TrainingResult:
        self._tell.plan(plan, "Would resume")
        planned = replace(_attempt_of(plan), outcome="planned", detail="planned")
        return TrainingResult(
            "planned", 0, plan.output, plan.record.cwd, (planned,), None, tuple(self.log.warnings), True
        )

    def _until_the_end(self, step: _Step) -> TrainingResult:
        while not isinstance(step, TrainingResult):
            self._name_changed_files()
            step = self._resume_once(step) if isinstance(step, Plan) else self._start_once(step)
        journal, run = self._journal, self._journal.record.run
        is_done = self._how.auto and journal.has_finished
        if run and not (is_done or journal.request or journal.record.earlier_runs or _has_saves(run)):
            journal.forget()  # There is nothing to go on from, and some scripts insist on an empty folder.
        return step

    def _take_up(self, journal: Journal, record: Record) -> _Step:
        run = journal.record.run
        for folder in filter(None, (journal.home, run)):
            self._locks.take(folder)
        if journal.hook:
            wait_for_stragglers(journal.hook)
            shutil.rmtree(journal.hook, ignore_errors=True)
        self._journal = journal
        if changed := sameness.changed_words(journal.record.command, record.command):
            self.warn(f"The command is not that of the last launch in {run}. It differs in {changed}.")
            journal.resume_flag_takes = None
            if journal.has_finished:
                history.require_no_earlier_save_named(journal.record, record)
        journal.record = replace(journal.record, command=record.command, cwd=record.cwd)
        journal.in_place |= self._how.in_place
        if self._name_changed_files() or changed:
            journal.budget_from = len(journal.launches)
        elif journal.outcome == "finished" and run and run.is_dir():
            remember(journal.record, self.warn)
            self._how.say(
                "This training has finished already, so nothing is launched. For a new one, name a new folder. "
                f"If the script stopped early, {command('ckpt', 'resume', short(run), '--in-place')} trains on."
            )
            return self._result()
        if run:
            self._watch = load_watch(run)
        return self._next(is_rerun=True)

    def _name_changed_files(self) -> bool:
        journal = self._journal
        before, journal.files = journal.files, sameness.named_files(journal.record.command, journal.record.cwd)
        if changed := sameness.changed_files(before, journal.files):
            self.warn(f"Changed since the last launch, and read anew by this one: {changed}.")
        return bool(changed)

    def _start_once(self, afresh: Afresh) -> _Step:
        journal, record = self._journal, self._journal.record
        found: list[Journal | CkptError] = []
        if journal.launches:
            self._how.say("There is no checkpoint yet, so the training starts afresh.")
            self._tell.rollback(journal, None)
        if record.run:
            try:
                if afresh.cut_short:
                    staging.Aside(record.run, len(journal.launches)).take(afresh.cut_short)
            except OSError as error:
                raise cannot_write(record.run, error) from error
            journal.forget()
            self._locks.release_all()
        record = journal.record = replace(record, run=None)
        journal.too_late.clear()
        remember(record, self.warn)

        def owns(run: Path) -> bool:
            return history.has_trained_in(run, record)

        def admit(run: Path) -> bool:
            try:
                found.extend(filter(None, [self._claim(run)]))
            except CkptError as error:
                if self._how.auto and error.code != "write_failed":
                    found.append(error)
                else:
                    self.warn(error.message)
            return not found

        self._watch = Watch()
        launcher = Launcher(journal, self._how, self._watch, self.warn, self._leader, admit, owns)
        skipped = tuple(journal.skipped_steps)
        attempt = Attempt(record.command, None, None, None, record.changes, *_UNSEEN, skipped_steps=skipped)
        ending = launcher.launch(attempt, Settings(self._how.auto, skipped_steps=skipped))
        if not found:
            return self._after(launcher.seen)
        if isinstance(found[0], CkptError):
            raise found[0]
        if ending.outcome == "interrupted":
            journal.launches.append(Launched(replace(attempt, detail=ending.detail, exit_status=ending.exit_status)))
            return self._result()
        self._how.say(f"{short(found[0].home or record.cwd)} has a history, so that start was called off.")
        return self._take_up(found[0], record)

    def _claim(self, run: Path) -> Journal | None:
        """Make `run` the journal's home, or return the journal that it has already."""
        journal = self._journal
        if self._how.auto and (earlier_date := history.run_of_an_earlier_date(run, journal.record, self.warn)):
            with suppress(CkptError):  # If it is in use, this is a second experiment.
                self._locks.take(earlier_date)
                run = earlier_date
        self._locks.take(run)
        if self._how.auto and (earlier := history.journal_to_go_on_from(run, journal.record, adopts=self._adopts)):
            return earlier
        journal.home, journal.record = run, replace(journal.record, run=run)
        saves = staging.steps_of_saves(run)
        if self._how.auto and not saves and len(journal.launches) == 1:
            self._name_an_earlier_training(run)
        journal.began_empty, journal.scheduler_job = not saves, sameness.scheduler_job()
        # Only under `auto` is the launch held here. Otherwise it may have saved already.
        journal.inherited = inherited.marks_of(saves) if self._how.auto else []
        return None

    def _name_an_earlier_training(self, run: Path) -> None:
        """Its journal went with the folder, which may have been deleted only for the space."""
        if later := history.resumed_from(run, self._journal.record):
            self.warn(
                f"This is a new training in {short(run)}. An earlier one of this command went on in {short(later)}; "
                f"to go on with that instead, run {command('ckpt', 'resume', short(later), '--auto')}."
            )

    def _resume_once(self, plan: Plan) -> _Step:
        journal = self._journal
        is_first = journal.request is not None and not journal.launches
        was_there = plan.output.is_dir() and any(plan.output.iterdir())
        run_folder.require_on_python_path(plan.output)
        self._locks.take(plan.output)
        undo = run_folder.Undo(plan.output, plan.record.cwd, keeps_contents=was_there)
        aside = staging.Aside(plan.output, len(journal.launches))
        self._tell.plan(plan, "Resuming")
        self._watch = self._watch.rolled_back(plan.choice.counted_step)
        launcher = Launcher(journal, self._how, self._watch, self.warn, self._leader)
        try:
            self._stage(plan, aside)
            undo.note_staged()
            remember(plan.record, self.warn)
            earlier = None if journal.request else sameness.left_to_the_script(journal.settings, plan.changes)
            settings = plan.settings()._replace(earlier_settings=earlier, had_finished=journal.has_finished)
            flags = FlagTrials(journal, plan, self._how.say, is_allowed=self._may_give_resume_flag)
            while _is_started_again(launcher, _attempt_of(plan), settings, flags, journal):
                aside.put_logs_back()
                launcher = Launcher(journal, self._how, self._watch, self.warn, self._leader)
        except CkptError as error:
            seen = launcher.seen
            if error.code in _REMEDIES_THAT_MAY_NOT_APPLY and journal.outcome in ("out_of_memory", "refused"):
                refused = replace(_attempt_of(plan), outcome="refused", detail=error.message.rstrip("."), exit_status=1)
                journal.launches.append(Launched(refused))
                return self._after(seen)
            if error.code == "other_training":
                # It stays in the journal, or the same command would next be told that it has finished.
                journal.launches.append(Launched(replace(_attempt_of(plan), detail="refused for its other settings")))
                journal.store()
            if is_first and seen.last_step is None:
                aside.put_back()
                undo.take_back()
                self._locks.release(plan.output)
            if error.code != "rank_count" or not seen.world_size or self._ranks_were_reported or seen.last_step:
                raise
            self._ranks_were_reported = True
            changes = replace(plan.changes, global_batch=seen.global_batch or plan.changes.global_batch)
            record = replace(plan.record, changes=changes, world_size=plan.choice.checkpoint.world_size)
            again = make_plan(record, plan.output, plan.choice, seen.world_size, auto=plan.auto)
            return replace(again, skipped_steps=plan.skipped_steps)
        return self._after(launcher.seen)

    def _stage(self, plan: Plan, aside: staging.Aside) -> None:
        journal, step = self._journal, plan.choice.checkpoint.step
        journal.record = plan.record
        for run in (plan.output, *plan.record.earlier_runs):
            with suppress(CkptError):  # An earlier run may be closed to this user.
                journal.too_late |= staging.saves_after(run, step)
        journal.store()
        self._tell.rollback(journal, plan)

        def reshard(checkpoint: Path, output: Path, world_size: int) -> None:
            for warning in self._how.reshard(checkpoint, output, world_size):
                self.warn(warning)

        try:
            staging.stage(plan, aside, reshard, journal.inherited, self.warn)
        except OSError as error:
            raise cannot_write(plan.output, error) from error
        if aside.moved:
            names = Counter(path.name for path in aside.moved)
            moved = (name if count == 1 else f"{count} saves of {name}" for name, count in names.items())
            self._how.say(f"  Moved to {short(aside.path)}: {listed(moved)}")
        began_from = plan.staged if plan.choice.counted_step != step else None
        if warning := store_watch(plan.output, self._watch, None, {}, began_from):
            self.warn(warning)
        # The launch will save under those names again.
        journal.too_late = {save for save in journal.too_late if save[0] not in aside.moved and save[0].exists()}

    def _after(self, seen: Observed) -> _Step:
        journal, last, self._watch = self._journal, self._journal.attempts[-1], seen.watch
        if last.outcome == "hung":
            self._tell.hang(journal)
        is_first_launch = last.checkpoint is None
        if seen.unwatched and is_first_launch:
            journal.forget()
        is_unwatched = seen.unwatched or (is_first_launch and not (seen.precision or seen.error or journal.home))
        is_complete = seen.reached_last_step and last.outcome not in escalate.NUMERICAL
        if last.outcome != "handed_over" and not (last.outcome == "node_lost" and not seen.unwatched):
            if not self._how.auto or last.outcome in ("finished", "interrupted") or is_unwatched:
                return self._result()
            if is_complete:
                advice = "The training itself reached its last step, so it is not launched again."
                return replace(self._result(), advice=advice)
        self._how.say(f"Attempt {len(journal.launches)} ended: {last.detail}.")
        return self._next(is_rerun=False)

    def _next(self, *, is_rerun: bool) -> _Step:
        if run := self._journal.record.run:
            try:
                staging.finish_staging(run)
            except OSError as error:
                raise cannot_write(run, error) from error
        step = decide(self._journal, self._how, self.log, is_rerun=is_rerun)
        if not isinstance(step, GiveUp):
            return step
        if not self._journal.launches:
            fix = "`ckpt doctor` on it says why. To overrule that, use `ckpt resume` with `--step`."
            raise CkptError("no_good_checkpoint", f"No checkpoint in {run} is good enough to resume from.", fix, run)
        if self._journal.outcome == "finished":
            message = f"The training in {run} has finished, and the changed command cannot go on from it."
            raise CkptError("no_good_checkpoint", message, f"{step.reason} A new folder starts afresh.", run)
        return self._result(step.reason)

    def _result(self, gave_up: str = "") -> TrainingResult:
        journal, last = self._journal, self._journal.attempts[-1]
        run = journal.record.run
        has_saved = run is not None and (last.outcome == "finished" or _has_saves(run))
        record = replace(journal.record, changes=last.changes, run=run if has_saved else None)
        advice = advice_after(
            record,
            last.outcome,
            controls_batch=controls_batch(journal, self.log),
            auto=self._how.auto,
            has_tried_fp32=any(one.death and one.precision == "fp32" for one in journal.launches),
        )
        if self._how.auto and last.outcome == "interrupted" and has_saved and not gave_up:
            advice = f"The same command goes on from here. {advice}".strip()
        status = last.exit_status or 0
        if gave_up and not (status and last.outcome in ("crashed", "out_of_memory")):
            status = 1
        if gave_up.startswith(NO_GOOD_SAVE) and last.outcome != "out_of_memory":
            advice = ""  # It would be to resume, from a save that there is not.
        advice = f"{gave_up} {advice}".strip()
        return TrainingResult(last.outcome, status, record.run, record.cwd, journal.attempts, advice or None, ())


def _is_started_again(
    launcher: Launcher, attempt: Attempt, settings: Settings, flags: FlagTrials, journal: Journal
) -> bool:
    """Make one start. One that failed only for the script's flag is no attempt."""
    try:
        ending = launcher.launch(attempt, flags.applied_to(settings))
    except CkptError as error:
        if not flags.has_another(launcher.seen, error.code):
            raise
        return True
    if is_again := flags.has_another(launcher.seen, ending.outcome):
        journal.launches.pop()
    return is_again


def _has_saves(run: Path) -> bool:
    try:
        return bool(staging.steps_of_saves(run))
    except CkptError:  # A failing mount must not hide how the training ended.
        return True


def _attempt_of(plan: Plan) -> Attempt:
    save, reason = plan.choice.checkpoint, plan.choice.reason
    return Attempt(
        plan.command(), save.step, save.path, reason, plan.changes, *_UNSEEN, skipped_steps=plan.skipped_steps
    )
