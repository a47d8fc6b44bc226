"""Keeping a second ckpt away from a run folder. The kernel gives up the lock of one that was killed."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import OutputError
from ckpttools.resuming.journal import cannot_write
from ckpttools.resuming.processes import read_proc
from ckpttools.resuming.record import OWN_FOLDER
from ckpttools.wording import listed

_LOCK = Path(OWN_FOLDER, "lock")
_STRAGGLER_SECONDS = 90


class RunLocks:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._held: dict[Path, int] = {}

    def take(self, run: Path) -> None:
        """Lock the run, making its folder if need be. Raises if another ckpt has it."""
        if run in self._held:
            return
        try:
            descriptor = lock_file(run / _LOCK, self._warn)
        except OSError as error:
            raise cannot_write(run / _LOCK, error) from error
        if descriptor is None:
            fix = "Stop that one first, or give this training a folder of its own."
            raise OutputError("run_in_use", f"Another ckpt is training in {run}.", fix, run)
        self._held[run] = descriptor

    def release(self, run: Path) -> None:
        if (descriptor := self._held.pop(run, None)) is not None:
            with suppress(OSError):
                (run / _LOCK).unlink()
            os.close(descriptor)
            with suppress(OSError):  # Some scripts refuse an output folder that is not empty.
                (run / OWN_FOLDER).rmdir()

    def release_all(self) -> None:
        for run in list(self._held):
            self.release(run)


def lock_file(path: Path, warn: Callable[[str], None]) -> int | None:
    """Return a descriptor that holds the lock, or None if another process has it. A holder may delete the file."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        except OSError as error:
            warn(f"{path} cannot be locked ({error.strerror}), so a second ckpt on this run would not be noticed.")
            return descriptor
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        os.close(descriptor)


def wait_for_stragglers(hook: Path) -> None:
    """Wait for the launch of a killed ckpt to end. Its guard takes some seconds, in which it may still save."""
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    mark = os.fsencode(f"PYTHONPATH={hook}")
    while os.path.isdir("/proc") and (
        left := [pid for pid in os.listdir("/proc") if pid.isdigit() and mark in read_proc(int(pid), "environ")]
    ):
        if time.monotonic() > deadline:
            message = f"The last launch of this run is still there, without its ckpt: process {listed(left)}."
            raise OutputError("run_in_use", message, "End it, and run the same command again.", hook)
        time.sleep(0.1)
