"""Views with arbitrary strides, read in bounded memory."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ckpttools.storage.read_ahead import Span
from ckpttools.tensors import kernel
from ckpttools.tensors.dtypes import Array, DType
from ckpttools.tensors.lazy import InMemory, LazyTensor, Shape, Workspace

_LONGEST_SPAN_BYTES = 1 << 21
# Reading through a gap this short costs less than a separate read for each run.
_SHORT_GAP_BYTES = 1 << 14
# Each row of a transposed view is spread over all of its source, so the pool gathers this much of the view at once.
_SLAB_BYTES = 1 << 26
_PIECE_BYTES = 1 << 20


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

    __slots__ = ("base", "is_contiguous", "is_transposed", "offset", "strides")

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
        self.is_transposed = not self.is_contiguous and _is_transposed(self.shape, self.strides)

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        if self.is_contiguous:
            self.base.read_into(self.offset + start, out, workspace)
        elif self.is_transposed and workspace.is_in_pool and self.nbytes > _PIECE_BYTES and len(out) < self.numel:
            self._read_from_slabs(start, out, workspace)
        else:
            for first, box in self.boxes_in(start, out):
                _gather(self, first, box, workspace)

    def spans(self, start: int, count: int) -> Iterator[Span]:
        if self.is_contiguous:
            yield from self.base.spans(self.offset + start, count)
        elif self.is_transposed:  # The first reader gathers a whole slab.
            if (
                (not start or self.nbytes <= _PIECE_BYTES)
                and self.nbytes <= _SLAB_BYTES
                and (extent := span(self.shape, self.strides)) <= 2 * self.numel
            ):
                yield from self.base.spans(self.offset, extent)
        else:
            for corner, sizes in boxes(self.shape, start, count):
                strides = [stride if size > 1 else 0 for size, stride in zip(sizes, self.strides, strict=True)]
                first, extent, widest = self._place_of(corner), span(sizes, strides), max(strides)
                lines = sizes[strides.index(widest)]
                line = extent - (lines - 1) * widest
                if _is_dense(widest - line, extent, math.prod(sizes), self.dtype.itemsize):
                    lines, line = 1, extent
                for index in range(lines if line * self.dtype.itemsize <= _SLAB_BYTES else 0):
                    yield from self.base.spans(first + index * widest, line)

    def _place_of(self, corner: Shape) -> int:
        return self.offset + sum(index * stride for index, stride in zip(corner, self.strides, strict=True))

    def boxes_in(self, start: int, out: Array) -> Iterator[tuple[int, Array]]:
        """Cut `out`, a run from `start` on, into boxes. Each comes with the place of its first element in `base`."""
        done = 0
        for corner, sizes in boxes(self.shape, start, len(out)):
            count = math.prod(sizes)
            yield self._place_of(corner), out[done : done + count].reshape(sizes)
            done += count

    def _read_from_slabs(self, start: int, out: Array, workspace: Workspace) -> None:
        # Slabs of whole rows and of one size need the fewest reads.
        row, most = self.numel // self.shape[0], max(1, _SLAB_BYTES // out.itemsize)
        size = most if row > most else -(-self.shape[0] // -(-self.shape[0] // (most // row))) * row
        for first in range(start - start % size, start + len(out), size):
            count = min(size, self.numel - first)
            slab = workspace.cache.get((self, first), count * out.itemsize, partial(_Slab, self, first, count))
            begin, end = max(start, first), min(start + len(out), first + count)
            out[begin - start : end - start] = slab.filled(workspace)[begin - first : end - first]


def spans_slabs(tensor: LazyTensor) -> bool:
    """Return True for a large transposed view, which is cheap to read only if all threads move through it together."""
    return isinstance(tensor, Strided) and tensor.is_transposed and tensor.nbytes > _SLAB_BYTES // 8


def _is_transposed(shape: Shape, strides: Shape) -> bool:
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride]
    return steps != sorted(steps, reverse=True)


class _Slab:
    """A run of a transposed view. Every thread that needs it helps to gather it, a piece of the source at a time."""

    def __init__(self, view: Strided, start: int, count: int) -> None:
        self._view = view
        self._values = np.empty(count, view.dtype.carrier)
        self._pieces: list[tuple[int, Array]] = []
        for first, box in view.boxes_in(start, self._values):
            strides = _strides_of(view, box)
            lines = max(1, _PIECE_BYTES * box.shape[strides.index(max(strides))] // box.nbytes)
            self._pieces += _cut(first, box, strides, lines)
        self._unfilled = {index: threading.Lock() for index in range(len(self._pieces))}

    def filled(self, workspace: Workspace) -> Array:
        # The first round takes what nobody has begun. The second waits for the rest, and repeats what has failed.
        for waits in (False, True):
            for index, lock in self._unfilled.copy().items():
                if waits or not lock.locked():
                    with lock:
                        if index in self._unfilled:
                            _gather(self._view, *self._pieces[index], workspace)
                            del self._unfilled[index]
        return self._values


def _strides_of(view: Strided, box: Array) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(box.shape, view.strides, strict=True)]


def _cut(first: int, box: Array, strides: list[int], lines: int) -> Iterator[tuple[int, Array]]:
    """Cut a box across the axis that is widest in the source, into parts of so many lines."""
    axis = strides.index(max(strides))
    for index in range(0, box.shape[axis], lines):
        yield first + index * strides[axis], box[(slice(None),) * axis + (slice(index, index + lines),)]


def _is_dense(gap: int, extent: int, count: int, itemsize: int) -> bool:
    """Return True if a box is better read in one span than line by line."""
    return gap * itemsize <= _SHORT_GAP_BYTES or extent <= 2 * count


def _gather(view: Strided, first: int, box: Array, workspace: Workspace) -> None:
    """Fill a box of the view from one span of its source, or from one read for each line, or else in parts."""
    strides = _strides_of(view, box)
    extent, widest, most = span(box.shape, strides), max(strides), _LONGEST_SPAN_BYTES // box.itemsize
    axis = strides.index(widest)
    lines = box.shape[axis]
    line = extent - (lines - 1) * widest
    is_dense = _is_dense(widest - line, extent, box.size, box.itemsize)
    if is_dense and extent <= max(1, most):
        with workspace.scratch(extent, box.dtype) as run:
            view.base.read_into(first, run, workspace)
            _copy_strided(run, strides, box)
    elif not is_dense and lines * line <= most:
        with workspace.scratch(lines * line, box.dtype) as packed:
            for index, run in enumerate(packed.reshape(lines, line)):
                view.base.read_into(first + index * widest, run, workspace)
            strides[axis] = line
            _copy_strided(packed, strides, box)
    else:
        for part in _cut(
            first, box, strides, max(1, min(lines // 2, most // (max(widest, line) if is_dense else line)))
        ):
            _gather(view, *part, workspace)


def _copy_strided(source: Array, strides: Sequence[int], box: Array) -> None:
    width = box.itemsize
    axes = [axis for axis, size in enumerate(box.shape) if size > 1]
    if kernel.path is not None and len(axes) == 2 and strides[axes[0]] == 1 and box.strides[axes[1]] == width:
        rows, columns, out_stride = box.shape[axes[0]], box.shape[axes[1]], box.strides[axes[0]] // width
        flat = as_strided(box, ((rows - 1) * out_stride + columns,), (width,))
        kernel.compiled.transpose(source, strides[axes[1]], flat, out_stride, rows, columns, width)
    else:
        box[...] = as_strided(source, box.shape, [stride * width for stride in strides])
