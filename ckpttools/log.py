"""The one channel by which a job tells its user what it chose, what it doubts and what it found."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ckpttools.errors import CkptError, UnsupportedError, fix_of
from ckpttools.fixes import Fix, without_command, worded
from ckpttools.wording import counted, listed

Level = Literal["note", "warning", "error"]

Display = Callable[[int, str], AbstractContextManager[Callable[[int], None]]]
"""Given a total and its unit, shows progress while it is entered. It yields what to call with each amount done."""

opening_display: ContextVar[Display | None] = ContextVar("opening_display", default=None)
"""A front end sets this to show how far the reading of a checkpoint's metadata has come."""


@contextmanager
def showing_progress(total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield what to call with each amount of metadata that has been read, one call at a time."""
    if (display := opening_display.get()) is None:
        yield lambda _: None
    else:
        with display(total, unit) as advance:
            yield advance


@dataclass(frozen=True)
class Entry:
    """One thing to tell. Code tests `code` and `path`, and never the message."""

    level: Level
    code: str
    message: str
    fix: Fix = ()
    path: Path | None = None

    @classmethod
    def of(cls, error: CkptError) -> Entry:
        """Return an error as a finding of doctor's. What ckpt cannot interpret is unchecked, and not damage."""
        fix = without_command(fix_of(error), "doctor")
        if isinstance(error, UnsupportedError) and error.code != "unknown_format":
            return cls("warning", "unchecked", error.message, fix, error.path)
        return cls("error", error.code, error.message, fix, error.path)


class Log:
    """The entries of one job, in order and without repeats. Any thread may add to it.

    `options` names the options of the running command, so that no fix advises one that it lacks. `listener` gets
    each entry as it is added.
    """

    def __init__(self, options: Container[str] | None = None, listener: Callable[[Entry], None] | None = None) -> None:
        self.options = options
        self._listener = listener
        self._entries: dict[Entry, None] = {}
        self._retries: Counter[tuple[Path, str]] = Counter()
        self._lock = threading.Lock()

    def add(self, entry: Entry) -> None:
        with self._lock:
            is_new = entry not in self._entries
            self._entries[entry] = None
        if is_new and self._listener:
            self._listener(entry)

    def note(self, message: str, fix: Fix = (), *, code: str = "") -> None:
        """Tell of a choice that was made on the user's behalf."""
        self.add(Entry("note", code, message, fix))

    def warn(self, message: str, fix: Fix = (), *, code: str = "", path: Path | None = None) -> None:
        """Tell of something that may make the result differ from what the user wants."""
        self.add(Entry("warning", code, message, fix, path))

    def retried(self, path: Path, cause: str) -> None:
        with self._lock:
            self._retries[path, cause] += 1

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries)

    @property
    def notes(self) -> list[str]:
        return self._worded("note")

    @property
    def warnings(self) -> list[str]:
        if not self._retries:
            return self._worded("warning")
        causes = sorted({cause for _, cause in self._retries})
        paths = sorted({str(path) for path, _ in self._retries})
        retries = f"retried {counted(self._retries.total(), 'read')} after {', '.join(causes)} in {listed(paths, 3)}"
        return [*self._worded("warning"), f"The storage is unreliable: {retries}."]

    def has(self, code: str) -> bool:
        return any(entry.code == code for entry in self.entries)

    def text_of(self, entry: Entry) -> str:
        return f"{entry.message} {worded(entry.fix, self.options)}".strip()

    def _worded(self, level: Level) -> list[str]:
        return list(filter(None, (self.text_of(entry) for entry in self.entries if entry.level == level)))
