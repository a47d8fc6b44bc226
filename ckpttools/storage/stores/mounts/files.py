"""Creating and removing files in the ways that every bucket mount allows."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpttools.fixes import UseOption
from ckpttools.storage.store import ExplainedFailure


class Upload:
    """A new file, written from front to back through one descriptor.

    A mount publishes whatever was written when the descriptor closes, also when the process is killed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with _limits_explained(path):
            self._descriptor: int | None = _create(path)

    def append(self, data: bytes | memoryview) -> None:
        assert self._descriptor is not None
        rest = memoryview(data)
        with _limits_explained(self._path):
            while len(rest):
                rest = rest[os.write(self._descriptor, rest) :]

    def finish(self) -> None:
        """Store the file. Mountpoint reports a failed upload at the sync, and gcsfuse only at the close."""
        assert self._descriptor is not None
        descriptor, self._descriptor = self._descriptor, None
        with _limits_explained(self._path):
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def abandon(self, rewritten_start: bytes = b"") -> None:
        """Close an unfinished file. Mountpoint cancels the upload if its first bytes are written once more."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            if rewritten_start:
                with suppress(OSError):
                    os.pwrite(descriptor, rewritten_start, 0)
            with suppress(OSError):
                os.close(descriptor)


def put(path: Path, data: bytes) -> None:
    upload = Upload(path)
    try:
        upload.append(data)
        upload.finish()
    finally:
        upload.abandon()


def names_in(folder: Path) -> list[str]:
    """List a folder, which in a bucket is gone once it is empty. Mounts cache a file's status, but not a listing."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def status_of(path: Path) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _create(path: Path) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, flags, 0o666)


@contextmanager
def _limits_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        fix = "Choose another output, or run the command again."
        raise ExplainedFailure(
            errno.EEXIST, f"something else has made {error.filename}", fix, "output_exists"
        ) from error
    except OSError as error:
        if error.errno == errno.EFBIG:
            cause = f"{path.name} is larger than the mount or `ulimit -f` allows"
            steps = (
                "Mountpoint stores 10,000 parts to a file: mount with a larger --write-part-size.",
                UseOption("Or write a folder with a smaller {}.", "max_shard_size"),
            )
            raise ExplainedFailure(errno.EFBIG, cause, steps, "write_failed") from error
        if error.errno == errno.ENOMEM:
            fix = "Give the mount more memory, as with Mountpoint's --memory-target."
            raise ExplainedFailure(
                errno.ENOMEM, f"the mount has no memory for {path.name}", fix, "write_failed"
            ) from error
        if error.errno in (errno.EIO, errno.ESTALE):
            cause = f"the mount could not store {path.name} ({error.strerror})"
            fix = "The mount's log says why. Check its credentials and its network, and run the command again."
            raise ExplainedFailure(error.errno, cause, fix, "write_failed") from error
        raise
