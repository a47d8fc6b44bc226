# The compiled kernel. Arrays are contiguous, `path` is an index into `paths()`, and a kind is a DType's `kernel_kind`.

from typing import Any, TypeAlias

import numpy.typing as npt

_Array: TypeAlias = npt.NDArray[Any]

INTERFACE: int
PANEL: int

def paths() -> tuple[str, ...]:
    """Name the instruction sets that this processor can run, from the slowest to the fastest."""

def all_finite(path: int, values: _Array, kind: int, /) -> bool:
    """Return True if no value is NaN or infinite."""

def convert(path: int, source: _Array, source_kind: int, out: _Array, out_kind: int, /) -> bool:
    """Cast `source` into `out`, and return True if all of `out` is finite."""

def add_low_rank(
    path: int,
    base: _Array,
    base_kind: int,
    out: _Array,
    out_kind: int,
    left: _Array,
    right: _Array,
    rank: int,
    columns: int,
    skip: int,
    /,
) -> bool:
    """Round `base + left @ right` into `out`, which may be `base`, and return True if all of it is finite.

    `base` is a run of a matrix's elements that starts at column `skip`. `left` has the rows that the run touches.
    `right` is packed as [panel][rank][PANEL columns]. Both factors are float32.
    """

def compare(path: int, xs: _Array, x_kind: int, ys: _Array, y_kind: int, atol: float, /) -> tuple[int, float]:
    """Return how many pairs lie further apart than `atol`, and the largest gap. NaN equals NaN."""

def transpose(
    source: _Array, source_stride: int, out: _Array, out_stride: int, rows: int, columns: int, itemsize: int, /
) -> None:
    """Set `out[row * out_stride + column]` to `source[column * source_stride + row]`."""
