"""Deciding the next launch from the journal and the saves on the disk."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.fixes import command
from ckpttools.log import Log
from ckpttools.resuming import choose, escalate, inherited, policy, run_folder
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.choose import Choice
from ckpttools.resuming.command import stated_rank_count
from ckpttools.resuming.journal import Journal
from ckpttools.resuming.plan import Plan, make_plan
from ckpttools.resuming.staging import needs_of_choice, saves_after, steps_of_saves
from ckpttools.resuming.supervision import Supervision
from ckpttools.runs.frameworks.plain import PLAIN
from ckpttools.wording import listed

NO_GOOD_SAVE = "No good checkpoint is left to go back to."


@dataclass(frozen=True)
class Afresh:
    """Start the training again from its first step, once these saves are out of its way."""

    cut_short: list[Path]


@dataclass(frozen=True)
class GiveUp:
    reason: str


def decide(journal: Journal, how: Supervision, log: Log, *, is_rerun: bool) -> Plan | Afresh | GiveUp:
    """Return what follows the last launch. The journal takes the remedy, in memory. `is_rerun`: an earlier ckpt's."""
    if journal.launches:
        bad_batch = None if journal.launches[-1].is_answered else policy.first_with_the_same_nan(journal)
        if reason := policy.answer(journal, controls_batch=controls_batch(journal, log)):
            return GiveUp(reason)
        if bad_batch:
            _drop_saves_made_under_the_cut(journal, how, log)
    elif journal.request is None and journal.record.run:  # A run that was adopted, dead or alive.
        report = choose.examine(journal.record.run, log, quick=True, as_the_watch=True)
        if report and escalate.died_of_numerics(report):
            changes = journal.record.changes
            journal.record = replace(journal.record, changes=escalate.after_numerical_death(changes, changes.precision))
    choice = _choose(journal, how, log)
    saves = list(steps_of_saves(journal.record.run)) if choice is None and journal.record.run else []
    others = inherited.among(saves, journal.inherited)
    saves = [save for save in saves if save not in others]
    step = choice.checkpoint.step if choice else None
    if choice is None and (reason := policy.why_not_afresh(journal, saves)):
        return GiveUp(reason + _why_not_good(journal, saves, log))
    if how.auto and (reason := policy.out_of_attempts(journal, how.max_attempts, step)):
        return GiveUp(reason)
    # Whoever runs the command again may have mended the cause.
    if not is_rerun and (reason := policy.crashed_twice(journal, step)):
        return GiveUp(reason)
    if choice is None:
        if saves and not _is_cut_short(saves[0], log):
            return GiveUp(NO_GOOD_SAVE + _why_not_good(journal, saves, log))
        journal.record = replace(journal.record, changes=Changes())
        return Afresh(saves)
    if is_rerun:
        _warn_of_an_unseen_save(journal, choice, log)
    return _plan(journal, choice, how, may_stay=is_rerun or journal.outcome == "node_lost")


def _warn_of_an_unseen_save(journal: Journal, choice: Choice, log: Log) -> None:
    save, reached = choice.checkpoint, [attempt.last_step for attempt in journal.attempts if attempt.last_step]
    if reached and save.watched_step is None and save.step > max(reached):
        log.warn(
            f"ckpt followed this training only to step {max(reached)}, and did not see {save.path} saved. "
            "If another training wrote it, stop this one, and choose a step with `ckpt resume --step`."
        )


def controls_batch(journal: Journal, log: Log) -> bool:
    """Return False if running out of memory cannot be answered with a split batch under the run's framework."""
    run = journal.record.run
    with suppress(CkptError):
        if run and journal.outcome in ("out_of_memory", "refused") and (report := choose.examine(run, log, quick=True)):
            return choose.support_for(report.checkpoints[-1]).controls_batch
    return True


def _why_not_good(journal: Journal, saves: list[Path], log: Log) -> str:
    run = journal.record.run
    if not (run and saves and (report := choose.examine(run, log, quick=True))):
        return ""
    if any(save.resumable or save.status != "good" for save in report.checkpoints if save.path in saves):
        return f" {command('ckpt', 'doctor', run)} says why."
    return (
        f" Those in {run} hold no optimizer state, as under Trainer's `save_only_model`. "
        "Have the script save that too, and train in a new output folder."
    )


def _is_cut_short(save: Path, log: Log) -> bool:
    return not choose.examine_save(save, log, None).healthy


def _runs(journal: Journal) -> list[Path]:
    """A resumed run may have rotated away where it began, so the runs before it count too."""
    return [run for run in (journal.record.run, *journal.record.earlier_runs) if run and run.is_dir()]


def _choose(journal: Journal, how: Supervision, log: Log) -> Choice | None:
    choice, fp16 = None, journal.record.changes.precision is None
    last_good = partial(choose.last_good_checked, log=log, quick=how.quick, stays_in_fp16=fp16, as_the_watch=how.auto)
    for run in _runs(journal):
        saves = steps_of_saves(run).items()
        others = inherited.among(dict(saves), journal.inherited)
        others -= {path for path, step in saves if (path, step) == journal.asked_for}
        too_late = others | {path for path, step in saves if (path, step) in journal.too_late}
        choice, report = last_good(run, too_late=too_late)
        if choice and (behind := _ranks_left_behind(journal, choice)):
            of_that_step = {path for path, step in saves if step == choice.checkpoint.step}
            earlier, _ = last_good(run, too_late=too_late | of_that_step)
            if earlier and not _ranks_left_behind(journal, earlier):
                choice = replace(earlier, reason=f"step {choice.checkpoint.step} lacks {listed(behind)}")
        asked = journal.asked_for
        if asked and asked in saves and asked[0] not in too_late and (not choice or choice.checkpoint.step < asked[1]):
            choice, _ = choose.asked_checked(run, log, None, asked[0], quick=how.quick)
        if choice:
            if any(path in others and step >= choice.checkpoint.step for path, step in saves):
                choice = replace(choice, reason="it is this training's last good one, and later ones are another's")
            if unreadable := choose.unreadable_after(choice, report):
                log.warn(unreadable.message)
            break
    return choice


def _ranks_left_behind(journal: Journal, choice: Choice) -> list[str]:
    if (journal.record.world_size or 1) > 1:
        with suppress(CkptError, OSError):  # Staging reports these.
            return needs_of_choice(choice, journal.inherited, in_place=False).left_behind
    return []


def _drop_saves_made_under_the_cut(journal: Journal, how: Supervision, log: Log) -> None:
    """Go back to where the needless cut began, unless rotation has taken that save."""
    nan_step = journal.launches[-1].sudden_nan_step
    first = next(index for index, launched in enumerate(journal.launches) if launched.sudden_nan_step == nan_step)
    began = journal.attempts[first + 1].step
    if began is not None and journal.record.run:
        without = replace(journal, too_late=journal.too_late | saves_after(journal.record.run, began))
        if _choose(without, how, log):
            journal.too_late = without.too_late


def _plan(journal: Journal, choice: Choice, how: Supervision, *, may_stay: bool) -> Plan:
    record = journal.record
    output = record.run or choice.run
    world_size = stated_rank_count(record.command)
    plan = make_plan(record, output, choice, world_size or record.world_size, auto=how.auto)
    is_unchanged = plan.changes == Changes() and not plan.reshards and not saves_after(output, choice.checkpoint.step)
    if not (journal.in_place or record.earlier_runs or (may_stay and is_unchanged)):
        moved = replace(record, earlier_runs=(output,))
        elsewhere = make_plan(moved, run_folder.default_output(output), choice, plan.world_size, auto=how.auto)
        # A plain loop handles its own files, and only an argument can point all of that at another folder.
        if choice.checkpoint.framework != PLAIN.name or elsewhere.command() != record.command:
            plan = elsewhere
    return replace(plan, skipped_steps=tuple(journal.skipped_steps))
