"""Reading input files: positioned reads that retry, and never a memory map."""

from __future__ import annotations

import errno
import io
import os
import resource
import stat
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError, NotFoundError, StorageError, damaged
from ckpttools.wording import counted, listed

TRANSIENT_ERRNOS = frozenset(
    {errno.EFAULT, errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ENOMEM, errno.ETIMEDOUT, errno.EBUSY}
)
_PAUSES_SECONDS = (0.0, 0.01, 0.05, 0.2, 0.5, 1.0, 2.0)
_SMALLEST_READ_BYTES = 1 << 16


class RetryLog:
    """The failed reads that were repeated during one job."""

    def __init__(self) -> None:
        self.failures: Counter[tuple[Path, int]] = Counter()
        self._lock = threading.Lock()

    def note(self, path: Path, error_number: int) -> None:
        with self._lock:
            self.failures[path, error_number] += 1

    def warnings(self) -> list[str]:
        if not self.failures:
            return []
        causes = sorted({errno.errorcode[number] for _, number in self.failures})
        paths = sorted({str(path) for path, _ in self.failures})
        return [
            f"The storage is unreliable: retried {counted(self.failures.total(), 'read')} "
            f"after {', '.join(causes)} in {listed(paths, 3)}."
        ]


_current_log: ContextVar[RetryLog | None] = ContextVar("retry_log", default=None)


@contextmanager
def logging_retries() -> Iterator[RetryLog]:
    """Files opened inside this block report their retries to the log, from whichever thread reads them."""
    log = RetryLog()
    token = _current_log.set(log)
    try:
        yield log
    finally:
        _current_log.reset(token)


class _IdleDescriptors:
    """Open files between reads. The open-file limit is the process's, so one pool serves every job."""

    def __init__(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = 4096 if limit == resource.RLIM_INFINITY else min(4096, limit // 2)
        self._idle: OrderedDict[object, int] = OrderedDict()

    # No lock: each step is one atomic dict operation, and `discard` may run inside garbage collection.
    def take(self, owner: object) -> int | None:
        return self._idle.pop(owner, None)

    def give(self, owner: object, descriptor: int) -> None:
        if self._idle.setdefault(owner, descriptor) != descriptor:
            _close(descriptor)
        elif len(self._idle) > self._capacity:
            with suppress(KeyError):
                _close(self._idle.popitem(last=False)[1])

    def discard(self, owner: object) -> None:
        if (descriptor := self.take(owner)) is not None:
            _close(descriptor)


def _close(descriptor: int) -> None:
    with suppress(OSError):
        os.close(descriptor)


_pool = _IdleDescriptors()


class SourceFile:
    """An input file as it was when first opened. Safe to read from many threads; needs no closing."""

    start = 0

    def __init__(self, path: Path) -> None:
        self.path = path
        self._log = _current_log.get()
        self._token = object()
        weakref.finalize(self, _pool.discard, self._token)
        status = self._status()
        if not stat.S_ISREG(status.st_mode):
            raise NotFoundError("not_a_file", f"{path} is not a regular file.", "Give the path of a file.", path)
        self.size = status.st_size
        self._version = (status.st_size, status.st_mtime_ns)

    @property
    def whole(self) -> SourceFile:
        return self

    def read(self, offset: int, nbytes: int) -> bytearray:
        self.require_range(offset, nbytes)
        data = bytearray(nbytes)
        self.read_into(offset, memoryview(data))
        return data

    def head(self, nbytes: int) -> bytes:
        return bytes(self.read(0, min(nbytes, self.size)))

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill the bytes of `out`. After a failure the file is reopened and the reads are smaller."""
        done = failures = 0
        most = total = len(out)
        while done < total:
            try:
                count = self._read_once(offset + done, out[done : done + most])
            except OSError as error:
                self._pause_or_raise(error, failures, offset + done)
                failures += 1
                most = max(_SMALLEST_READ_BYTES, most // 4)
                continue
            if not count:
                self.require_unchanged()
                raise damaged(self.path, f"ends at byte {offset + done:,}, before its data does", "truncated")
            done += count
            failures = 0

    def require_range(self, offset: int, nbytes: int, what: str = "its data") -> None:
        if offset < 0 or nbytes < 0:
            raise damaged(self.path, f"gives an impossible position for {what}")
        if (lacking := offset + nbytes - self.size) > 0:
            raise damaged(self.path, f"is truncated: it stops {lacking:,} bytes before the end of {what}", "truncated")

    def require_unchanged(self) -> None:
        self._require_version(self._status())

    def stream(self) -> io.BufferedReader:
        """A seekable file object over these reads, for libraries that want one."""
        return io.BufferedReader(_Stream(self))

    def _read_once(self, offset: int, out: memoryview) -> int:
        descriptor = _pool.take(self._token)
        is_new = descriptor is None
        if descriptor is None:
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if is_new:
                self._require_version(os.fstat(descriptor))
            count = os.preadv(descriptor, [out], offset)
        except BaseException:
            _close(descriptor)
            raise
        _pool.give(self._token, descriptor)
        return count

    def _status(self) -> os.stat_result:
        failures = 0
        while True:
            try:
                return os.stat(self.path)
            except OSError as error:
                self._pause_or_raise(error, failures, 0)
                failures += 1

    def _require_version(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != self._version:
            raise StorageError(
                "source_changed",
                f"{self.path} changed while it was being read.",
                "Wait until the training or the copy has finished writing it, then run the command again.",
                self.path,
            )

    def _pause_or_raise(self, error: OSError, failures: int, offset: int) -> None:
        if error.errno not in TRANSIENT_ERRNOS:
            raise unreadable(self.path, error) from error
        if failures == len(_PAUSES_SECONDS):
            raise StorageError(
                "read_failed",
                f"{self.path} could not be read at byte {offset:,} in {failures + 1} tries: {error.strerror}. "
                "The storage is at fault; the content may be fine.",
                "Check the mount or the disk, or copy the file to a local disk and use the copy.",
                self.path,
            ) from error
        if self._log is not None and error.errno is not None:
            self._log.note(self.path, error.errno)
        time.sleep(_PAUSES_SECONDS[failures])


class FileSection(SourceFile):
    """A byte range of a file, read as if it were a file."""

    def __init__(self, whole: SourceFile, start: int, nbytes: int) -> None:
        self.path = whole.path
        self.size = nbytes
        self.start = start
        self._whole = whole

    @property
    def whole(self) -> SourceFile:
        return self._whole

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require_range(offset, len(out))
        self._whole.read_into(self.start + offset, out)

    def require_unchanged(self) -> None:
        self._whole.require_unchanged()


def unreadable(path: Path, error: OSError) -> CkptError:
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        if os.path.islink(path):
            message = f"{path} is a link to {os.readlink(path)}, which does not exist."
            return NotFoundError("not_found", message, "Restore the link's target, or copy with `cp -L`.", path)
        return NotFoundError("not_found", f"{path} does not exist.", "Check the path.", path)
    fix = "Check its permissions." if isinstance(error, PermissionError) else "Check the path and its mount."
    return StorageError("read_failed", f"{path} cannot be read: {error.strerror}.", fix, path)


def list_folder(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise unreadable(folder, error) from error


class _Stream(io.RawIOBase):
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        self._file.read_into(self._position, out)
        self._position += len(out)
        return len(out)
