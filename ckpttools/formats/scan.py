"""One pass over a file's data: CRCs, NaN and infinity, and pages of zeros."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from zlib_ng.zlib_ng import crc32

from ckpttools.errors import DamagedError
from ckpttools.storage.records import PiecewiseCrc, Record
from ckpttools.storage.sink import PAGE_BYTES
from ckpttools.tensors import stream
from ckpttools.tensors.dtypes import UINT8, Array, all_finite
from ckpttools.tensors.lazy import Stored, Workspace

_STEP_BYTES = 1 << 20
_MOST_ZERO_RUNS = 256

Advance = Callable[[int], None]
"""Told of each number of bytes that has been read."""


@dataclass
class Scan:
    corrupt: set[Record] = field(default_factory=set)
    """Their CRC is wrong, or their data cannot be found."""
    non_finite: set[Record] = field(default_factory=set)
    zero_runs: dict[Record, list[tuple[int, int]]] = field(default_factory=dict)
    """Byte ranges within each record, of whole pages; sought only where no CRC speaks for the data."""
    has_data: set[Record] = field(default_factory=set)
    """Of the records without a CRC, those that are not all zeros."""


def scan(contents: Iterable[Stored], advance: Advance | None = None) -> Scan:
    """Unlike the writer, this goes on past damage, to find all of it."""
    result, lock = Scan(), threading.Lock()
    sums: dict[Record, PiecewiseCrc] = {}

    def check(task: tuple[Stored, int, int], workspace: Workspace) -> None:
        stored, first, last = task
        record, crc, runs = stored.record, 0, []
        for start in range(first, last, _STEP_BYTES):
            with workspace.scratch(min(_STEP_BYTES, last - start), UINT8.carrier) as raw:
                try:
                    workspace.read_record(record, start, raw)
                except DamagedError:
                    result.corrupt.add(record)
                    return
                if record.crc is None:
                    runs += _zero_pages(raw, start, record.data_offset())
                    if record not in result.has_data and (raw[:64].any() or raw.any()):
                        result.has_data.add(record)
                else:
                    crc = crc32(raw.data, crc)
                if not all_finite(raw.view(stored.dtype.carrier), stored.dtype):
                    result.non_finite.add(record)
        with lock:
            if record.crc is not None:
                sums.setdefault(record, PiecewiseCrc()).add(first, last, crc)
            if runs and len(known := result.zero_runs.setdefault(record, [])) < _MOST_ZERO_RUNS:
                known += runs
            if advance:
                advance(last - first)

    stream.run_tasks(
        _tasks(contents), check, None, spans_of=lambda task: task[0].record.spans(task[1], task[2] - task[1])
    )
    for record in sums.keys() - result.corrupt:
        if sums[record].whole(record.nbytes) == record.crc:
            record.verified = True
        else:
            result.corrupt.add(record)
    return result


def _tasks(contents: Iterable[Stored]) -> Iterator[tuple[Stored, int, int]]:
    for stored in contents:
        for start in range(0, stored.nbytes, stream.BLOCK_BYTES):
            yield stored, start, min(start + stream.BLOCK_BYTES, stored.nbytes)


def _zero_pages(raw: Array, start: int, record_offset: int) -> list[tuple[int, int]]:
    skip = -(record_offset + start) % PAGE_BYTES
    count = max(0, len(raw) - skip) // PAGE_BYTES
    pages = raw[skip : skip + count * PAGE_BYTES].reshape(count, PAGE_BYTES)
    # Real weights show in a page's first bytes, so nearly no page is read twice.
    is_zero = np.asarray(~pages[:, :16].any(axis=1))
    if not is_zero.any():
        return []
    is_zero[is_zero] = ~pages[is_zero].any(axis=1)
    edges = np.flatnonzero(np.diff(is_zero, prepend=False, append=False)) * PAGE_BYTES + start + skip
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
