"""Lazy tensors: a dtype, a shape, and a way to produce any run of their elements."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np

from ckpttools.storage.read_ahead import Span
from ckpttools.storage.records import ReadLedger, Record
from ckpttools.tensors.cache import SharedCache
from ckpttools.tensors.dtypes import FLOAT32, Array, DType, all_finite, convert

Shape = tuple[int, ...]

# Casts and checks follow each read of this size, while it is still in the core's cache.
STEP_BYTES = 1 << 20
# With this many threads, waiting for the GIL after each step costs more than missing the cache.
_CROWD = 8
_CROWDED_STEP_BYTES = 1 << 22
_CROWDED_BYTES_IN_ALL = 72 << 20


class Workspace:
    """One thread's means of reading: buffers to reuse, and the ledger that will check CRCs, if any.

    The pool gives all its threads one `cache`, and sets `stopping` when a task has failed.
    """

    def __init__(
        self,
        ledger: ReadLedger | None,
        cache: SharedCache | None = None,
        stopping: threading.Event | None = None,
        threads: int = 1,
        *,
        reads_ahead: bool = False,
    ) -> None:
        self.reads_ahead = reads_ahead
        crowded = min(_CROWDED_STEP_BYTES, _CROWDED_BYTES_IN_ALL // threads // STEP_BYTES * STEP_BYTES)
        self.step_bytes = STEP_BYTES if threads < _CROWD else max(STEP_BYTES, crowded)
        self.is_in_pool = cache is not None
        self.cache = cache or SharedCache()
        self._stopping = stopping
        self._ledger = ledger
        self._spare: list[Array] = []

    @property
    def is_stopping(self) -> bool:
        return self._stopping is not None and self._stopping.is_set()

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

    def read_as(self, dtype: DType, start: int, out: Array, workspace: Workspace) -> bool:
        """Like `read_into`, but cast to `dtype`. Returns True if all of `out` is finite."""
        step, is_finite = workspace.step_bytes // max(dtype.itemsize, self.dtype.itemsize), True
        if dtype is self.dtype:
            for done in range(0, len(out), step):
                part = out[done : done + step]
                self.read_into(start + done, part, workspace)
                is_finite &= all_finite(part, dtype)
            return is_finite
        with workspace.scratch(min(step, len(out)), self.dtype.carrier) as spare:
            for done in range(0, len(out), step):
                raw = spare[: len(out) - done]
                self.read_into(start + done, raw, workspace)
                is_finite &= convert(raw, self.dtype, out[done : done + step], dtype)
        return is_finite

    def inputs(self) -> Sequence[LazyTensor]:
        """Return the tensors that this one is computed from, for the schedule. Stored ones may be left out."""
        base = getattr(self, "base", None)
        return (base,) if isinstance(base, LazyTensor) else ()

    def spans(self, start: int, count: int) -> Iterator[Span]:
        """Yield the bytes of files that reading those elements will need, so that remote ones can be fetched ahead.

        It is a hint, and may be wrong at a cost in speed alone. By default it is the same share of each input.
        """
        for source in self.inputs():
            first, last = start * source.numel // self.numel, -(-(start + count) * source.numel // self.numel)
            yield from source.spans(first, last - first) if first < last else ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {list(self.shape)})"


TensorMap = dict[str, LazyTensor]
Tensors = Mapping[str, LazyTensor]
"""A map that its reader must not change."""


class Stored(LazyTensor):
    """The contents of one record."""

    __slots__ = ("record",)

    def __init__(self, record: Record, dtype: DType, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape)
        self.record = record

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        workspace.read_record(self.record, start * out.itemsize, out)

    def spans(self, start: int, count: int) -> Iterator[Span]:
        return self.record.spans(start * self.dtype.itemsize, count * self.dtype.itemsize)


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

    def read_as(self, dtype: DType, start: int, out: Array, workspace: Workspace) -> bool:
        return self.base.read_as(dtype, self.offset + start, out, workspace)

    def spans(self, start: int, count: int) -> Iterator[Span]:
        return self.base.spans(self.offset + start, count)


class Joined(LazyTensor):
    """The elements of several tensors back to back; with a shape, their concatenation along the first axis."""

    __slots__ = ("_ends", "parts")

    def __init__(self, parts: Sequence[LazyTensor], shape: Sequence[int] | None = None) -> None:
        self.parts = tuple(parts)
        self._ends = list(accumulate(part.numel for part in parts))
        super().__init__(parts[0].dtype, self._ends[-1:] if shape is None else shape)
        if self.numel != self._ends[-1] or any(part.dtype is not self.dtype for part in parts):
            raise ValueError(f"{list(parts)} do not make {self!r}")

    def inputs(self) -> Sequence[LazyTensor]:
        return self.parts

    def part_at(self, position: int) -> tuple[LazyTensor, int]:
        """Return the part that holds an element, and the element's position within it."""
        index = bisect_right(self._ends, position)
        return self.parts[index], self.parts[index].numel - (self._ends[index] - position)

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        for index, within, done, count in runs_across(self._ends, start, len(out)):
            self.parts[index].read_into(within, out[done : done + count], workspace)

    def spans(self, start: int, count: int) -> Iterator[Span]:
        for index, within, _, taken in runs_across(self._ends, start, count):
            yield from self.parts[index].spans(within, taken)


def runs_across(ends: Sequence[int], start: int, count: int) -> Iterator[tuple[int, int, int, int]]:
    """Cut a run of parts that lie back to back. Yields (part, place in the part, place in the run, length)."""
    index, done = bisect_right(ends, start), 0
    while done < count:
        if taken := min(ends[index] - start, count) - done:
            yield index, start + done - (ends[index - 1] if index else 0), done, taken
        done, index = done + taken, index + 1


class Cast(LazyTensor):
    """Goes through float32, as torch does."""

    __slots__ = ("base",)

    def __init__(self, base: LazyTensor, dtype: DType) -> None:
        super().__init__(dtype, base.shape)
        self.base = base

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        self.base.read_as(self.dtype, start, out, workspace)

    def read_as(self, dtype: DType, start: int, out: Array, workspace: Workspace) -> bool:
        if dtype is self.dtype:
            return self.base.read_as(dtype, start, out, workspace)
        return super().read_as(dtype, start, out, workspace)


def read_cast(tensor: LazyTensor, dtype: DType, start: int, out: Array, workspace: Workspace) -> None:
    """Like `tensor.read_as`, for a caller that need not know whether the values are finite."""
    if tensor.dtype is dtype:
        tensor.read_into(start, out, workspace)
    else:
        tensor.read_as(dtype, start, out, workspace)


def read_float32(tensor: LazyTensor, start: int, out: Array, workspace: Workspace) -> None:
    """`read_into` for arithmetic: `out` is float32 whatever the tensor's dtype."""
    read_cast(tensor, FLOAT32, start, out, workspace)


def with_all_inputs(tensors: Iterable[LazyTensor]) -> Iterator[LazyTensor]:
    """Yield the tensors and all that they are computed from, each after its own inputs."""
    seen: set[LazyTensor] = set()

    def visit(tensor: LazyTensor) -> Iterator[LazyTensor]:
        if tensor not in seen:
            seen.add(tensor)
            for source in tensor.inputs():
                if not isinstance(source, Stored):
                    yield from visit(source)
            yield tensor

    for tensor in tensors:
        yield from visit(tensor)


def cast(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    return tensor if tensor.dtype is dtype else Cast(tensor, dtype)


def cast_floats(tensors: Tensors, dtype: DType) -> TensorMap:
    """Tied tensors stay tied; integers and booleans stay as they are."""
    casts = {tensor: cast(tensor, dtype) for tensor in tensors.values() if tensor.dtype.is_float}
    return {name: casts.get(tensor, tensor) for name, tensor in tensors.items()}


def tied_groups(tensors: Tensors) -> list[list[str]]:
    names: dict[LazyTensor, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    return [group for group in names.values() if len(group) > 1]
