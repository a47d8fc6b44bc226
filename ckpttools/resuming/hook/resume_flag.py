"""A script's own flag for resuming, which some scripts cannot be given until there is a checkpoint."""

from __future__ import annotations

import re
from typing import Any

_RESUMES = re.compile(r"resume(_from)?(_(checkpoint|ckpt))?(_(path|dir|file))?|resume_training|auto_resume")


def unset_resume_flag(parser: Any, parsed: Any) -> Any:
    """The parser's action for resuming, if it takes a path or nothing, and the command has set none of the kind."""
    actions = [action for action in parser._actions if action.option_strings and _RESUMES.fullmatch(action.dest)]
    if any(getattr(parsed, action.dest, None) for action in actions):
        return None
    usable = [action for action in actions if _takes_a_path(action) or action.const is True]
    return min(usable, key=lambda action: action.const is True, default=None)


def give_checkpoint(action: Any, parsed: Any, checkpoint: str) -> None:
    setattr(parsed, action.dest, (action.type or str)(checkpoint) if _takes_a_path(action) else True)


def _takes_a_path(action: Any) -> bool:
    is_text = action.type in (None, str) or getattr(action.type, "__name__", "") == "Path"
    return is_text and action.nargs in (None, "?") and not action.choices
