"""`ckpt diff`."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckpttools.errors import NotFoundError, UsageError
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.model_config import embedding_name, without_tied_head
from ckpttools.layouts.open import open_checkpoint
from ckpttools.layouts.side_files import CONFIG
from ckpttools.storage.hub import HubOptions, StrPath
from ckpttools.storage.source import logging_retries
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import Array, DType, to_float32
from ckpttools.tensors.lazy import LazyTensor, TensorMap, Workspace
from ckpttools.tensors.stream import Progress, blocks, run_verified

_STEP = 1 << 16


@dataclass(frozen=True)
class TensorDifference:
    name: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[str, str]
    differing: int | None
    """Elements further apart than `atol`; None when the shapes differ."""
    max_abs_diff: float | None
    """None when the shapes differ, or a NaN or an infinity stands on one side alone."""


@dataclass(frozen=True)
class Comparison:
    a: Path
    b: Path
    same: bool
    """Values are compared, so the same numbers in two dtypes are the same."""
    compared: int
    other_dtype: int
    """How many of the compared tensors have a different dtype on each side."""
    different: list[TensorDifference]
    only_in_a: list[str]
    only_in_b: list[str]
    notes: list[str]
    warnings: list[str]


def diff(
    a: StrPath,
    b: StrPath,
    *,
    atol: float = 0.0,
    revision: str | None = None,
    cache_dir: StrPath | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare any two readable checkpoints tensor by tensor, in constant memory. NaN equals NaN."""
    if not atol >= 0:
        raise UsageError(f"A tolerance of {atol} makes no sense.", "Give `--atol` a number from 0 up.")
    with logging_retries() as retries:
        first, second = (open_checkpoint(path, HubOptions(revision, cache_dir, token)) for path in (a, b))
        left, right = _with_tied_head(first, second), _with_tied_head(second, first)
        if not (left or right):
            message = f"Neither {first.path} nor {second.path} holds a tensor, and only tensors are compared."
            raise NotFoundError("no_weights", message, "Read them with `ckpttools.load`.", first.path)
        pairs = {name: (tensor, right[name]) for name, tensor in left.items() if name in right}
        tallies = _compare(
            {name: pair for name, pair in pairs.items() if pair[0].shape == pair[1].shape}, atol, progress
        )
    different = []
    for name, (x, y) in pairs.items():
        count, largest = tallies.get(name, (None, math.inf))
        if count != 0:
            finite = largest if math.isfinite(largest) else None
            different.append(TensorDifference(name, (x.shape, y.shape), (x.dtype.name, y.dtype.name), count, finite))
    only_a, only_b = ([name for name in side if name not in pairs] for side in (left, right))
    return Comparison(
        first.path,
        second.path,
        not (different or only_a or only_b),
        len(pairs),
        sum(x.dtype is not y.dtype for x, y in pairs.values()),
        different,
        only_a,
        only_b,
        first.notes + second.notes,
        first.all_warnings + second.all_warnings + retries.warnings(),
    )


def _with_tied_head(checkpoint: Checkpoint, other: Checkpoint) -> TensorMap:
    """A head that the config ties, and the file leaves out, is the embedding."""
    tensors, folder = checkpoint.tensors, checkpoint.folder or checkpoint.path.parent
    embedding, absent = embedding_name(tensors), [name for name in other.tensors if name not in tensors]
    if embedding is None or not absent or not (folder / CONFIG).is_file():
        return tensors
    guess = tensors | dict.fromkeys(absent, tensors[embedding])
    left_out = guess.keys() - without_tied_head(read_json_object(folder / CONFIG), guess).keys()
    return tensors | dict.fromkeys(left_out, tensors[embedding])


def _compare(
    pairs: dict[str, tuple[LazyTensor, LazyTensor]], atol: float, progress: Progress | None
) -> dict[str, tuple[int, float]]:
    """For each name, the number of elements that differ and the largest difference."""
    tallies = dict.fromkeys(pairs, (0, 0.0))
    total, done, lock = sum(x.nbytes + y.nbytes for x, y in pairs.values()), 0, threading.Lock()

    def tasks() -> Iterator[tuple[str, int, int]]:
        for name, pair in pairs.items():
            yield from ((name, *block) for block in blocks(max(pair, key=lambda tensor: tensor.nbytes)))

    def work(task: tuple[str, int, int], workspace: Workspace) -> None:
        nonlocal done
        (name, start, count), (x, y) = task, pairs[task[0]]
        with workspace.scratch(count, x.dtype.carrier) as xs, workspace.scratch(count, y.dtype.carrier) as ys:
            x.read_into(start, xs, workspace)
            y.read_into(start, ys, workspace)
            steps = range(0, count, _STEP)
            parts = [_differences(xs[at : at + _STEP], x.dtype, ys[at : at + _STEP], y.dtype, atol) for at in steps]
        with lock:
            parts.append(tallies[name])
            tallies[name] = (sum(part[0] for part in parts), max(part[1] for part in parts))
            done += count * (x.dtype.itemsize + y.dtype.itemsize)
            if progress:
                progress(done, total)

    run_verified(tasks(), work)
    return tallies


def _differences(xs: Array, x_dtype: DType, ys: Array, y_dtype: DType, atol: float) -> tuple[int, float]:
    if x_dtype is y_dtype and xs.tobytes() == ys.tobytes():
        return 0, 0.0
    xs, ys = _as_numbers(xs, x_dtype), _as_numbers(ys, y_dtype)
    unequal = (xs != ys) & ((xs == xs) | (ys == ys))
    if not unequal.any():
        return 0, 0.0
    wide = np.result_type(xs, ys, np.float64)
    with np.errstate(all="ignore"):
        gaps = np.abs(xs[unequal].astype(wide) - ys[unequal].astype(wide))
    gaps[np.isnan(gaps)] = math.inf
    # Integers past 2**53 can differ by less than float64 shows.
    gaps[gaps == 0] = 1
    return int((gaps > atol).sum()), float(gaps.max())


def _as_numbers(values: Array, dtype: DType) -> Array:
    return to_float32(values, dtype) if "float" in dtype.name and dtype.itemsize < 4 else values
