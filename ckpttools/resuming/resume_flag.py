"""Finding what the script's own flag for resuming takes, where the command does not have that flag."""

from __future__ import annotations

from collections.abc import Callable

from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.journal import Journal
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.plan import Plan

_LOADS_BY_ITS_OWN_FLAG = ("accelerate", "deepspeed", "plain")
_REFUSALS = ("not_resumed", "other_checkpoint")
# Where a script loads by itself, its flag may mean a warm start. The checkpoint comes twice, as a crash may be chance.
_CHOICES = ("nothing", "checkpoint", "folder", "checkpoint")


class FlagTrials:
    """The starts that make up one launch. The journal remembers the choice with which the script loaded."""

    def __init__(self, journal: Journal, plan: Plan, say: Callable[[str], None], *, is_allowed: bool) -> None:
        self._journal, self._say = journal, say
        self._is_allowed = is_allowed and plan.choice.checkpoint.framework in _LOADS_BY_ITS_OWN_FLAG
        self._values = {"checkpoint": str(plan.staged), "folder": str(plan.staged.parent)}
        self._choices = list(filter(None, (journal.resume_flag_takes, *_CHOICES)))

    def applied_to(self, settings: Settings) -> Settings:
        journal, value = self._journal, self._values.get(self._choices[0])
        if not self._is_allowed or journal.resume_flag is None:
            return settings
        if value is None:
            return settings._replace(tries_without_flag=journal.resume_flag_takes is None)
        self._say(f"  Flag:    ckpt sets {journal.resume_flag} for the {self._choices[0]}")
        return settings._replace(resume_flag=journal.resume_flag, resume_value=value)

    def has_another(self, seen: Observed, ending: str) -> bool:
        """Call after each start, with its outcome or its error's code. Returns whether to start again."""
        journal = self._journal
        journal.resume_flag = seen.resume_flag or journal.resume_flag
        if not self._is_allowed or journal.resume_flag not in seen.unset_flags.values():
            return False
        choice = self._choices.pop(0)
        if seen.training_since is not None or ending == "finished":
            journal.resume_flag_takes = choice
            return False
        crashed_on_it = ending == "crashed" and seen.precision is None and journal.resume_flag_takes is None
        if is_retried := bool(self._choices) and (ending in _REFUSALS or crashed_on_it):
            self._say("The script did not load the checkpoint, so it is started again.")
        return is_retried
