"""Runs of bytes with a stored CRC, and checking that CRC from pieces read in any order."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Iterator

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckpttools.errors import damaged
from ckpttools.storage.read_ahead import Span
from ckpttools.storage.source import SourceFile

_GAP_BYTES = 1 << 20


class Record:
    """A named run of bytes in one file. `crc` is None where the format or the writer stored none."""

    __slots__ = ("crc", "file", "name", "nbytes", "offset", "verified")

    def __init__(self, file: SourceFile, name: str, offset: int, nbytes: int, crc: int | None = None) -> None:
        self.file = file
        self.name = name
        self.offset = offset
        self.nbytes = nbytes
        self.crc = crc
        self.verified = False

    def data_offset(self) -> int:
        return self.offset

    def read_into(self, start: int, out: memoryview) -> None:
        self.file.read_into(self.offset + start, out)

    def spans(self, start: int, nbytes: int) -> Iterator[Span]:
        """Yield what `read_into` reads of files, without reading anything."""
        yield self.file, self.offset + start, nbytes

    def read_verified(self) -> bytearray:
        data = bytearray(self.nbytes)
        self.read_into(0, memoryview(data))
        self.require_crc(crc32(data))
        return data

    def require_crc(self, actual: int) -> None:
        if self.crc is not None and actual != self.crc:
            self.file.require_unchanged()
            raise damaged(
                self.file.path,
                f"is damaged: record {self.name} ({self.nbytes:,} bytes) has CRC {actual:08x}, "
                f"but was saved with {self.crc:08x}",
                "crc_mismatch",
            )
        self.verified = True


class PiecewiseCrc:
    """The CRC of a run of bytes, from pieces. Neighbours are joined at once, so few pieces are ever held."""

    __slots__ = ("_crcs", "_ends", "_starts")

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._crcs: list[int] = []

    def add(self, start: int, end: int, crc: int) -> None:
        """A piece that overlaps an earlier one is ignored; what it alone covered stays a gap."""
        starts, ends, crcs = self._starts, self._ends, self._crcs
        after = bisect_right(starts, start)
        has_next = after < len(starts)
        if (after and ends[after - 1] > start) or (has_next and starts[after] < end):
            return
        if has_next and starts[after] == end:
            crc = crc32_combine(crc, crcs.pop(after), ends[after] - starts.pop(after))
            end = ends.pop(after)
        if after and ends[after - 1] == start:
            crcs[after - 1] = crc32_combine(crcs[after - 1], crc, end - start)
            ends[after - 1] = end
        else:
            starts.insert(after, start)
            ends.insert(after, end)
            crcs.insert(after, crc)

    def pieces(self) -> list[tuple[int, int, int]]:
        """Each as (start, end, crc)."""
        return list(zip(self._starts, self._ends, self._crcs, strict=True))

    def gaps(self, nbytes: int) -> list[tuple[int, int]]:
        bounds = zip([0, *self._ends], [*self._starts, nbytes], strict=True)
        return [(start, end) for start, end in bounds if start < end]

    def whole(self, nbytes: int) -> int:
        if self.gaps(nbytes):
            raise AssertionError("a CRC was asked for before all of its bytes were seen")
        return self._crcs[0] if self._crcs else 0


class ReadLedger:
    """What a job has read of each record, so that every stored CRC can be checked before its result is used."""

    def __init__(self) -> None:
        self.files: set[SourceFile] = set()
        self.sums: dict[Record, PiecewiseCrc] = {}
        self._lock = threading.Lock()

    def read_into(self, record: Record, start: int, out: memoryview) -> None:
        record.read_into(start, out)
        self.files.add(record.file.whole)
        if record.crc is not None and not record.verified:
            self.add(record, start, start + len(out), crc32(out))

    def add(self, record: Record, start: int, end: int, crc: int) -> None:
        if end - start == record.nbytes:
            record.require_crc(crc)
            return
        with self._lock:
            if (pieces := self.sums.get(record)) is None:
                pieces = self.sums[record] = PiecewiseCrc()
            pieces.add(start, end, crc)

    def gaps(self) -> Iterator[tuple[Record, int, int]]:
        """What is still unread of the records touched so far, as (record, start, nbytes) in small steps."""
        for record, pieces in list(self.sums.items()):
            with self._lock:
                gaps = [] if record.verified else pieces.gaps(record.nbytes)
            for start, end in gaps:
                for step in range(start, end, _GAP_BYTES):
                    yield record, step, min(_GAP_BYTES, end - step)

    def require_intact(self) -> None:
        """Call once the gaps have been read."""
        for record, pieces in self.sums.items():
            if not record.verified:
                record.require_crc(pieces.whole(record.nbytes))
        for file in self.files:
            file.require_unchanged()
