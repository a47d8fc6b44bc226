"""The order in which windows of the output files are written, and how many are in flight."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckpttools.formats.plan import FilePlan
from ckpttools.tensors import stream
from ckpttools.tensors.lazy import with_all_inputs
from ckpttools.tensors.reductions import Reduction
from ckpttools.tensors.strided import spans_slabs

# For the windows in flight, each of which is one thread's buffer.
_BUDGET_BYTES = 128 << 20
_MOST_FILES = 8


@dataclass(frozen=True)
class Schedule:
    sizes: Sequence[int]
    """Of the files, in bytes."""
    threads: int
    files_in_flight: int
    reductions: Sequence[Reduction] = ()
    """To compute before the first window, in this order."""

    def windows(self) -> Iterator[tuple[int, int, int]]:
        """Yield (file, start, end) for fixed windows, so that one large tensor and many small ones cost alike.

        A file takes one buffered write at a time, so several files take turns. Each gets turns in proportion to its
        size, so that the largest is not left to finish alone. The windows of one file come in order.
        """
        waiting = [index for index, size in enumerate(self.sizes) if size][::-1]
        turns: list[tuple[float, int, int]] = []
        now = 0.0
        while waiting or turns:
            while waiting and len(turns) < self.files_in_flight:
                heapq.heappush(turns, (now, waiting.pop(), 0))
            now, index, start = heapq.heappop(turns)
            end = min(start + stream.BLOCK_BYTES, self.sizes[index])
            yield index, start, end
            if end < self.sizes[index]:
                heapq.heappush(turns, (now + (end - start) / self.sizes[index], index, end))


def plan_schedule(plans: Sequence[FilePlan]) -> Schedule:
    """Fit the pool to the memory budget, and choose how many files to write at once."""
    threads = max(1, min(stream.thread_count(), _BUDGET_BYTES // stream.BLOCK_BYTES))
    files, reductions = max(1, min(_MOST_FILES, threads // 2)), []
    for tensor in with_all_inputs(placement.tensor for plan in plans for placement in plan.placements):
        if isinstance(tensor, Reduction):
            reductions.append(tensor)
        elif spans_slabs(tensor):
            files = 1  # The cache has room for the slabs of one place in the output.
    return Schedule([plan.nbytes for plan in plans], threads, files, reductions)
