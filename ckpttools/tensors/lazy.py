"""Lazy tensors: a dtype, a shape, and a way to produce any run of their elements."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np

from ckpttools.storage.records import ReadLedger, Record
from ckpttools.tensors.dtypes import FLOAT32, Array, DType, from_float32, to_float32

Shape = tuple[int, ...]


class Workspace:
    """One thread's means of reading: buffers to reuse, and the ledger that will check CRCs, if any."""

    def __init__(self, ledger: ReadLedger | None) -> None:
        self._ledger = ledger
        self._spare: list[Array] = []

    def read_record(self, record: Record, start: int, out: Array) -> None:
        raw = out.data.cast("B") if out.dtype.kind in "iub" else out.view(np.uint8).data
        if self._ledger is None:
            record.read_into(start, raw)
        else:
            self._ledger.read_into(record, start, raw)

    @contextmanager
    def scratch(self, count: int, carrier: np.dtype[Any]) -> Iterator[Array]:
        nbytes = count * carrier.itemsize
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or len(buffer) < nbytes:
            buffer = np.empty(nbytes, np.uint8)
        try:
            yield buffer[:nbytes].view(carrier)
        finally:
            self._spare.append(buffer)


class LazyTensor(ABC):
    """Immutable. Two names that hold the same object are tied weights."""

    __slots__ = ("dtype", "numel", "shape")

    def __init__(self, dtype: DType, shape: Sequence[int]) -> None:
        self.dtype = dtype
        self.shape: Shape = tuple(shape)
        self.numel = math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @abstractmethod
    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        """Fill `out` with the elements from `start` on, in row-major order.

        `out` is flat, contiguous, not empty, of the dtype's carrier, and a few megabytes at most. It may begin and
        end in the middle of a row. Many threads call this at once.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {list(self.shape)})"


TensorMap = dict[str, LazyTensor]


class Stored(LazyTensor):
    """The contents of one record."""

    __slots__ = ("record",)

    def __init__(self, record: Record, dtype: DType, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape)
        self.record = record

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        workspace.read_record(self.record, start * out.itemsize, out)


class InMemory(LazyTensor):
    """A small array, in the dtype's carrier."""

    __slots__ = ("_flat",)

    def __init__(self, values: Array, dtype: DType) -> None:
        super().__init__(dtype, values.shape)
        self._flat = values.astype(dtype.carrier, casting="no", copy=False).reshape(-1)

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        out[:] = self._flat[start : start + len(out)]


class Window(LazyTensor):
    """Consecutive elements of another tensor under a new shape: a reshape, or a slice of rows."""

    __slots__ = ("base", "offset")

    def __init__(self, base: LazyTensor, offset: int, shape: Sequence[int]) -> None:
        super().__init__(base.dtype, shape)
        if self.numel and not 0 <= offset <= base.numel - self.numel:
            raise ValueError(f"{self!r} at {offset} lies outside {base!r}")
        self.base = base
        self.offset = offset

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        self.base.read_into(self.offset + start, out, workspace)


class Joined(LazyTensor):
    """The elements of several tensors back to back; with a shape, their concatenation along the first axis."""

    __slots__ = ("_ends", "parts")

    def __init__(self, parts: Sequence[LazyTensor], shape: Sequence[int] | None = None) -> None:
        self.parts = tuple(parts)
        self._ends = list(accumulate(part.numel for part in parts))
        super().__init__(parts[0].dtype, self._ends[-1:] if shape is None else shape)
        if self.numel != self._ends[-1] or any(part.dtype is not self.dtype for part in parts):
            raise ValueError(f"{list(parts)} do not make {self!r}")

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        index = bisect_right(self._ends, start)
        done = 0
        while done < len(out):
            part, left = self.parts[index], self._ends[index] - start - done
            if count := min(left, len(out) - done):
                part.read_into(part.numel - left, out[done : done + count], workspace)
            done += count
            index += 1


class Striped(LazyTensor):
    """A tensor dealt out in equal stripes, each at the same offset of another vector. Surplus elements are padding.

    One object serves any number of stripes, so a plan's size does not grow with tensors times ranks.
    """

    __slots__ = ("_offset", "_stripe", "_vectors")

    def __init__(self, vectors: Sequence[LazyTensor], offset: int, stripe: int, shape: Sequence[int]) -> None:
        super().__init__(vectors[0].dtype, shape)
        if stripe * len(vectors) < self.numel or offset + stripe > vectors[0].numel:
            raise ValueError(f"stripes of {stripe} at {offset} do not make {self!r}")
        self._vectors = vectors
        self._offset = offset
        self._stripe = stripe

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        index, within = divmod(start, self._stripe)
        done = 0
        while done < len(out):
            count = min(self._stripe - within, len(out) - done)
            self._vectors[index].read_into(self._offset + within, out[done : done + count], workspace)
            done += count
            index, within = index + 1, 0


class Cast(LazyTensor):
    """Goes through float32, as torch does."""

    __slots__ = ("base",)
    _STEP = 1 << 18

    def __init__(self, base: LazyTensor, dtype: DType) -> None:
        super().__init__(dtype, base.shape)
        self.base = base

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        for done in range(0, len(out), self._STEP):
            block = out[done : done + self._STEP]
            if self.dtype is FLOAT32:
                read_float32(self.base, start + done, block, workspace)
                continue
            with workspace.scratch(len(block), FLOAT32.carrier) as floats:
                read_float32(self.base, start + done, floats, workspace)
                from_float32(floats, self.dtype, block)


def read_float32(tensor: LazyTensor, start: int, out: Array, workspace: Workspace) -> None:
    """`read_into` for arithmetic: `out` is float32 whatever the tensor's dtype."""
    if tensor.dtype is FLOAT32:
        tensor.read_into(start, out, workspace)
        return
    with workspace.scratch(len(out), tensor.dtype.carrier) as raw:
        tensor.read_into(start, raw, workspace)
        to_float32(raw, tensor.dtype, out)


def cast(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    return tensor if tensor.dtype is dtype else Cast(tensor, dtype)


def cast_floats(tensors: TensorMap, dtype: DType) -> TensorMap:
    """Tied tensors stay tied; integers and booleans stay as they are."""
    casts = {tensor: cast(tensor, dtype) for tensor in tensors.values() if tensor.dtype.is_float}
    return {name: casts.get(tensor, tensor) for name, tensor in tensors.items()}


def tied_groups(tensors: TensorMap) -> list[list[str]]:
    names: dict[LazyTensor, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    return [group for group in names.values() if len(group) > 1]
