"""Reading a file the plainest way, for when a library's own way has failed."""

from __future__ import annotations

import errno
import io
import os
import re
import time
from typing import Any

_TRANSIENT = (errno.EFAULT, errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ENOMEM, errno.ETIMEDOUT, errno.EBUSY)
_OF_ACCESS = (*_TRANSIENT, errno.ENODEV)
# torch and safetensors pass most system errors on as text.
_OF_ACCESS_TEXT = re.compile(
    "|".join(["unable to mmap", "file read failed", *(re.escape(os.strerror(number)) for number in _OF_ACCESS)])
)
_PAUSES_SECONDS = (0.0, 0.05, 0.2, 1.0, 2.0, 5.0)
_PIECE_BYTES = 1 << 24


def access_failure(error: BaseException | None) -> str | None:
    """The cause in a few words if the storage failed, or None if the fault is in the file or the call."""
    for _ in range(5):
        if error is None or "DefaultCPUAllocator" in str(error):
            return None
        if isinstance(error, OSError) and error.errno in _OF_ACCESS:
            return os.strerror(error.errno)
        found = _OF_ACCESS_TEXT.search(str(error))
        if found:
            return found.group()
        error = error.__cause__ or error.__context__
    return None


class PlainReader(io.RawIOBase):
    """Reads into memory of its own and copies. It has no `fileno`, so no library can map it or read around it."""

    def __init__(self, path: str, position: int = 0) -> None:
        super().__init__()
        self._descriptor: int | None = None
        self._path = path
        self._position = position
        self._identity: tuple[int, int] | None = None
        self._read_piece(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        assert self._identity is not None
        self._position = offset + (0, self._position, self._identity[0])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        filled = 0
        while filled < len(view):
            piece = self._read_piece(min(len(view) - filled, _PIECE_BYTES))
            if not piece:
                break
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
            self._position += len(piece)
        return filled

    def _read_piece(self, nbytes: int) -> bytes:
        pauses = iter(_PAUSES_SECONDS)
        while True:
            try:
                return os.pread(self._open(), nbytes, self._position)
            except OSError as error:
                self._drop_descriptor()
                pause = next(pauses, None)
                if error.errno not in _TRANSIENT or pause is None:
                    raise OSError(error.errno, error.strerror, self._path) from None
                time.sleep(pause)

    def _open(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
            status = os.fstat(self._descriptor)
            identity = (status.st_size, status.st_mtime_ns)
            if self._identity not in (None, identity):
                raise RuntimeError(f"{self._path} changed while it was being read")
            self._identity = identity
        return self._descriptor

    def _drop_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def close(self) -> None:
        self._drop_descriptor()
        super().close()
