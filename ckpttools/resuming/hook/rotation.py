"""Sparing the last good checkpoint from a framework's rotation, for only as long as it is needed.

The framework rotates as it would alone, and its deletion of two checkpoints is put off: the newest that is known to be
good, and the next one, without which none might last long enough to become known.
"""

from __future__ import annotations

import functools
import os
import shutil
import sys
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from .orders import last_order
from .settings import Settings

_ROTATING_PACKAGES = ("transformers", "accelerate")
_ANSWER_SECONDS, _POLL_SECONDS = 5, 0.05


def last_good_and_next(saves: Sequence[str], step_of: Callable[[str], int], sound_until: int) -> set[str]:
    """`saves` are oldest first."""
    good = sum(step_of(path) <= sound_until for path in saves)
    return set(saves[max(good - 1, 0) : good + 1])


class Rotation:
    def __init__(self, folder: str, settings: Settings, emit: Callable[..., None]) -> None:
        self._folder = folder
        self._emit = emit
        self._sound_until = settings.step
        self._steps: dict[str, int] = {}
        self._spared: set[str] = set()
        self._kept_folders: set[str] = set()
        self._is_guarding = False
        self._remove = shutil.rmtree
        if kept := settings.kept_checkpoint or settings.checkpoint:
            self._steps[os.path.realpath(kept)] = settings.step

    def guard(self) -> None:
        if self._is_guarding:
            return
        self._is_guarding = True
        remove = self._remove = shutil.rmtree

        @functools.wraps(remove)
        def rmtree(path: Any, *args: Any, **kwargs: Any) -> None:
            caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            real = os.path.realpath(path) if caller in _ROTATING_PACKAGES else ""
            if real in self._steps and real in self._needed():
                self._spared.add(real)
                self._emit("spared", path=real)
            else:
                remove(path, *args, **kwargs)

        shutil.rmtree = rmtree  # type: ignore[assignment]

    def note_loaded(self, checkpoint: str, step: int) -> None:
        self._steps[os.path.realpath(checkpoint)] = step
        self._sound_until = max(self._sound_until, step)

    def note_saved(self, checkpoint: str, step: int) -> None:
        self._steps[checkpoint] = step
        self._spared.discard(checkpoint)
        if self._spared:
            self._release(self._spared - self._needed())

    def note_kept(self, folder: str) -> None:
        """A folder of kept saves, which goes with the spared ones at a sound ending."""
        if folder not in self._kept_folders:
            self._kept_folders.add(folder)
            self._emit("spared", path=folder)

    def finish(self) -> None:
        """Before the script goes on to publish its folder. A supervisor that answers late deletes them itself."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        has_any = self._spared or self._kept_folders
        while has_any and last_order(self._folder, "ending") is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if last_order(self._folder, "ending") == "sound":
            self.give_up()

    def give_up(self) -> None:
        self._steps = {}
        self._release(self._spared | self._kept_folders)
        while self._kept_folders:
            with suppress(OSError):  # It is empty unless it lies in the run folder itself.
                os.rmdir(os.path.dirname(self._kept_folders.pop()))

    def _needed(self) -> set[str]:
        if last_order(self._folder, "alone") is not None:
            return set()
        sound_until = max(self._sound_until, int(last_order(self._folder, "sound") or 0))
        self._steps = {path: step for path, step in self._steps.items() if os.path.isdir(path)}
        saves = sorted(self._steps, key=self._steps.__getitem__)
        return last_good_and_next(saves, self._steps.__getitem__, sound_until)

    def _release(self, paths: set[str]) -> None:
        self._spared -= paths
        for path in paths:
            self._remove(path, ignore_errors=True)
