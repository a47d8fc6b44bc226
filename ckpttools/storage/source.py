"""Reading input files: positioned reads that retry, and never a memory map."""

from __future__ import annotations

import errno
import io
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ckpttools.errors import StorageError, damaged
from ckpttools.storage.address import Url
from ckpttools.storage.retry import pause_or_raise, retrying
from ckpttools.storage.store import Reader, Status, VersionChangedError

if TYPE_CHECKING:
    from ckpttools.storage.catalog import Catalog

Parsed = TypeVar("Parsed")

_SMALLEST_READ_BYTES = 1 << 16
# Headers, small records and the stripes of small tensors lie close together. A short read fetches the whole block.
_SHORT_READ_BYTES = 1 << 12
_BLOCK_BYTES = 1 << 14
_MOST_BLOCKS = 2048
_MOST_LEAPS = 8


class ParseCache:
    """Parsed files, kept for a job that would parse them again. The first to come stay until the budget is spent."""

    def __init__(self) -> None:
        self.budget = 0
        self.results: dict[tuple[SourceFile, object], Any] = {}


Blocks = OrderedDict[tuple["SourceFile", int], memoryview]
"""The blocks that short reads last fetched, by file and number."""


class SourceFile:
    """An input file as it was when first opened. Safe to read from many threads; needs no closing."""

    start = 0
    is_remote = False

    def __init__(self, path: Path, status: Status, catalog: Catalog, reader: Reader) -> None:
        self.path = path
        self.size = status.size
        self.status = status
        self.catalog = catalog
        self._reader = reader
        self._last_short_read = self._leaps = 0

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
        """Fill the bytes of `out`."""
        if len(out) > _SHORT_READ_BYTES or not 0 <= offset <= self.size - len(out) or self._is_leaping(offset):
            self._fill(offset, out)
            return
        done = 0
        while done < len(out):
            number, within = divmod(offset + done, _BLOCK_BYTES)
            part = self._block(number)[within : within + len(out) - done]
            out[done : done + len(part)] = part
            done += len(part)

    def _is_leaping(self, offset: int) -> bool:
        """Return True once short reads keep lying far apart, as a column's do, so that blocks would be wasted."""
        self._leaps = 0 if abs(offset - self._last_short_read) < _BLOCK_BYTES else self._leaps + 1
        self._last_short_read = offset
        return self._leaps > _MOST_LEAPS

    def _block(self, number: int) -> memoryview:
        if (block := self.catalog.blocks.get((self, number))) is None:
            block = memoryview(bytearray(min(_BLOCK_BYTES, self.size - number * _BLOCK_BYTES)))
            self._fill(number * _BLOCK_BYTES, block)
            self._keep(number, block, _MOST_BLOCKS)
        return block

    def _keep(self, number: int, block: memoryview, most_blocks: int) -> None:
        blocks = self.catalog.blocks
        blocks[self, number] = block
        if len(blocks) > most_blocks:
            with suppress(KeyError):  # Other threads may have made room.
                blocks.popitem(last=False)

    def _fill(self, offset: int, out: memoryview) -> None:
        """Read from the store. After a failure the file is reopened and the reads are smaller."""
        done = failures = 0
        most = total = len(out)
        while done < total:
            try:
                count = self._reader.read_into(offset + done, out[done : done + most])
            except VersionChangedError:
                raise self._changed() from None
            except FileNotFoundError as error:
                raise removed_meanwhile(self.path) from error
            except OSError as error:
                pause_or_raise(error, failures, self.path, self.catalog.log, f" at byte {offset + done:,}")
                failures += 1
                most = max(_SMALLEST_READ_BYTES, most // 4)
                continue
            if not count:
                self.require_unchanged()
                raise damaged(self.path, f"ends at byte {offset + done:,}, before its data does", "truncated")
            done += count
            failures = 0

    def parsed(self, parse: Callable[[SourceFile], Parsed], cost: Callable[[Parsed], int]) -> Parsed:
        """Return `parse(self)`, from the job's cache if it is there. `cost` counts the records of a result."""
        cache = self.catalog.cache
        if (self, parse) in cache.results:
            known: Parsed = cache.results[self, parse]
            return known
        result = parse(self)
        if 0 < (spent := cost(result)) <= cache.budget:
            cache.budget -= spent
            cache.results[self, parse] = result
        return result

    def require_range(self, offset: int, nbytes: int, what: str = "its data") -> None:
        if offset < 0 or nbytes < 0:
            raise damaged(self.path, f"gives an impossible position for {what}")
        if (lacking := offset + nbytes - self.size) > 0:
            raise damaged(self.path, f"is truncated: it stops {lacking:,} bytes before the end of {what}", "truncated")

    def require_unchanged(self) -> None:
        """Raise if the file has been written to. One that was only deleted leaves what was read of it valid."""
        self.require_version(retrying(lambda: self.catalog.store.status(self.path), self.path, self.catalog.log))

    def require_version(self, now: Status | None) -> None:
        if now is not None and now.version != self.status.version:
            raise self._changed()

    def stream(self) -> io.BufferedReader:
        """Return a seekable file object over these reads, for libraries that want one."""
        return io.BufferedReader(_Stream(self))

    def _changed(self) -> StorageError:
        fix = "Wait until the training or the copy has finished writing it, then run the command again."
        return StorageError("source_changed", f"{self.path} changed while it was being read.", fix, self.path)


def removed_meanwhile(path: Path) -> StorageError:
    keeping = "copying it elsewhere" if isinstance(path, Url) else "linking its files elsewhere with `cp -al`"
    return StorageError(
        "source_changed",
        f"{path} was deleted or moved while it was being read. A running training does that to its old checkpoints.",
        f"Use a newer checkpoint, or keep this one by {keeping}.",
        path,
    )


class FileSection(SourceFile):
    """A byte range of a file, read as if it were a file."""

    def __init__(self, whole: SourceFile, start: int, nbytes: int) -> None:
        self.path = whole.path
        self.size = nbytes
        self.start = start
        self.is_remote = whole.is_remote
        self._whole = whole

    @property
    def whole(self) -> SourceFile:
        return self._whole

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require_range(offset, len(out))
        self._whole.read_into(self.start + offset, out)

    def parsed(self, parse: Callable[[SourceFile], Parsed], cost: Callable[[Parsed], int]) -> Parsed:
        return parse(self)

    def require_unchanged(self) -> None:
        self._whole.require_unchanged()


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
