"""Views with arbitrary strides, read in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ckpttools.tensors.dtypes import Array, DType
from ckpttools.tensors.lazy import InMemory, LazyTensor, Shape, Workspace

_LONGEST_SPAN_BYTES = 1 << 21
# Reading through a gap this short costs less than a separate read for each run.
_SHORT_GAP_BYTES = 1 << 14


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(1, shape[axis])
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a view's first to its last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def boxes(shape: Shape, start: int, count: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a run of row-major elements into boxes, in order. Each is (corner, sizes) and is itself such a run."""
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while count:
        index, within = divmod(start, row)
        if within or count < row:
            taken = min(count, row - within)
            for corner, sizes in boxes(shape[1:], within, taken):
                yield (index, *corner), (1, *sizes)
        else:
            taken = count - count % row
            yield (index, *[0] * (len(shape) - 1)), (taken // row, *shape[1:])
        start += taken
        count -= taken


def zeros(dtype: DType, count: int) -> LazyTensor:
    return Strided(InMemory(np.zeros(1, dtype.carrier), dtype), 0, (count,), (0,))


class Strided(LazyTensor):
    """torch's `as_strided` over the flat elements of `base`: transposes, column slices, expansions."""

    __slots__ = ("base", "is_contiguous", "offset", "strides")

    def __init__(self, base: LazyTensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__(base.dtype, shape)
        self.base = base
        self.offset = offset
        self.strides: Shape = tuple(strides)
        extent = span(self.shape, self.strides)
        if min((offset, *self.shape, *self.strides)) < 0 or (extent and offset + extent > base.numel):
            raise ValueError(f"a view of shape {list(self.shape)} at {offset} lies outside its {base.numel} elements")
        dense = contiguous_strides(self.shape)
        self.is_contiguous = self.strides == dense or all(
            size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, dense, strict=True)
        )

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        if self.is_contiguous:
            self.base.read_into(self.offset + start, out, workspace)
            return
        done = 0
        for corner, sizes in boxes(self.shape, start, len(out)):
            count = math.prod(sizes)
            first = self.offset + sum(index * stride for index, stride in zip(corner, self.strides, strict=True))
            self._gather(first, out[done : done + count].reshape(sizes), workspace)
            done += count

    def _gather(self, first: int, box: Array, workspace: Workspace) -> None:
        strides = [stride if size > 1 else 0 for size, stride in zip(box.shape, self.strides, strict=True)]
        extent, widest = span(box.shape, strides), max(strides)
        is_dense = widest * box.itemsize <= _SHORT_GAP_BYTES or extent <= 2 * box.size
        if is_dense and extent * box.itemsize <= _LONGEST_SPAN_BYTES:
            with workspace.scratch(extent, box.dtype) as run:
                self.base.read_into(first, run, workspace)
                box[...] = as_strided(run, box.shape, [stride * box.itemsize for stride in strides])
            return
        axis = strides.index(widest)
        step = box.shape[axis] // 2 if is_dense else 1
        for index in range(0, box.shape[axis], step):
            part = box[(slice(None),) * axis + (slice(index, index + step),)]
            self._gather(first + index * widest, part, workspace)
