"""Keeping a script that starts from scratch off the files of the training that it should go on with."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from typing import Any

from .gate import CLOSED, wait_at_gate
from .patching import Function, Patches
from .paths import is_named_as_output, is_within
from .session import Session
from .settings import RANKS_FOLDER

_JOURNAL = os.path.join("_ckpt", "journal.json")
_LEVELS_BELOW_A_RUN = 3


def guard_removals(session: Session) -> None:
    patches = Patches()

    @patches.around(shutil, "rmtree")
    def rmtree(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, (str, bytes, os.PathLike)) and kwargs.get("dir_fd") is None:
            folder = os.path.realpath(os.fsdecode(path))
            _require_checkpoint_spared(folder, session)
            _hold(session, folder, exists=True)
        return original(path, *args, **kwargs)

    patches.apply()


def patch_torch_save(torch: Any, patches: Patches, session: Session) -> None:
    if session.settings.auto and not session.resuming:

        @patches.around(torch, "save", "obj", "f")
        def save(original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            _hold_before_writing(session, f)
            return original(obj, f, *args, **kwargs)


def patch_save_file(module: Any, patches: Patches, session: Session) -> None:
    if session.settings.auto and not session.resuming and hasattr(module, "save_file"):

        @patches.around(module, "save_file")
        def save_file(original: Function, *args: Any, **kwargs: Any) -> Any:
            _hold_before_writing(session, args[1] if args[1:] else kwargs.get("filename"))
            return original(*args, **kwargs)


def _hold_before_writing(session: Session, file: Any) -> None:
    if isinstance(file, (str, os.PathLike)):
        path = os.path.abspath(os.fsdecode(file))
        _hold(session, os.path.realpath(os.path.dirname(path)), exists=os.path.exists(path))


def _hold(session: Session, folder: str, *, exists: bool) -> None:
    """A launch that has not named its run yet waits here, if it is about to change one that has a journal."""
    if not os.path.exists(os.path.join(session.folder, CLOSED)):
        return
    run = folder
    for _ in range(1 + _LEVELS_BELOW_A_RUN * exists):  # A new file further down may be a new experiment's.
        if os.path.exists(os.path.join(run, _JOURNAL)):
            is_output = is_named_as_output(run) or (run == folder and not is_within(os.getcwd(), run))
            wait_at_gate(session.folder, run, is_output=is_output)
            return
        run = os.path.dirname(run)


def _require_checkpoint_spared(folder: str, session: Session) -> None:
    settings = session.settings
    if not session.resuming or session.loaded or session.claim.has_finished():
        return
    if any(is_within(path, folder) for path in (str(settings.checkpoint), *settings.earlier_runs)):
        with suppress(OSError):
            if not os.listdir(os.path.join(session.folder, RANKS_FOLDER)):  # Later, it is a wrapper that tidies up.
                session.refuse_fresh_start(f"was about to delete {folder} without loading {settings.checkpoint}.")
