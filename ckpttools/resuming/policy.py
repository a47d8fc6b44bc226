"""What `--auto` does about a launch that did not finish, and when it gives up. All is decided from the journal."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ckpttools.resuming import escalate
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.journal import Journal, Launched
from ckpttools.wording import counted

NO_FAILURES = ("finished", "handed_over", "interrupted")


class _DefaultBudget(int):
    """A number that can be told from the same number given by the user."""


DEFAULT_ATTEMPTS: int = _DefaultBudget(5)


def answer(journal: Journal, *, controls_batch: bool) -> str | None:
    """Put the remedy for the last launch into the journal, once. Returns why there is none."""
    last = journal.launches[-1]
    if last.is_answered:
        return None
    outcome, before = last.death or last.attempt.outcome, journal.record.changes
    changes: Changes | None = before
    if first := first_with_the_same_nan(journal):
        journal.skipped_steps.append(last.sudden_nan_step or 0)
        was = first.attempt.changes
        changes = replace(
            before, lr_scale=was.lr_scale, precision=was.precision, precision_until_step=was.precision_until_step
        )
    elif outcome in escalate.NUMERICAL:
        changes = escalate.after_fp32_did_not_help(before, journal.launches)
        changes = changes or escalate.after_numerical_death(before, last.precision)
    elif outcome == "out_of_memory":
        can_split = controls_batch and all(attempt.outcome != "refused" for attempt in journal.attempts)
        changes = escalate.after_running_out_of_memory(before, last, can_split=can_split)
    elif outcome == "refused":
        tried = next(attempt for attempt in reversed(journal.attempts) if attempt.changes != last.attempt.changes)
        changes = escalate.after_refused_remedy(before, tried.changes)
    elif outcome == "handed_over":
        changes = replace(before, precision=None, precision_until_step=None)
    if changes is None:
        return "Nothing is left that would save memory."
    journal.record = replace(journal.record, changes=changes)
    journal.launches[-1] = replace(last, is_answered=True)
    return None


def first_with_the_same_nan(journal: Journal) -> Launched | None:
    """Return the first launch that met the last one's NaN at the very same step, which shows a bad batch."""
    *earlier, last = journal.launches
    if last.sudden_nan_step is None or last.sudden_nan_step in journal.skipped_steps:
        return None
    return next((launched for launched in earlier if launched.sudden_nan_step == last.sudden_nan_step), None)


def why_not_afresh(journal: Journal, saves: list[Path]) -> str | None:
    """Return why a training with no good save cannot simply start again. A start takes no changes."""
    last = journal.launches[-1] if journal.launches else None
    # One save that the crash cut short is as good as none.
    has_saved = len(saves) > 1 or (saves and not journal.began_empty) or journal.record.earlier_runs
    if has_saved or journal.request or any(attempt.step is not None for attempt in journal.attempts):
        return "No good checkpoint is left to go back to."
    if last is None or last.attempt.outcome in ("interrupted", "crashed", "hung", "node_lost"):
        return None
    if last.attempt.outcome == "finished" and not saves:  # The command has changed since.
        return None
    if last.sudden_nan_step is not None and last.sudden_nan_step not in last.attempt.skipped_steps:
        return None
    return "No good checkpoint is left to go back to." if saves else "It saved no checkpoint to go back to."


def out_of_attempts(journal: Journal, max_attempts: int, next_step: int | None) -> str | None:
    """Return a message if the budget allows no launch from `next_step`."""
    attempts = journal.attempts[journal.budget_from :]
    starts = [*(attempt.step or 0 for attempt in attempts), next_step or 0]
    is_default, failures, furthest = isinstance(max_attempts, _DefaultBudget), 0, starts[0]
    for attempt, following in zip(attempts, starts[1:], strict=True):
        if is_default and following > furthest:
            failures, furthest = 0, following
        elif attempt.outcome not in NO_FAILURES:
            failures += 1
    if failures < max_attempts:
        return None
    if not is_default:
        return f"Gave up after {counted(failures, 'attempt')}; `--max-attempts` allows more."
    more = sum(attempt.outcome not in NO_FAILURES for attempt in attempts) + max_attempts
    return f"Gave up after the last {failures} attempts without progress; `--max-attempts {more}` allows more."


def crashed_twice(journal: Journal, next_step: int | None) -> str | None:
    last_two = [attempt for attempt in journal.attempts if attempt.outcome != "handed_over"][-2:]
    if [attempt.outcome for attempt in last_two] != ["crashed", "crashed"] or next_step != last_two[1].step:
        return None
    # Faults of the hardware do not strike at one step. A bug does, or before any step.
    is_a_bug = last_two[1].last_step in (None, last_two[0].last_step)
    return "It crashed twice in a row without reaching a new checkpoint." if is_a_bug else None
