"""Counting the elements in which pairs of tensors differ."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping

import numpy as np

from ckpttools.tensors import kernel, lazy
from ckpttools.tensors.dtypes import Array, DType, to_float32
from ckpttools.tensors.lazy import LazyTensor, Workspace
from ckpttools.tensors.stream import Progress, blocks, run_verified, same_bytes

Tally = tuple[int, float]
"""How many elements lie further apart than the tolerance, and the largest difference."""

_NUMPY_STEP = 1 << 16


def compare_pairs(
    pairs: Mapping[str, tuple[LazyTensor, LazyTensor]], atol: float, progress: Progress | None = None
) -> dict[str, Tally]:
    """Compare the values of each pair of one shape, with CRCs checked. NaN equals NaN."""
    tallies = dict.fromkeys(pairs, (0, 0.0))
    total, done, lock = sum(x.nbytes + y.nbytes for x, y in pairs.values()), 0, threading.Lock()

    def tasks() -> Iterator[tuple[str, int, int]]:
        for name, pair in pairs.items():
            yield from ((name, *block) for block in blocks(max(pair, key=lambda tensor: tensor.nbytes)))

    def work(task: tuple[str, int, int], workspace: Workspace) -> None:
        nonlocal done
        (name, start, count), (x, y) = task, pairs[task[0]]
        parts, step = [], lazy.STEP_BYTES // max(x.dtype.itemsize, y.dtype.itemsize)
        for first in range(start, start + count, step):
            size = min(step, start + count - first)
            with workspace.scratch(size, x.dtype.carrier) as xs, workspace.scratch(size, y.dtype.carrier) as ys:
                x.read_into(first, xs, workspace)
                y.read_into(first, ys, workspace)
                parts.append(compare_values(xs, x.dtype, ys, y.dtype, atol))
        with lock:
            tallies[name] = _joined([*parts, tallies[name]])
            done += count * (x.dtype.itemsize + y.dtype.itemsize)
            if progress:
                progress(done, total)

    run_verified(tasks(), work, spans_of=lambda task: [s for x in pairs[task[0]] for s in x.spans(*task[1:])])
    return tallies


def compare_values(xs: Array, x_dtype: DType, ys: Array, y_dtype: DType, atol: float) -> Tally:
    """Compare two flat arrays of one length, each in its dtype's carrier."""
    if kernel.path is not None and x_dtype.kernel_kind is not None and y_dtype.kernel_kind is not None:
        return kernel.compiled.compare(kernel.path, xs, x_dtype.kernel_kind, ys, y_dtype.kernel_kind, atol)
    if x_dtype is y_dtype and same_bytes(xs, ys):
        return 0, 0.0
    steps = [slice(first, first + _NUMPY_STEP) for first in range(0, len(xs), _NUMPY_STEP)]
    return _joined([_compare_numbers(_as_numbers(xs[s], x_dtype), _as_numbers(ys[s], y_dtype), atol) for s in steps])


def _compare_numbers(xs: Array, ys: Array, atol: float) -> Tally:
    with np.errstate(all="ignore"):
        unequal = (xs != ys) & ((xs == xs) | (ys == ys))
        if not unequal.any():
            return 0, 0.0
        wide = np.result_type(xs, ys, np.float64)
        gaps = np.abs(xs[unequal].astype(wide) - ys[unequal].astype(wide))
    gaps[np.isnan(gaps)] = math.inf
    # Integers past 2**53 can differ by less than float64 shows.
    gaps[gaps == 0] = 1
    return int((gaps > atol).sum()), float(gaps.max())


def _as_numbers(values: Array, dtype: DType) -> Array:
    return to_float32(values, dtype) if "float" in dtype.name and dtype.itemsize < 4 else values


def _joined(tallies: list[Tally]) -> Tally:
    return sum(count for count, _ in tallies), max((largest for _, largest in tallies), default=0.0)
