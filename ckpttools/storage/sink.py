"""Writing one output file from many threads, straight to the disk."""

from __future__ import annotations

import errno
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ckpttools.storage import libc
from ckpttools.storage.memory_file import MemoryFile, is_in_memory

PAGE_BYTES = 4096


class Sink(Protocol):
    """A new file of known size. Many threads write to it at once."""

    in_order: bool
    """It must get one window at a time, from front to back."""

    def write_pages(self, offset: int, data: memoryview) -> None:
        """Write a window whose offset and buffer both start on a page boundary. The buffer is used again."""

    def finish(self) -> None:
        """Return once the file is stored durably. Called once, after the last write."""

    def close(self) -> None:
        """End the writing, and drop the file unless it is finished. May be called again."""


class SinkFile:
    """A new file of known size, filled by positioned writes. `finish` returns once it is on disk.

    On a local disk, whole pages bypass the page cache: that saves a copy and leaves the user's memory alone.
    On tmpfs, `MemoryFile` lets more threads write than the file's lock would.
    Elsewhere each write starts its own write-back, so the final sync has little left to do.
    """

    in_order = False

    def __init__(self, path: Path, nbytes: int) -> None:
        self.path = path
        self._nbytes = nbytes
        self._lock = threading.Lock()
        self._buffered: int | None = None
        self._direct: int | None = None
        self._direct_works = True
        self._in_memory: MemoryFile | None = None

    def write_pages(self, offset: int, data: memoryview) -> None:
        """Like `write`, for an offset and a buffer that both start on a page boundary."""
        self._open()
        if self._in_memory is not None:
            self._in_memory.write_pages(offset, data, self.write)
            return
        done = 0
        if self._direct is not None and self._direct_works:
            try:
                done = os.pwrite(self._direct, data[: len(data) - len(data) % PAGE_BYTES], offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct_works = False
        if done < len(data):
            self.write(offset + done, data[done:])
            if hasattr(os, "posix_fadvise"):
                with suppress(OSError):
                    os.posix_fadvise(self._open(), offset + done, len(data) - done, os.POSIX_FADV_DONTNEED)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        descriptor = self._open()
        rest = memoryview(data)
        while len(rest):
            count = os.pwrite(descriptor, rest, offset)
            offset += count
            rest = rest[count:]

    def finish(self) -> None:
        try:
            os.fsync(self._open())
        finally:
            self.close()

    def close(self) -> None:
        if self._in_memory is not None:
            self._in_memory.close()
        descriptors = (self._buffered, self._direct)
        self._buffered = self._direct = self._in_memory = None
        for descriptor in descriptors:
            if descriptor is not None:
                os.close(descriptor)

    def _open(self) -> int:
        with self._lock:
            if self._buffered is None:
                self._buffered = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
                # Network, FUSE and memory file systems have no block device; direct writes are slow or refused there.
                if os.major(os.fstat(self._buffered).st_dev) and hasattr(os, "O_DIRECT") and self._nbytes:
                    self._reserve(self._buffered)
                    with suppress(OSError):
                        self._direct = os.open(self.path, os.O_WRONLY | os.O_DIRECT)
                elif is_in_memory(self._buffered):
                    self._in_memory = MemoryFile(self.path, self._nbytes)
            return self._buffered

    def _reserve(self, descriptor: int) -> None:
        """Writes into reserved space run side by side; writes that grow a file queue up."""
        try:
            libc.fallocate(descriptor, self._nbytes)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise


def write_synced(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    # Some mounts cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
