"""Keeping a script that starts from scratch off the files of the training that it should go on with."""

from __future__ import annotations

import importlib
import json
import os
import re
import shutil
from contextlib import suppress
from typing import Any

from .gate import CLOSED, wait_at_gate
from .listings import OWN_FOLDER
from .patching import Function, Patches
from .paths import TENSOR_SUFFIXES, is_named_as_output, is_within
from .resume_flag import program
from .session import Session
from .settings import RANKS_FOLDER

_JOURNAL = os.path.join(OWN_FOLDER, "journal.json")
_LEVELS_BELOW_A_RUN = 3


def guard_removals(session: Session) -> None:
    patches = Patches()

    @patches.around(shutil, "rmtree")
    def rmtree(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, (str, os.PathLike)) or not os.path.isdir(path) or kwargs.get("dir_fd") is not None:
            return original(path, *args, **kwargs)
        folder = os.path.realpath(path)
        _require_checkpoint_spared(folder, session)
        with suppress(OSError):
            if os.listdir(folder):
                _hold(session, folder, exists=True)
        if session.settings.run == folder and is_within(session.folder, folder):
            return _empty_around_own_folder(folder, original)
        if os.path.isdir(os.path.join(folder, OWN_FOLDER)):
            with suppress(OSError):  # The supervisor may be writing there just now.
                return original(path, *args, **kwargs)
        return original(path, *args, **kwargs)

    patches.apply()


def _empty_around_own_folder(run: str, rmtree: Function) -> None:
    """A loop may clear its folder before each save. The hook itself lies there, and the journal."""
    for path in (os.path.join(run, name) for name in os.listdir(run) if name != OWN_FOLDER):
        with suppress(FileNotFoundError):  # Another rank does the same.
            (rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)


def patch_writes(torch: Any, patches: Patches, session: Session) -> None:
    if session.settings.auto and not session.resuming:

        @patches.around(torch, "save", "obj", "f")
        def save(original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            _hold_before_writing(session, f)
            return original(obj, f, *args, **kwargs)

    elif session.settings.tries_without_flag:
        _stop_at_any_removal(patches, session)


def _stop_at_any_removal(patches: Patches, session: Session) -> None:
    """A false alarm costs little here, as the script is then started with its flag."""
    run = str(session.settings.run)

    def is_on_trial() -> bool:
        return bool(session.resume_flag.unset) and session.resuming and not session.loaded and not _has_trained(session)

    def remove(original: Function, path: Any, **kwargs: Any) -> Any:
        if not kwargs and os.fsdecode(path).endswith(TENSOR_SUFFIXES) and is_on_trial():
            folder = os.path.realpath(os.path.dirname(os.fsdecode(path)))
            if is_within(folder, run):
                session.refuse_fresh_start(f"was about to delete {path} without loading the checkpoint.")
        return original(path, **kwargs)

    def start(original: Function, *args: Any, **kwargs: Any) -> Any:
        line = next((str(word) for word in (*args, kwargs.get("args")) if isinstance(word, (str, list, tuple))), "")
        if re.search(r"\brm\b", line) and os.path.basename(run) in line and is_on_trial():
            session.refuse_fresh_start(f"was about to run {line} without loading the checkpoint.")
        return original(*args, **kwargs)

    patches.around(os, "remove")(remove)
    patches.around(os, "unlink")(remove)
    patches.around(os, "system")(start)
    patches.around(importlib.import_module("subprocess").Popen, "__init__")(start)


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
            is_own_file = exists and run == folder and not is_within(os.getcwd(), run) and _was_trained_by_this(run)
            wait_at_gate(session.folder, run, is_output=is_own_file or is_named_as_output(run))
            return
        run = os.path.dirname(run)


def _was_trained_by_this(run: str) -> bool:
    """Another script may only be exporting into the run, or keeping a cache there."""
    with suppress(OSError, ValueError, LookupError, TypeError), open(os.path.join(run, _JOURNAL), "rb") as journal:
        return program() in map(os.path.basename, json.load(journal)["record"]["command"])
    return False


def _require_checkpoint_spared(folder: str, session: Session) -> None:
    settings = session.settings
    is_in_it = any(is_within(path, folder) for path in (str(settings.checkpoint), *settings.earlier_runs))
    if session.resuming and is_in_it and not session.loaded and not _has_trained(session):
        session.refuse_fresh_start(f"was about to delete {folder} without loading {settings.checkpoint}.")


def _has_trained(session: Session) -> bool:
    """In any process. From then on, one that has loaded nothing is a wrapper that tidies up."""
    with suppress(OSError):
        return session.claim.has_finished() or bool(os.listdir(os.path.join(session.folder, RANKS_FOLDER)))
    return True
