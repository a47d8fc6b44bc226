"""A tensor that many ranks have saved in chunks, which are opened only when they are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from ckpttools.storage.read_ahead import Span
from ckpttools.tensors.dtypes import UINT8, Array, DType
from ckpttools.tensors.lazy import LazyTensor, Shape, Workspace, runs_across
from ckpttools.tensors.mosaic import copy_overlap, require_exact_cover, rows_shared
from ckpttools.tensors.strided import Strided, boxes, zeros


class Grid:
    """How a shape is cut into chunks. All tensors that are cut alike share one."""

    def __init__(self, shape: Shape, corners: Sequence[Shape], sizes: Sequence[Shape]) -> None:
        """Raises ValueError unless the chunks cover the shape exactly once."""
        self.shape = shape
        self.order = sorted((index for index, size in enumerate(sizes) if 0 not in size), key=corners.__getitem__)
        """Which of the given chunks hold something, in the order of their corners."""
        self.corners = [corners[index] for index in self.order]
        self.sizes = [sizes[index] for index in self.order]
        blanks = {size: Strided(zeros(UINT8, 1), 0, size, [0] * len(size)) for size in set(self.sizes)}
        require_exact_cover(UINT8, shape, list(zip(self.corners, map(blanks.__getitem__, self.sizes), strict=True)))
        self.is_by_rows = all(size[1:] == shape[1:] for size in self.sizes)
        self.ends = list(accumulate(map(math.prod, self.sizes)))
        self._starts = np.array(self.corners, np.int64)
        self._stops = self._starts + np.array(self.sizes, np.int64)

    def chunks_in(self, corner: Shape, sizes: Shape) -> list[int]:
        overlaps = (self._starts < np.add(corner, sizes)) & (self._stops > corner)
        return [int(index) for index in np.flatnonzero(overlaps.all(axis=1))]


class Chunked(LazyTensor):
    """`chunk` opens one chunk, given its place in the grid's order.

    If that takes a read, `chunk_spans` says without one what a run of a chunk's elements needs.
    """

    __slots__ = ("_chunk", "_chunk_spans", "_grid")

    def __init__(
        self,
        dtype: DType,
        grid: Grid,
        chunk: Callable[[int], LazyTensor],
        chunk_spans: Callable[[int, int, int], Iterator[Span]] | None = None,
    ) -> None:
        super().__init__(dtype, grid.shape)
        self._grid = grid
        self._chunk = chunk
        self._chunk_spans = chunk_spans

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        (self._read_rows if self._grid.is_by_rows else self._read_boxes)(start, out, workspace)

    def spans(self, start: int, count: int) -> Iterator[Span]:
        grid = self._grid
        if grid.is_by_rows:
            runs = [(index, within, taken) for index, within, _, taken in runs_across(grid.ends, start, count)]
        else:
            runs = [
                (index, *rows_shared(grid.corners[index], grid.sizes[index], *box))
                for box in boxes(self.shape, start, count)
                for index in grid.chunks_in(*box)
            ]
        for index, *run in runs:
            yield from self._chunk_spans(index, *run) if self._chunk_spans else self._chunk(index).spans(*run)

    def _read_rows(self, start: int, out: Array, workspace: Workspace) -> None:
        for index, within, done, count in runs_across(self._grid.ends, start, len(out)):
            self._chunk(index).read_into(within, out[done : done + count], workspace)

    def _read_boxes(self, start: int, out: Array, workspace: Workspace) -> None:
        done = 0
        for corner, sizes in boxes(self.shape, start, len(out)):
            box = out[done : done + math.prod(sizes)].reshape(sizes)
            done += box.size
            for index in self._grid.chunks_in(corner, sizes):
                copy_overlap((self._grid.corners[index], self._chunk(index)), corner, box, workspace)
