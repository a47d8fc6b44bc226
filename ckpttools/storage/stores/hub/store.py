"""The Hub as a store. A job sees each revision as the commit that it named when the job first asked."""

from __future__ import annotations

import errno
import os
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path

from ckpttools.log import Log
from ckpttools.storage.store import Reader, Share, Status, Transaction
from ckpttools.storage.stores.hub.address import MAIN, HubAddress
from ckpttools.storage.stores.hub.commit import HubTransaction, require_revision_used
from ckpttools.storage.stores.hub.failures import explained, explaining, is_absent
from ckpttools.storage.stores.hub.ranges import RangeReader
from ckpttools.storage.stores.hub.snapshot import Snapshot, ask_hub
from ckpttools.storage.stores.hub.upload import HubShare, Ticket
from ckpttools.storage.stores.local import LocalStore
from ckpttools.storage.stores.request import HubOptions


class HubStore:
    def __init__(self, options: HubOptions) -> None:
        self._options = options
        self._checked: set[Path] = set()

    def list(self, folder: Path) -> dict[str, bool]:
        if _is_owner(folder):
            return {}
        address, snapshot = self._find(folder)
        if address.key not in snapshot.folders:
            raise _no_such(folder, errno.ENOTDIR if address.key in snapshot.sizes else errno.ENOENT)
        return dict(snapshot.folders[address.key])

    def status(self, path: Path) -> Status:
        if _is_owner(path):
            return Status(True, False, 0, None, path)
        address, snapshot = self._find(path)
        key = address.key
        identity: object = (address.version, key)
        if key in snapshot.folders:
            return Status(True, False, 0, None, identity)
        if key not in snapshot.sizes:
            raise _no_such(path)
        # So that an output never replaces the file whose download the job reads.
        if snapshot.downloaded and os.path.exists(snapshot.downloaded / key):
            identity = LocalStore().status(snapshot.downloaded / key).identity
        return Status(False, True, snapshot.sizes[key], snapshot.digests[key], identity)

    def link_target(self, path: Path) -> str | None:
        return None

    def real_path(self, path: Path) -> Path:
        """Return one spelling for each place. A source's names its commit, on which all ranks must agree."""
        if _is_owner(path):
            return path
        address = HubAddress.of(path)
        snapshot = self._options.seen.snapshots.get(address.version)
        revision = snapshot.commit if snapshot and snapshot.is_source else address.revision or MAIN
        return replace(address, repo=address.repo.lower(), revision=revision).url

    def reader(self, path: Path, status: Status) -> Reader:
        address, snapshot = self._find(path)
        return RangeReader(address.repo, snapshot.commit, address.key, status.size, self._options.token)

    def free_bytes(self, path: Path) -> int | None:
        """There is no known limit. A dry run asks nothing else of an output, so this checks the right to write."""
        require_revision_used(path, self._options)
        if path not in self._checked:
            self._transaction(path, Log(), is_one_file=False)
        return None

    def fresh(self) -> HubStore:
        """A commit never changes, and another writer's is found when ours is refused."""
        return self

    def begin(self, destination: Path, log: Log, *, is_one_file: bool) -> AbstractContextManager[Transaction]:
        return nullcontext(self._transaction(destination, log, is_one_file=is_one_file))

    def join(self, destination: Path, ticket: object, log: Log) -> AbstractContextManager[Share]:
        assert isinstance(ticket, Ticket)
        return closing(HubShare(ticket, self._options))

    def _transaction(self, destination: Path, log: Log, *, is_one_file: bool) -> HubTransaction:
        transaction = HubTransaction(destination, self._options, self._snapshot, log, is_one_file=is_one_file)
        self._checked.add(destination)
        return transaction

    def _find(self, path: Path) -> tuple[HubAddress, Snapshot]:
        address = HubAddress.of(path)
        if (snapshot := self._snapshot(address)) is None:
            raise _no_such(path)
        return address, snapshot

    def _snapshot(self, address: HubAddress) -> Snapshot | None:
        seen = self._options.seen
        with seen.lock, explaining(address.repo):
            if address.version not in seen.snapshots:
                try:
                    seen.snapshots[address.version] = ask_hub(address, self._options)
                except Exception as error:
                    if not is_absent(error):
                        raise
                    seen.snapshots[address.version] = None
            snapshot = seen.snapshots[address.version]
        if snapshot and snapshot.failure:
            raise explained(address.repo, snapshot.failure)
        return snapshot


def _is_owner(path: Path) -> bool:
    """Return True for what lies above a repository. Its other repositories are no job's business."""
    return len(path.parts) == 2


def _no_such(path: Path, number: int = errno.ENOENT) -> OSError:
    return OSError(number, os.strerror(number), str(path))
