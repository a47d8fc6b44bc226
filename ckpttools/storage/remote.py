"""Input files for which each read is a request: short reads share blocks, and announced ones are fetched ahead."""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttools.storage.background import copy_bytes, for_each, transfer_buffer
from ckpttools.storage.source import SourceFile
from ckpttools.storage.store import Reader, Status

if TYPE_CHECKING:
    from ckpttools.storage.catalog import Catalog

_BLOCK_BYTES = 1 << 16
_MOST_BLOCKS = 512
# A file this short is fetched whole, and a reader that goes from front to back gets ever more blocks at once.
_SHORT_FILE_BLOCKS = 4
_LONGEST_RUN_BLOCKS = 32

_open_files: weakref.WeakSet[RemoteFile] = weakref.WeakSet()


def is_any_open() -> bool:
    """Return False if no read can be a request, so that working out what to fetch ahead would be wasted."""
    return bool(_open_files)


class Piece:
    """A range of a file that is being fetched ahead."""

    __slots__ = ("_arrived", "_data", "_failure", "end", "start")

    def __init__(self, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self._data = memoryview(b"")
        self._failure: BaseException | None = None
        self._arrived = threading.Event()

    def fetch(self, file: RemoteFile) -> None:
        if self._arrived.is_set():
            return
        try:
            data = memoryview(transfer_buffer(self.end - self.start))
            file.fetch(self.start, data)
            self._data = data
        except Exception as error:
            self._failure = error
        self._arrived.set()

    def abandon(self, cause: BaseException) -> None:
        """Stop whoever waits for it."""
        if not self._arrived.is_set():
            self._failure = cause
            self._arrived.set()

    def data(self) -> memoryview:
        self._arrived.wait()
        if self._failure is not None:
            raise self._failure
        return self._data


class RemoteFile(SourceFile):
    is_remote = True

    def __init__(self, path: Path, status: Status, catalog: Catalog, reader: Reader) -> None:
        super().__init__(path, status, catalog, reader)
        self.pieces: dict[object, list[Piece]] = {}
        """Those of each batch that is being fetched ahead, in order of position."""
        self._next_block = self._run = 0
        self._fetching: dict[int, threading.Lock] = {}
        _open_files.add(self)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require_range(offset, len(out))
        while len(out):
            piece = self._piece_after(offset)
            if piece is not None and piece.start <= offset:
                part = piece.data()[offset - piece.start :][: len(out)]
            elif (count := min(len(out), piece.start - offset if piece else len(out))) > _BLOCK_BYTES:
                self.fetch(offset, out[:count])
                offset, out = offset + count, out[count:]
                continue
            else:
                part = self._block(offset // _BLOCK_BYTES)[offset % _BLOCK_BYTES :][:count]
            copy_bytes(part, out)
            offset, out = offset + len(part), out[len(part) :]

    def is_at_hand(self, start: int, end: int) -> bool:
        """Return True if short reads have fetched that range already."""
        numbers = range(start // _BLOCK_BYTES, -(-end // _BLOCK_BYTES))
        return end - start <= _BLOCK_BYTES and all((self, number) in self.catalog.blocks for number in numbers)

    def fetch(self, offset: int, out: memoryview) -> None:
        self._fill(offset, out)

    def require_unchanged(self) -> None:
        """Each request names the version, so all that was read is of one. `require_all_unchanged` asks the store."""

    def _piece_after(self, offset: int) -> Piece | None:
        """Return a piece that holds the offset, or else the next one."""
        found = (
            pieces[index]
            for pieces in list(self.pieces.values())
            if (index := bisect_right(pieces, offset, key=attrgetter("end"))) < len(pieces)
        )
        return min(found, key=attrgetter("start"), default=None)

    def _block(self, number: int) -> memoryview:
        if (block := self.catalog.blocks.get((self, number))) is not None:
            return block
        # Threads that want one block share its request.
        with self._fetching.setdefault(
            number if self.size > _SHORT_FILE_BLOCKS * _BLOCK_BYTES else 0, threading.Lock()
        ):
            return self.catalog.blocks.get((self, number)) or self._fetch_blocks(number)

    def _fetch_blocks(self, number: int) -> memoryview:
        count = -(-self.size // _BLOCK_BYTES)
        self._run = min(_LONGEST_RUN_BLOCKS, 2 * self._run or 1) if number == self._next_block else 1
        first, last = (0, count) if count <= _SHORT_FILE_BLOCKS else (number, min(count, number + self._run))
        if last == count == first + 1 and first:  # The last block may be too short for a zip file's directory.
            first -= 1
        self._next_block = last
        data = bytearray(min(self.size, last * _BLOCK_BYTES) - first * _BLOCK_BYTES)
        self.fetch(first * _BLOCK_BYTES, memoryview(data))
        fetched = [memoryview(data[at : at + _BLOCK_BYTES]) for at in range(0, len(data), _BLOCK_BYTES)]
        for index, block in enumerate(fetched, first):
            self._keep(index, block, _MOST_BLOCKS)
        return fetched[number - first]


def require_all_unchanged(files: Iterable[SourceFile]) -> None:
    """Raise if one of the remote files has been replaced since it was opened. A listing answers for many."""
    by_folder: defaultdict[tuple[Catalog, Path], list[SourceFile]] = defaultdict(list)
    for file in files:
        if file.is_remote:
            by_folder[file.catalog, file.path.parent].append(file)

    def require_unchanged(siblings: list[SourceFile]) -> None:
        catalog, folder = siblings[0].catalog, siblings[0].path.parent
        now = catalog.fresh()
        if catalog.has_listed(folder):
            now.status(folder)
        for file in siblings:
            file.require_version(now.status(file.path))

    for_each(by_folder.values(), require_unchanged)
