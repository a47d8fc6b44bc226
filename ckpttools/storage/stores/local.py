"""Files on a disk or a mount."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import weakref
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from ckpttools.errors import OutputError
from ckpttools.log import Log
from ckpttools.storage.retry import retrying
from ckpttools.storage.sink import Sink, SinkFile
from ckpttools.storage.store import Reader, Share, Status, Transaction, VersionChangedError
from ckpttools.storage.stores.descriptors import Descriptor, DescriptorPool
from ckpttools.storage.stores.mounts.share import MountShare, MountTicket
from ckpttools.storage.stores.staging import staged


class LocalStore:
    def list(self, folder: Path) -> dict[str, bool]:
        with os.scandir(folder) as entries:
            return {entry.name: _is_folder(entry) for entry in entries}

    def status(self, path: Path) -> Status:
        return _status(os.stat(path))

    def link_target(self, path: Path) -> str | None:
        return os.readlink(path) if stat.S_ISLNK(os.lstat(path).st_mode) else None

    def real_path(self, path: Path) -> Path:
        try:
            return Path(os.path.realpath(path, strict=True))  # Otherwise it takes a failing link for a plain name.
        except (FileNotFoundError, NotADirectoryError):
            return Path(os.path.realpath(path))

    def reader(self, path: Path, status: Status) -> Reader:
        return _LocalReader(path, status)

    def free_bytes(self, path: Path) -> int | None:
        real = Path(os.path.realpath(path))
        usage = shutil.disk_usage(next(place for place in (real, *real.parents) if os.path.exists(place)))
        # Object stores mounted through FUSE report a size of zero.
        return usage.free if usage.total else None

    def fresh(self) -> LocalStore:
        return self

    def begin(self, destination: Path, log: Log, *, is_one_file: bool) -> AbstractContextManager[Transaction]:
        return staged(destination, log, is_one_file=is_one_file)

    def join(self, destination: Path, ticket: object, log: Log) -> AbstractContextManager[Share]:
        assert isinstance(ticket, Path | MountTicket)
        folder = ticket.root if isinstance(ticket, MountTicket) else ticket
        if retrying(lambda: self.status(folder), folder, log) is None:
            message = f"This rank cannot see {folder}, which rank 0 created."
            fix = "Choose an output in a bucket, or on a file system that all nodes share."
            raise OutputError("not_shared", message, fix, folder)
        return closing(MountShare(ticket)) if isinstance(ticket, MountTicket) else nullcontext(FolderShare(folder))


class FolderShare:
    """Writes files into a folder that nobody else looks at."""

    files_at_once = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def create(self, name: str, nbytes: int) -> Sink:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return SinkFile(self._folder / name, nbytes)

    def release(self) -> None:
        pass


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Count a link into a forbidden place as a folder, and a link in a loop as a file. Opening either says why."""
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.ELOOP, errno.ENOTDIR):
            raise
        return error.errno == errno.EACCES


def _status(found: os.stat_result) -> Status:
    kinds = stat.S_ISDIR(found.st_mode), stat.S_ISREG(found.st_mode)
    return Status(*kinds, found.st_size, (found.st_size, found.st_mtime_ns), (found.st_dev, found.st_ino))


_pool = DescriptorPool()


class _LocalReader:
    is_remote = False

    def __init__(self, path: Path, status: Status) -> None:
        self._path = path
        self._version = status.version
        self._token = object()
        weakref.finalize(self, _pool.discard, self._token)

    def read_into(self, offset: int, out: memoryview) -> int:
        descriptor = _pool.get(self._token) or self._open()
        try:
            return os.preadv(descriptor.number, [out], offset)
        except OSError:
            _pool.discard(self._token)
            raise

    def _open(self) -> Descriptor:
        descriptor = Descriptor(os.open(self._path, os.O_RDONLY))
        if _status(os.fstat(descriptor.number)).version != self._version:
            raise VersionChangedError
        _pool.keep(self._token, descriptor)
        return descriptor
