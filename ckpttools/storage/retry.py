"""Repeating a store's failed calls, and explaining those that keep failing."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ckpttools.errors import LIMIT_ADVICE, StorageError
from ckpttools.log import Log
from ckpttools.storage.store import ExplainedFailure

Result = TypeVar("Result")

_TRANSIENT = {errno.EFAULT, errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ENOMEM, errno.ETIMEDOUT, errno.EBUSY}
_PAUSES_SECONDS = (0.0, 0.01, 0.05, 0.2, 0.5, 1.0, 2.0)


def retrying(call: Callable[[], Result], path: Path, log: Log) -> Result | None:
    """Return what `call` returns, or None if the store says that `path` does not exist."""
    failures = 0
    while True:
        try:
            return call()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            pause_or_raise(error, failures, path, log)
            failures += 1


def pause_or_raise(error: OSError, failures: int, path: Path, log: Log, where: str = "") -> None:
    """Wait before the next try, or raise `StorageError`. `failures` counts the tries before this last one."""
    if isinstance(error, ExplainedFailure):
        raise StorageError(error.code, f"{path} cannot be read: {error.strerror}.", error.fix, path) from error
    if error.errno is None or error.errno not in _TRANSIENT:
        fix = "Check its permissions." if isinstance(error, PermissionError) else "Check the path and its mount."
        message = f"{path} cannot be read: {error.strerror}."
        raise StorageError("read_failed", message, LIMIT_ADVICE.get(error.errno, fix), path) from error
    if failures == len(_PAUSES_SECONDS):
        raise StorageError(
            "read_failed",
            f"{path} could not be read{where} in {failures + 1} tries: {error.strerror}. "
            "The storage is at fault; the content may be fine.",
            "Check the mount or the disk, or copy the file to a local disk and use the copy.",
            path,
        ) from error
    log.retried(path, errno.errorcode[error.errno])
    time.sleep(_PAUSES_SECONDS[failures])


def is_denied(error: StorageError) -> bool:
    """Return True if the cause is a lack of permission, which no retry and no other mount would cure."""
    return isinstance(error.__cause__, OSError) and error.__cause__.errno in (errno.EACCES, errno.EPERM)
