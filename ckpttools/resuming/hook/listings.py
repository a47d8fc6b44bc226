"""Hiding ckpt's own folder from a script that lists its output folder, to rotate its saves or to find the newest."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Iterator

from .patching import Function

OWN_FOLDER = "_ckpt"
_OWN_FILES = ("lock", "run.json", "journal.json", "kept-v1", "steps-v1")


def hide_own_folder() -> None:
    """glob, pathlib and os.walk go through these two. A listing by descriptor, as rmtree makes, stays whole."""
    for name, without in (("listdir", _names), ("scandir", _Entries)):
        original = getattr(os, name)
        setattr(os, name, listing := _Listing(original, without))
        if original in os.supports_fd:
            os.supports_fd.add(listing)


class _Listing:
    """Not a function, which would become a method where pathlib stores it in a class."""

    def __init__(self, original: Function, without: Function) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._original, self._without = "os", original, without

    def __call__(self, path: Any = None) -> Any:
        found = self._original(path)
        return self._without(found) if _holds_own_folder(path) and not _must_see_all() else found

    def __reduce__(self) -> str:
        return self._original.__name__


class _Entries:
    def __init__(self, entries: Any) -> None:
        self._entries = entries
        self.close = entries.close

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(entry for entry in self._entries if os.fsdecode(entry.name) != OWN_FOLDER)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _names(names: list[Any]) -> list[Any]:
    return [name for name in names if os.fsdecode(name) != OWN_FOLDER]


def _holds_own_folder(path: Any) -> bool:
    """A script may have a folder of that name itself."""
    if path is not None and not isinstance(path, (str, bytes, os.PathLike)):
        return False
    own = os.path.join(os.fsdecode(path or "."), OWN_FOLDER)
    return os.path.isdir(own) and any(os.path.exists(os.path.join(own, name)) for name in _OWN_FILES)


def _must_see_all() -> bool:
    """Whether the caller is shutil's rmtree, or a ckpt command within the training's."""
    frame: Any = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "ckpttools" or (package == "shutil" and "rmtree" in frame.f_code.co_name):
            return True
        frame = frame.f_back
    return False
