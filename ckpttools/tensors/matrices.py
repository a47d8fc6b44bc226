"""Lazy arithmetic on rows and columns. A tensor counts as a matrix of its first axis by all the others."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from ckpttools.tensors.dtypes import FLOAT32, Array
from ckpttools.tensors.lazy import InMemory, Joined, LazyTensor, Window, Workspace, cast, read_float32
from ckpttools.tensors.strided import Strided

_READ_ELEMENTS = 1 << 18


def row_length(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape[1:])


def transposed(matrix: LazyTensor) -> LazyTensor:
    columns = row_length(matrix)
    return Strided(matrix, 0, (columns, matrix.shape[0]), (1, columns))


def slice_rows(tensor: LazyTensor, first: int, count: int) -> LazyTensor:
    return Window(tensor, first * row_length(tensor), (count, *tensor.shape[1:]))


def read_rows(tensor: LazyTensor, first: int, count: int, workspace: Workspace) -> Array:
    """A new float32 matrix."""
    columns = row_length(tensor)
    values = np.empty(count * columns, np.float32)
    for done in range(0, len(values), _READ_ELEMENTS):
        read_float32(tensor, first * columns + done, values[done : done + _READ_ELEMENTS], workspace)
    return values.reshape(count, columns)


def append_rows(tensor: LazyTensor, row: LazyTensor, count: int) -> LazyTensor:
    copies = Strided(cast(row, tensor.dtype), 0, (count, row.numel), (0, 1))
    return Joined([tensor, copies], (tensor.shape[0] + count, *tensor.shape[1:]))


def replace_rows(matrix: LazyTensor, indices: Sequence[int], rows: LazyTensor) -> LazyTensor:
    """Row `indices[j]` becomes row j of `rows`; of repeated indices the last wins."""
    if matrix.dtype is not rows.dtype:
        matrix, rows = cast(matrix, FLOAT32), cast(rows, FLOAT32)
    parts, done = [], 0
    for index, source in sorted({index: source for source, index in enumerate(indices)}.items()):
        parts += [slice_rows(matrix, done, index - done), slice_rows(rows, source, 1)]
        done = index + 1
    return Joined([*parts, slice_rows(matrix, done, matrix.shape[0] - done)], matrix.shape)


class _ByRows(LazyTensor):
    """A float32 function of whole rows of `base` and of one other tensor."""

    __slots__ = ("base", "other")

    def __init__(self, base: LazyTensor, other: LazyTensor) -> None:
        super().__init__(FLOAT32, base.shape)
        self.base = base
        self.other = other

    def inputs(self) -> Sequence[LazyTensor]:
        return self.base, self.other

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        columns = row_length(self)
        first, within = divmod(start, columns)
        count = -(-(within + len(out)) // columns)
        with workspace.scratch(count * columns, FLOAT32.carrier) as flat, np.errstate(all="ignore"):
            read_float32(self.base, first * columns, flat, workspace)
            self._change(flat.reshape(count, columns), first, workspace)
            out[:] = flat[within : within + len(out)]

    @abstractmethod
    def _change(self, rows: Array, first: int, workspace: Workspace) -> None: ...

    def _other_rows(self, first: int, count: int, workspace: Workspace) -> Array:
        """`other` broadcasts: if it has one row, that serves for all."""
        first, count = (0, 1) if self.other.shape[0] == 1 else (first, count)
        return read_rows(self.other, first, count, workspace)


class Multiplied(_ByRows):
    """`other` is a row, a column or a single value."""

    __slots__ = ()

    def _change(self, rows: Array, first: int, workspace: Workspace) -> None:
        rows *= self._other_rows(first, len(rows), workspace)


class Divided(_ByRows):
    __slots__ = ()

    def _change(self, rows: Array, first: int, workspace: Workspace) -> None:
        rows /= self._other_rows(first, len(rows), workspace)


class Added(_ByRows):
    __slots__ = ()

    def _change(self, rows: Array, first: int, workspace: Workspace) -> None:
        rows += self._other_rows(first, len(rows), workspace)


class WithRowNorms(_ByRows):
    """Each row rescaled to the length that the vector `other` gives it."""

    __slots__ = ()

    def _change(self, rows: Array, first: int, workspace: Workspace) -> None:
        norms = np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
        rows *= self._other_rows(first, len(rows), workspace) / norms


def scaled(tensor: LazyTensor, factor: float) -> LazyTensor:
    return Multiplied(tensor, InMemory(np.array([factor], np.float32), FLOAT32))
