"""Small results of a pass over a whole tensor. The pass runs when the result is first read, so a plan costs nothing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import numpy as np

from ckpttools.tensors.dtypes import FLOAT32, Array
from ckpttools.tensors.lazy import LazyTensor, Workspace
from ckpttools.tensors.matrices import read_rows, row_length
from ckpttools.tensors.stream import run_verified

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

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        with self._lock:
            if self._flat is None:
                self._flat = self._compute().astype(np.float32).reshape(self.numel)
        out[:] = self._flat[start : start + len(out)]


def mean_row(tensor: LazyTensor) -> LazyTensor:
    return Deferred((1, row_length(tensor)), lambda: _column_sums(tensor, squares=False) / tensor.shape[0])


def column_norms(matrix: LazyTensor) -> LazyTensor:
    return Deferred((1, row_length(matrix)), lambda: np.sqrt(_column_sums(matrix, squares=True)))


def _column_sums(tensor: LazyTensor, *, squares: bool) -> Array:
    rows, columns = tensor.shape[0], row_length(tensor)
    step = max(1, _STEP_ELEMENTS // columns)
    band_rows = -(-rows // (step * _BANDS)) * step
    sums = np.zeros((_BANDS, columns), np.float64)

    def add_band(band: int, workspace: Workspace) -> None:
        for first in range(band * band_rows, min(rows, (band + 1) * band_rows), step):
            values = read_rows(tensor, first, min(step, rows - first), workspace)
            with np.errstate(all="ignore"):
                sums[band] += (np.square(values, out=values) if squares else values).sum(axis=0, dtype=np.float64)

    run_verified(range(_BANDS), add_band)
    with np.errstate(all="ignore"):
        total: Array = sums.sum(axis=0)
    return total
