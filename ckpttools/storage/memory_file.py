"""Writing one file on tmpfs from many threads.

`write` holds the file's lock while it allocates and fills pages, so one file grows at the speed of one core. A page
fault takes no such lock, but costs half as much again. So threads queue for `write` while the queue is short, and the
rest copy their windows through a mapping.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from ckpttools.storage import libc
from ckpttools.storage.cores import usable_cores

# Threads that are writing to one file or waiting to.
_LONGEST_QUEUE = 3
# The kernel zeroes new pages, and this many are still in the core's cache when they are filled.
_STEP_BYTES = 1 << 20


def is_in_memory(descriptor: int) -> bool:
    """Return True for a file on Linux's tmpfs, the one ordinary file system whose files have seals."""
    try:
        return sys.platform == "linux" and fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) >= 0
    except (AttributeError, OSError):
        return False


class MemoryFile:
    """The queue and the mapping of one output file."""

    def __init__(self, path: Path, nbytes: int) -> None:
        self._path = path
        self._nbytes = nbytes
        self._queued = 0
        # With few cores, a long queue leaves none idle, and the dearer way only adds work.
        self._can_map = usable_cores() > _LONGEST_QUEUE
        self._mapping: mmap.mmap | None = None
        self._lock = threading.Lock()
        self._writing = threading.Lock()

    def write_pages(self, offset: int, data: memoryview, write: Callable[[int, memoryview], None]) -> None:
        """Store a window, through the mapping or by calling `write`."""
        if self._queued >= _LONGEST_QUEUE and self._can_map and not data.readonly:
            try:
                self._copy(offset, data)
                return
            except (OSError, OverflowError):
                # No address space, a kernel before 5.14, or no room: `write` succeeds or names the cause.
                self._can_map = False
        with self._lock:
            self._queued += 1
        try:
            # A thread sleeps on this lock, where on the kernel's it would spin and keep a core from other windows.
            with self._writing:
                write(offset, data)
        finally:
            with self._lock:
                self._queued -= 1

    def close(self) -> None:
        if self._mapping is not None:
            self._mapping.close()

    def _copy(self, offset: int, data: memoryview) -> None:
        if not 0 <= offset <= self._nbytes - len(data):
            raise ValueError(f"{len(data)} bytes at {offset} lie outside {self._path}")
        target, source = _address(self._mapped()) + offset, _address(data)
        for done in range(0, len(data), _STEP_BYTES):
            count = min(_STEP_BYTES, len(data) - done)
            # Allocating first turns a full file system into an error. A plain store would raise SIGBUS.
            libc.madvise(target + done, count, libc.MADV_POPULATE_WRITE)
            ctypes.memmove(target + done, source + done, count)
        # The pages stay in the file, and no longer count as this process's memory.
        libc.madvise(target, len(data), libc.MADV_DONTNEED)

    def _mapped(self) -> mmap.mmap:
        """Map the whole file once: each new mapping would stop the page faults of all other threads."""
        with self._lock:
            if self._mapping is None:
                descriptor = os.open(self._path, os.O_RDWR)
                try:
                    os.ftruncate(descriptor, self._nbytes)
                    self._mapping = mmap.mmap(descriptor, self._nbytes)
                finally:
                    os.close(descriptor)
            return self._mapping


def _address(buffer: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
