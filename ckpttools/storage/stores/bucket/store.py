"""Buckets as a store. A folder is a prefix that has objects below it."""

from __future__ import annotations

import errno
import os
from contextlib import AbstractContextManager
from pathlib import Path

from ckpttools.log import Log
from ckpttools.storage.address import Url
from ckpttools.storage.store import ExplainedFailure, Reader, Share, Status, Transaction
from ckpttools.storage.stores.bucket.objects import FOLDER, Objects
from ckpttools.storage.stores.bucket.transaction import Ticket, sharing, transacting


class BucketStore:
    """Keeps its listings, which give the size and version of a thousand objects for one request."""

    def __init__(self, objects: Objects | None = None) -> None:
        self._objects = objects or Objects()
        self._listings: dict[Path, dict[str, Status]] = {}
        self._unlisted: dict[Path, Status | None] = {}

    def list(self, folder: Path) -> dict[str, bool]:
        if not (entries := self._entries(_url(folder))) and not self.status(folder).is_folder:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
        return {name: status.is_folder for name, status in entries.items()}

    def status(self, path: Path) -> Status:
        url = _url(path)
        if url.key and url.parent in self._listings:
            status = self._listings[url.parent].get(url.name)
        elif url in self._unlisted:
            status = self._unlisted[url]
        else:
            status = self._unlisted[url] = self._ask(url)
        if status is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return status

    def link_target(self, path: Path) -> None:
        return None

    def real_path(self, path: Path) -> Path:
        return _url(path).canonical

    def reader(self, path: Path, status: Status) -> Reader:
        return _ObjectReader(self._objects, _url(path), status)

    def free_bytes(self, path: Path) -> None:
        return None

    def fresh(self) -> BucketStore:
        return BucketStore(self._objects)

    def begin(self, destination: Path, log: Log, *, is_one_file: bool) -> AbstractContextManager[Transaction]:
        return transacting(self._objects, _url(destination), log, is_one_file=is_one_file)

    def join(self, destination: Path, ticket: object, log: Log) -> AbstractContextManager[Share]:
        assert isinstance(ticket, Ticket)
        return sharing(self._objects, ticket)

    def _entries(self, folder: Url) -> dict[str, Status]:
        if folder not in self._listings:
            self._listings.setdefault(folder, self._objects.list(folder))
        return self._listings[folder]

    def _ask(self, url: Url) -> Status | None:
        """List first: that names a missing bucket, and a policy for `prefix/*` says nothing of `prefix` itself."""
        refusal = None
        try:
            if self._entries(url) or not url.key:
                return FOLDER
        except ExplainedFailure as failure:
            if failure.code != "access_denied" or not url.key:
                raise
            refusal = failure  # One object may still be open to us.
        try:
            return self._objects.status(url)
        except OSError as error:
            if refusal is not None:
                raise refusal from None
            if error.errno not in (errno.ENOENT, errno.EACCES):
                raise
            return None


class _ObjectReader:
    is_remote = True

    def __init__(self, objects: Objects, url: Url, status: Status) -> None:
        self._objects = objects
        self._url = url
        self._status = status

    def read_into(self, offset: int, out: memoryview) -> int:
        out = out[: max(0, self._status.size - offset)]
        return self._objects.read_into(self._url, self._status, offset, out) if len(out) else 0


def _url(path: Path) -> Url:
    assert isinstance(path, Url)
    return path
