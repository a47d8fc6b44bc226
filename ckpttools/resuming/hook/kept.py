"""Keeping the save that a script is about to overwrite or rotate away, in `_ckpt/kept-v1/N/` beside it."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress

from .orders import last_order
from .rotation import last_good_and_next
from .session import Session

KEPT = ("_ckpt", "kept-v1")


class KeptSaves:
    """Of each series at most three stay: the previous one, the last that is known to be good, and the one after that.

    Without the third, none might last long enough to become known. Nothing is ever copied.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._steps: dict[str, int] = {}

    def note_written(self, path: str) -> None:
        self._steps[path] = self._session.progress.step

    def keep(self, path: str, *, by_link: bool = False, by_name: bool = False) -> str | None:
        """Move the save aside and return its new place. A link will do if it is replaced rather than written into.

        With `by_name`, names that differ in their digits are no series, as for averages of two decays.
        """
        # A script that saves through a link means to reach the file behind it.
        is_linked = os.path.islink(path) or (os.path.isfile(path) and os.stat(path).st_nlink > 1 and not by_link)
        if is_linked or not (os.path.isfile(path) or os.path.isdir(path)):
            return None
        folder, name = os.path.split(path)
        home = os.path.join(folder, *KEPT)
        try:
            earlier = _kept_in(home)
            kind = (lambda name: name) if by_name else series_of
            self._drop([old for old in earlier if kind(os.path.basename(old)) == kind(name)], path)
            if shutil.disk_usage(folder).free < 2 * _size_of(path):
                self._session.warn(f"The disk is too full for ckpt to keep earlier saves in {folder}.")
                return None
            place = os.path.join(_new_holder(home), name)
            (os.link if by_link else os.rename)(path, place)
        except OSError as error:
            self._session.warn(f"An earlier save in {folder} could not be kept: {error.strerror}.")
            return None
        self._steps[place] = self._step_of(path)
        self._session.emit("kept", path=os.path.realpath(place), step=self._steps[place])
        self._session.rotation.note_kept(os.path.realpath(home))
        return place

    def put_back(self, place: str, path: str) -> None:
        os.replace(place, path)
        with suppress(OSError):
            os.rmdir(os.path.dirname(place))

    def _step_of(self, path: str) -> int:
        return self._steps.get(path, 0)  # Any from before this launch is older than all of its own.

    def _drop(self, earlier: list[str], newest: str) -> None:
        sound_until = max(self._session.settings.step, int(last_order(self._session.folder, "sound") or 0))
        for path in set(earlier) - last_good_and_next([*earlier, newest], self._step_of, sound_until):
            shutil.rmtree(os.path.dirname(path))


def _numbers_in(home: str) -> list[int]:
    return sorted(int(name) for name in os.listdir(home) if name.isdigit()) if os.path.isdir(home) else []


def _kept_in(home: str) -> list[str]:
    """Oldest first."""
    kept: list[str] = []
    for holder in (os.path.join(home, str(number)) for number in _numbers_in(home)):
        with suppress(FileNotFoundError):  # Another rank has just dropped its own.
            kept += [os.path.join(holder, name) for name in os.listdir(holder)]
    return kept


def _new_holder(home: str) -> str:
    os.makedirs(home, exist_ok=True)
    number = max(_numbers_in(home), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):  # Another rank was first.
            os.mkdir(holder := os.path.join(home, str(number)))
            return holder


def series_of(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _size_of(path: str) -> int:
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]
    return sum(map(os.path.getsize, files))
