"""Lazy joining, cutting and reordering of tensors along any axis."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import Joined, LazyTensor, Window, cast
from ckpttools.tensors.mosaic import from_tiles
from ckpttools.tensors.strided import Strided, contiguous_strides


def reshaped(tensor: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    if tuple(shape) == tensor.shape:
        return tensor
    return _run_of(tensor, 0, shape)


def swapped(tensor: LazyTensor, first: int, second: int) -> LazyTensor:
    """Return the tensor with two axes exchanged."""
    shape, strides = list(tensor.shape), list(contiguous_strides(tensor.shape))
    for values in (shape, strides):
        values[first], values[second] = values[second], values[first]
    return Strided(tensor, 0, shape, strides)


def concatenated(tensors: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join tensors along an axis that they have. Raises `ValueError` if their other sizes differ."""
    first = tensors[0]
    axis %= len(first.shape)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    if any((t.shape[:axis], t.shape[axis + 1 :]) != (before, after) for t in tensors):
        raise ValueError(f"{list(tensors[:3])} cannot be joined along axis {axis}")
    if any(tensor.dtype is not first.dtype for tensor in tensors):
        tensors = [cast(tensor, FLOAT32) for tensor in tensors]
    starts = [0, *accumulate(tensor.shape[axis] for tensor in tensors)]
    shape = (*before, starts[-1], *after)
    if axis == 0:
        return Joined(tensors, shape)
    if axis == 1 and len(shape) > 2:  # Such as experts, each of which stays a run of whole matrices.
        return Joined([part for row in zip(*(unstacked(t, 0) for t in tensors), strict=True) for part in row], shape)
    corners = ((*[0] * axis, start, *[0] * len(after)) for start in starts)
    return from_tiles(tensors[0].dtype, shape, list(zip(corners, tensors, strict=False)))


def stacked(tensors: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join tensors along a new axis."""
    axis %= len(tensors[0].shape) + 1
    return concatenated([Joined([t], (*t.shape[:axis], 1, *t.shape[axis:])) for t in tensors], axis)


def split(tensor: LazyTensor, sizes: Sequence[int], axis: int) -> list[LazyTensor]:
    """Cut a tensor along an axis into parts of these sizes."""
    axis %= len(tensor.shape)
    if sum(sizes) != tensor.shape[axis]:
        raise ValueError(f"{tensor!r} has no parts of sizes {list(sizes)} along axis {axis}")
    if axis == 1 and len(tensor.shape) > 2:
        by_row = [split(row, sizes, 0) for row in unstacked(tensor, 0)]
        return [stacked(parts, 0) for parts in zip(*by_row, strict=True)]
    strides, parts = contiguous_strides(tensor.shape), []
    for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        shape, offset = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]), start * strides[axis]
        parts.append(Strided(tensor, offset, shape, strides) if axis else _run_of(tensor, offset, shape))
    return parts


def unstacked(tensor: LazyTensor, axis: int) -> list[LazyTensor]:
    """Cut a tensor along an axis, which the parts then lack."""
    axis %= len(tensor.shape)
    shape = (*tensor.shape[:axis], *tensor.shape[axis + 1 :])
    return [reshaped(part, shape) for part in split(tensor, [1] * tensor.shape[axis], axis)]


def _run_of(tensor: LazyTensor, offset: int, shape: Sequence[int]) -> LazyTensor:
    """Return a run of elements under a new shape, taken from the innermost tensor that holds all of it."""
    window = Window(tensor, offset, shape)
    if isinstance(tensor, Window):
        return _run_of(tensor.base, tensor.offset + offset, shape)
    if isinstance(tensor, Joined) and window.numel:
        part, within = tensor.part_at(offset)
        if within + window.numel <= part.numel:
            return _run_of(part, within, shape)
    return tensor if window.shape == tensor.shape else window
