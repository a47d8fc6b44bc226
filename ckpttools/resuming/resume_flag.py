"""Finding what the script's own flag for resuming takes, where the command does not have that flag."""

from __future__ import annotations

from collections.abc import Callable

from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.journal import Journal
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.plan import Plan

_LOADS_BY_ITS_OWN_FLAG = ("accelerate", "deepspeed", "plain")
_REFUSALS = ("not_resumed", "other_checkpoint")
# The script may load without the flag. The first comes again, as its failure may have had another cause.
_CHOICES = ("checkpoint", "folder", "nothing", "checkpoint")


class FlagTrials:
    """The starts that make up one launch. The journal remembers the choice with which the script loaded."""

    def __init__(self, journal: Journal, plan: Plan, say: Callable[[str], None], *, is_allowed: bool) -> None:
        self._journal, self._say = journal, say
        self._is_allowed = is_allowed and plan.choice.checkpoint.framework in _LOADS_BY_ITS_OWN_FLAG
        self._values = {"checkpoint": str(plan.staged), "folder": str(plan.staged.parent)}
        self._choices = list(filter(None, (journal.resume_flag_takes, *_CHOICES)))
        self._flag: str | None = None

    def applied_to(self, settings: Settings) -> Settings:
        self._flag = self._journal.resume_flag if self._is_allowed else None
        if self._flag is None or (value := self._values.get(self._choices[0])) is None:
            return settings
        self._say(f"  Flag:    {self._flag} is set to {value}, unless the command has it")
        return settings._replace(resume_flag=self._flag, resume_value=value)

    def has_another(self, seen: Observed, ending: str) -> bool:
        """Call after each start, with its outcome or its error's code. Returns whether to start again."""
        journal = self._journal
        if self._flag is None:
            journal.resume_flag = seen.resume_flag or journal.resume_flag
            is_retried = self._is_allowed and ending == "not_resumed" and seen.resume_flag is not None
        elif seen.training_since is not None or ending == "finished":
            journal.resume_flag_takes, is_retried = self._choices[0], False
        else:
            self._choices.pop(0)
            crashed_on_it = ending == "crashed" and seen.precision is None and journal.resume_flag_takes is None
            has_the_flag = self._flag in seen.unset_flags.values()
            is_retried = bool(self._choices) and has_the_flag and (ending in _REFUSALS or crashed_on_it)
        if is_retried:
            self._say("The script did not load the checkpoint, so it starts again with its flag set another way.")
        return is_retried
