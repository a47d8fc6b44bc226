"""What a place that holds files has to provide."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ckpttools.fixes import Fix
from ckpttools.log import Log
from ckpttools.storage.sink import Sink

STAGING_MARK = ".ckpt-staging-v1-"
"""Part of the name of whatever a transaction keeps in or beside its destination."""


@dataclass(frozen=True, slots=True)
class Status:
    is_folder: bool
    is_file: bool
    size: int
    version: object
    """Changes whenever the content does."""
    identity: object
    """Equal for two paths that lead to one file."""


class Reader(Protocol):
    """One file in one version. Many threads read at once. It needs no closing."""

    is_remote: bool
    """Each read is a request, which is slow to start and can only ever return this version's bytes."""

    def read_into(self, offset: int, out: memoryview) -> int:
        """Read up to `len(out)` bytes and return their number, which is 0 only at the file's end.

        Raises `VersionChangedError` if it finds that the file is no longer the version that it was made for.
        """


class VersionChangedError(Exception):
    """A file was written to or replaced after its status was taken."""


class ExplainedFailure(OSError):
    """A failure for which the store has better words than a disk's. `strerror` is the cause, without a full stop."""

    def __init__(self, number: int, cause: str, fix: Fix, code: str) -> None:
        super().__init__(number, cause)
        self.fix = fix
        self.code = code


@dataclass(frozen=True)
class Manifest:
    """What one commit does to its destination. Every rank has the same."""

    sizes: Mapping[str, int]
    """Of the new files, by name within the destination. An output of one file has the destination's own name."""
    replacing: Sequence[str] = ()
    """The files to remove from a folder. No other is replaced."""
    is_read_back: bool = False
    """`Transaction.read_back` will be called."""


class Share(Protocol):
    """One process's part in a transaction."""

    @property
    def files_at_once(self) -> int | None:
        """How many files may be unfinished at a time, if that is limited."""

    def create(self, name: str, nbytes: int) -> Sink:
        """Start a file of the manifest. Until the commit, the finished ones never add up to an output that loads."""

    def release(self) -> object:
        """Do this process's part of the commit, and return what `Transaction.commit` needs to know of it."""


class Transaction(Protocol):
    """The sole right to write one destination, held by the first rank."""

    def prepare(self, manifest: Manifest) -> object:
        """Return a ticket, which can be pickled, for `Store.join`. Called once, before any file is created."""

    def read_back(self, own: Share) -> Path:
        """Return a folder in which the finished files can be read before the commit, which may still be left out.

        Called only if `reads_back`.
        """

    def commit(self, own: Share, others: Callable[[], Sequence[object]]) -> None:
        """Put the new files in place. `others`, called once, has the other ranks release theirs."""

    @property
    def early_names(self) -> Collection[str]:
        """The new files that show in the destination before the commit."""

    @property
    def reads_back(self) -> bool:
        """Whether `read_back` works. If not, an output that must be checked is first written to a disk."""


class Store(Protocol):
    """Each call makes one attempt and raises `OSError`, with the errno that a disk would give. Callers retry.

    Calls may come from any thread.
    """

    def list(self, folder: Path) -> dict[str, bool]:
        """Return the name of each entry, and whether it is a folder. Links are followed."""

    def status(self, path: Path) -> Status:
        """Describe what `path` leads to."""

    def link_target(self, path: Path) -> str | None:
        """Return what a link says, or None if `path` is not a link."""

    def real_path(self, path: Path) -> Path:
        """Return the absolute path without links, whether or not it exists."""

    def reader(self, path: Path, status: Status) -> Reader:
        """Return a reader of that version of the file. This does no I/O."""

    def free_bytes(self, path: Path) -> int | None:
        """Return the room for new files at `path`, which need not exist, or None if there is no known limit."""

    def fresh(self) -> Store:
        """Return a view of the same store that remembers no listing."""

    def begin(self, destination: Path, log: Log, *, is_one_file: bool) -> AbstractContextManager[Transaction]:
        """Claim the destination and clear up after killed writers. Raises `OutputError` if another writer holds it.

        Leaving the block without a commit leaves nothing behind.
        """

    def join(self, destination: Path, ticket: object, log: Log) -> AbstractContextManager[Share]:
        """Take part in a transaction, which another process may hold. Leaving the block drops unreleased files."""


def completes_folder(name: str) -> tuple[bool, bool]:
    """Rank a file by how surely loaders take its folder for finished: an index or `latest`, then weights."""
    return name.endswith(".index.json") or name == "latest", name.endswith((".safetensors", ".bin"))
