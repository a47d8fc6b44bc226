"""What a place that holds files has to provide."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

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

    def read_into(self, offset: int, out: memoryview) -> int:
        """Read up to `len(out)` bytes and return their number, which is 0 only at the file's end.

        Raises `VersionChangedError` if it finds that the file is no longer the version that it was made for.
        """


class VersionChangedError(Exception):
    """A file was written to or replaced after its status was taken."""


class Transaction(Protocol):
    """The sole right to write one destination. Nothing appears there before one of the commits."""

    @property
    def folder(self) -> Path:
        """Where the new files are created, and can be read back before the commit."""

    def commit_file(self, name: str) -> None:
        """Make the new file of that name the destination."""

    def commit_folder(self, replacing: Sequence[str]) -> None:
        """Put the new files into the destination, and remove those that `replacing` names. No other is replaced."""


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

    def begin(self, destination: Path, log: Log) -> AbstractContextManager[Transaction]:
        """Claim the destination and clear up after killed writers. Raises `OutputError` if another writer holds it.

        Leaving the block without a commit leaves nothing behind.
        """

    def create(self, path: Path, nbytes: int) -> Sink:
        """Start a file below a transaction's folder. Another process may hold that transaction."""
