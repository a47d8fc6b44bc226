"""Telling the user, and the command of `--on-event`, what is launched and why."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.resuming.advice import short
from ckpttools.resuming.events import Notifier
from ckpttools.resuming.journal import Journal
from ckpttools.resuming.plan import Plan
from ckpttools.resuming.policy import NO_FAILURES
from ckpttools.resuming.result import TrainingResult
from ckpttools.resuming.supervision import Supervision
from ckpttools.wording import counted, listed


class Teller:
    def __init__(self, how: Supervision, warn: Callable[[str], None]) -> None:
        self._how, self._notifier = how, Notifier(how.on_event, warn)

    def plan(self, plan: Plan, verb: str) -> None:
        save, say = plan.choice.checkpoint, self._how.say
        say(f"{verb} from step {save.step}, {short(save.path)}: {plan.choice.reason}.")
        if plan.choice.counted_step != save.step:
            say(f"  Counted: {plan.choice.counted_step} updates lie behind it, and the steps below go on from there")
        if plan.reshards:
            say(f"  Reshard: from {counted(save.world_size or 0, 'rank')} to {plan.world_size}")
        say(f"  Changes: {plan.changes}")
        if skipped := [step for step in plan.skipped_steps if step > plan.choice.counted_step]:
            say(f"  Skipped: the update of step {listed(skipped)}, whose batch gave a NaN twice")
        say(f"  Output:  {short(plan.output)}")
        if plan.record.cwd != Path.cwd():
            say(f"  Run in:  {plan.record.cwd}")
        self._how.alert(f"  Command: {shlex.join(plan.command())}")

    def rollback(self, journal: Journal, plan: Plan | None) -> None:
        """Send the event if the last launch failed. With no plan, the training starts afresh."""
        if journal.launches and (journal.launches[-1].death or journal.outcome not in NO_FAILURES):
            last = journal.attempts[-1]
            self._notifier.send(
                "rollback",
                run=journal.record.run,
                attempt=len(journal.launches),
                cause=last.outcome,
                detail=last.detail,
                from_step=last.last_step,
                step=plan.choice.checkpoint.step if plan else 0,
                checkpoint=plan.choice.checkpoint.path if plan else None,
                changes=asdict(journal.record.changes),
                skipped_steps=journal.skipped_steps,
            )

    def hang(self, journal: Journal) -> None:
        last = journal.attempts[-1]
        self._notifier.send("hang", run=journal.record.run, step=last.last_step, detail=last.detail)

    def ending(self, result: TrainingResult) -> None:
        facts = {"outcome": result.outcome, "exit_status": result.exit_status, "advice": result.advice}
        self._notifier.send("ending", run=result.output, detail=result.attempts[-1].detail, **facts)

    def error(self, error: CkptError) -> None:
        self._notifier.send("ending", outcome="error", code=error.code, detail=error.message, advice=error.fix)
