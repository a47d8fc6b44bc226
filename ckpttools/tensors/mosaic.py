"""A tensor put together from rectangular tiles, as FSDP and tensor parallelism leave it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from ckpttools.storage.read_ahead import Span
from ckpttools.tensors.dtypes import Array, DType
from ckpttools.tensors.lazy import Joined, LazyTensor, Shape, Window, Workspace
from ckpttools.tensors.strided import Strided, boxes, contiguous_strides, span, zeros

Tile = tuple[Shape, LazyTensor]
"""The position of its first element, and its contents."""

MOST_GRID_CELLS = 1 << 24


class IrregularTilesError(ValueError):
    """The tiles are too irregular for their cover to be checked."""


def from_tiles(dtype: DType, shape: Shape, tiles: Sequence[Tile]) -> LazyTensor:
    """Raises ValueError unless the tiles cover the shape exactly once."""
    tiles = sorted((tile for tile in tiles if tile[1].numel), key=lambda tile: tile[0])
    if not tiles and not math.prod(shape):
        return Window(zeros(dtype, 0), 0, shape)
    require_exact_cover(dtype, shape, tiles)
    if all(tile.shape[1:] == shape[1:] for _, tile in tiles):
        return Joined([tile for _, tile in tiles], shape)
    return _Mosaic(dtype, shape, tiles)


def require_exact_cover(dtype: DType, shape: Shape, tiles: Sequence[Tile]) -> None:
    for corner, tile in tiles:
        bounds = zip(corner, tile.shape, shape, strict=True)
        if tile.dtype is not dtype or not all(0 <= start <= whole - size for start, size, whole in bounds):
            raise ValueError(f"a {tile.dtype} part of shape {list(tile.shape)} at {list(corner)} does not fit")
    if (covered := sum(tile.numel for _, tile in tiles)) != math.prod(shape):
        raise ValueError(f"its parts hold {covered:,} of its {math.prod(shape):,} elements")
    cuts = [sorted({corner[axis] for corner, _ in tiles}) for axis in range(len(shape))]
    if math.prod(map(len, cuts)) > MOST_GRID_CELLS:
        raise IrregularTilesError("its parts lie on no grid")
    # Two boxes that overlap share a point whose every coordinate is the start of one of them.
    taken = np.zeros([len(axis) for axis in cuts], bool)
    for corner, tile in tiles:
        spans = zip(cuts, corner, tile.shape, strict=True)
        cells = tuple(slice(bisect_left(axis, start), bisect_left(axis, start + size)) for axis, start, size in spans)
        if taken[cells].any():
            raise ValueError("its parts overlap")
        taken[cells] = True


class _Mosaic(LazyTensor):
    __slots__ = ("_first_rows", "_tallest", "_tiles")

    def __init__(self, dtype: DType, shape: Shape, tiles: Sequence[Tile]) -> None:
        super().__init__(dtype, shape)
        self._tiles = tiles
        self._first_rows = [corner[0] for corner, _ in tiles]
        self._tallest = max(tile.shape[0] for _, tile in tiles)

    def inputs(self) -> Sequence[LazyTensor]:
        return [tile for _, tile in self._tiles]

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        done = 0
        for corner, sizes in boxes(self.shape, start, len(out)):
            box = out[done : done + math.prod(sizes)].reshape(sizes)
            done += box.size
            for tile in self._tiles_near(corner, sizes):
                copy_overlap(tile, corner, box, workspace)

    def spans(self, start: int, count: int) -> Iterator[Span]:
        for corner, sizes in boxes(self.shape, start, count):
            for origin, contents in self._tiles_near(corner, sizes):
                first, taken = rows_shared(origin, contents.shape, corner, sizes)
                yield from contents.spans(first, taken) if taken else ()

    def _tiles_near(self, corner: Shape, sizes: Shape) -> Sequence[Tile]:
        first = bisect_left(self._first_rows, corner[0] - self._tallest + 1)
        return self._tiles[first : bisect_left(self._first_rows, corner[0] + sizes[0])]


def rows_shared(origin: Shape, shape: Shape, corner: Shape, sizes: Shape) -> tuple[int, int]:
    """Return the start and the length of the run of a tile's elements that holds all it has of a box."""
    _, offset, shared = _overlap(origin, shape, corner, sizes)
    return offset, span(shared, contiguous_strides(shape))


def copy_overlap(tile: Tile, corner: Shape, box: Array, workspace: Workspace) -> None:
    """Copy into the box, which starts at `corner`, whatever the tile has of it."""
    origin, contents = tile
    starts, offset, sizes = _overlap(origin, contents.shape, corner, box.shape)
    if 0 in sizes:
        return
    with workspace.scratch(math.prod(sizes), box.dtype) as values:
        Strided(contents, offset, sizes, contiguous_strides(contents.shape)).read_into(0, values, workspace)
        place = tuple(slice(start - c, start - c + size) for start, size, c in zip(starts, sizes, corner, strict=True))
        box[place] = values.reshape(sizes)


def _overlap(origin: Shape, shape: Shape, corner: Shape, room: Shape) -> tuple[list[int], int, list[int]]:
    """Return the corner of what a tile and a box share, that corner's place in the tile, and the shared sizes."""
    starts = list(map(max, origin, corner))
    ends = [min(o + size, c + length) for o, size, c, length in zip(origin, shape, corner, room, strict=True)]
    offset = sum((s - o) * stride for s, o, stride in zip(starts, origin, contiguous_strides(shape), strict=True))
    return starts, offset, [max(0, end - start) for start, end in zip(starts, ends, strict=True)]
