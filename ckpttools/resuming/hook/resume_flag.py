"""A script's own flag for resuming, which some scripts cannot be given until there is a checkpoint."""

from __future__ import annotations

import os
import re
import sys
import weakref
from typing import Any, Callable

from .patching import Function, Patches
from .paths import is_within
from .settings import CHECKPOINT_VARIABLE, Settings

_RESUMES = re.compile(r"resume(_from)?(_(checkpoint|ckpt))?(_(path|dir|file))?|resume_training|auto_resume")


def program() -> str:
    return os.path.basename(sys.argv[0]) if sys.argv else ""


class ResumeFlag:
    """The checkpoint is for the command's first training, so the flag is taken back when another is set up."""

    def __init__(self, settings: Settings, emit: Callable[..., None]) -> None:
        self._settings, self._emit = settings, emit
        self.unset: str | None = None
        """The flag, if the script has one and the command does not."""
        self._given: list[tuple[Any, str, Any, Any]] = []
        self._read_files: set[str] = set()
        variable = os.environ.get(CHECKPOINT_VARIABLE)
        self._is_from_the_variable = bool(variable) and any(str(variable) in word for word in sys.argv)

    def offer(self, parser: Any, parsed: Any, *, may_give: bool) -> None:
        """Call after each parse of the script's arguments."""
        if (action := _unset_action(parser, parsed)) is None:
            return
        self.unset = max(action.option_strings, key=len)
        self._emit("unset_flag", program=program(), flag=self.unset)
        if may_give and not self._is_from_the_variable and self._settings.resume_flag == f"{program()} {self.unset}":
            value = (action.type or str)(self._settings.resume_value) if _takes_a_path(action) else True
            self._given.append((parsed, action.dest, getattr(parsed, action.dest, None), value))
            self.give()

    def give(self) -> None:
        self._read_files.clear()
        for parsed, name, _, value in self._given:
            setattr(parsed, name, value)

    def _take_back(self) -> None:
        for parsed, name, own, value in self._given:
            if getattr(parsed, name, None) is value:
                setattr(parsed, name, own)

    def guard(self, torch: Any, session: Any) -> None:
        """Refuse to fill a later training's optimizer from the checkpoint, if the script or a wrapper passed it on."""
        is_first_training = session.resuming
        if not (self._is_from_the_variable or (is_first_training and self._settings.resume_flag)):
            return
        patches, is_reread = Patches(), False
        filled: list[weakref.ref[Any]] = []  # The first may be gone by then.

        @patches.around(torch.optim.Optimizer, "__init__")
        def init(original: Function, *args: Any, **kwargs: Any) -> None:
            if session.has_begun:
                self._take_back()
            original(*args, **kwargs)

        @patches.around(torch, "load", "f")
        def load(original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_reread
            path = os.path.abspath(os.fsdecode(f)) if isinstance(f, (str, os.PathLike)) else ""
            is_reread = bool(filled) and path in self._read_files
            if is_within(path, str(self._settings.checkpoint)):
                self._read_files.add(path)
            return original(f, *args, **kwargs)

        @patches.around(torch.optim.Optimizer, "load_state_dict")
        def load_state_dict(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            is_new = all(known() is not optimizer for known in filled)
            if not is_first_training or (is_reread and is_new and (self._given or self._is_from_the_variable)):
                session.refuse_shared_checkpoint()
            filled.append(weakref.ref(optimizer))
            return original(optimizer, *args, **kwargs)

        patches.apply()


def _unset_action(parser: Any, parsed: Any) -> Any:
    """The parser's action for resuming, if it takes a path or nothing, and the command has set none of the kind."""
    actions = [action for action in parser._actions if action.option_strings and _RESUMES.fullmatch(action.dest)]
    if any(getattr(parsed, action.dest, None) for action in actions):
        return None
    usable = [action for action in actions if _takes_a_path(action) or action.const is True]
    return min(usable, key=lambda action: action.const is True, default=None)


def _takes_a_path(action: Any) -> bool:
    is_text = action.type in (None, str) or getattr(action.type, "__name__", "") == "Path"
    return is_text and action.nargs in (None, "?") and not action.choices
