"""Small results of a pass over a whole tensor. The pass runs when the result is first read, so a plan costs nothing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ckpttools.storage.read_ahead import Span
from ckpttools.tensors.dtypes import FLOAT32, Array
from ckpttools.tensors.lazy import LazyTensor, Workspace, with_all_inputs
from ckpttools.tensors.matrices import read_rows, row_length
from ckpttools.tensors.stream import run_verified
from ckpttools.tensors.strided import spans_slabs

# Fixed, so that the order of the additions does not depend on the number of threads.
_BANDS = 16
_STEP_ELEMENTS = 1 << 17


class Deferred(LazyTensor):
    """A float32 array that is computed once and then kept."""

    __slots__ = ("_compute", "_flat", "_lock")

    def __init__(self, shape: Sequence[int], compute: Callable[[], Array]) -> None:
        super().__init__(FLOAT32, shape)
        self._compute = compute
        self._flat: Array | None = None
        self._lock = threading.Lock()

    def values(self) -> Array:
        with self._lock:
            if self._flat is None:
                self._flat = self._compute().astype(np.float32).reshape(self.numel)
            return self._flat

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        out[:] = self.values()[start : start + len(out)]

    def spans(self, start: int, count: int) -> Iterator[Span]:
        yield from ()


class Reduction(Deferred):
    """One row that sums up `base`. The writer computes it before it starts, so that the pass has the whole pool."""

    __slots__ = ("base",)

    def __init__(self, base: LazyTensor, compute: Callable[[], Array]) -> None:
        super().__init__((1, row_length(base)), compute)
        self.base = base


def mean_row(tensor: LazyTensor) -> LazyTensor:
    return Reduction(tensor, lambda: _column_sums(tensor, squares=False) / tensor.shape[0])


def column_norms(matrix: LazyTensor) -> LazyTensor:
    return Reduction(matrix, lambda: np.sqrt(_column_sums(matrix, squares=True)))


def _column_sums(tensor: LazyTensor, *, squares: bool) -> Array:
    rows, columns = tensor.shape[0], row_length(tensor)
    step = max(1, _STEP_ELEMENTS // columns)
    band_rows = -(-rows // (step * _BANDS)) * step
    # Threads at work in sixteen places would push each other's slabs out of the cache.
    threads = 1 if any(map(spans_slabs, with_all_inputs([tensor]))) else None
    sums = np.zeros((_BANDS, columns), np.float64)

    def add_band(band: int, workspace: Workspace) -> None:
        for first in range(band * band_rows, min(rows, (band + 1) * band_rows), step):
            values = read_rows(tensor, first, min(step, rows - first), workspace)
            with np.errstate(all="ignore"):
                sums[band] += (np.square(values, out=values) if squares else values).sum(axis=0, dtype=np.float64)

    run_verified(range(_BANDS), add_band, threads=threads)
    with np.errstate(all="ignore"):
        total: Array = sums.sum(axis=0)
    return total
