"""`ckpt diff`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import NotFoundError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.jobs.job import running
from ckpttools.layouts import ReadOptions
from ckpttools.models.config import embedding_name, without_tied_head
from ckpttools.models.model import Model
from ckpttools.models.parts import flattened
from ckpttools.models.quantised.dequantise import note_stored_form
from ckpttools.models.side_files import CONFIG
from ckpttools.models.trainers.together import alike
from ckpttools.runs.open import open_model
from ckpttools.storage.address import StrPath
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.stores.request import HubOptions
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.compare import compare_pairs
from ckpttools.tensors.lazy import TensorMap
from ckpttools.tensors.stream import Progress


@dataclass(frozen=True)
class TensorDifference:
    """One tensor that both sides have, with other values or another shape."""

    name: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[str, str]
    differing: int | None
    """Elements further apart than `atol`; None when the shapes differ."""
    max_abs_diff: float | None
    """None when the shapes differ, or a NaN or an infinity stands on one side alone."""


@dataclass(frozen=True)
class Comparison:
    """What `diff` found."""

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
    """Compare any two readable checkpoints tensor by tensor, in constant memory. NaN equals NaN.

    Args:
        a: Anything that `convert` reads.
        b: The same, to compare it with.
        atol: The largest difference that is ignored.
        revision: The branch, tag or commit of a Hub id.
        cache_dir: Where Hub downloads are kept.
        token: The Hub access token, in place of HF_TOKEN or the saved login.
        progress: Called with the bytes read and the bytes in all.
    """
    if not atol >= 0:
        raise UsageError(f"A tolerance of {atol} makes no sense.", UseOption("Give {} a number from 0 up.", "atol"))
    with running(diff, HubOptions(revision, cache_dir, token)) as job:
        places = job.open(a), job.open(b)
        first, second = alike([flattened(open_model(place, ReadOptions(), job.log)) for place in places], job.log)
        for side in (first, second):
            note_stored_form(side, "compares", job.log)
        left = _with_tied_head(first, folder_of(places[0]), second)
        right = _with_tied_head(second, folder_of(places[1]), first)
        if not (left or right):
            message = f"Neither {first.path} nor {second.path} holds a tensor, and only tensors are compared."
            raise NotFoundError("no_weights", message, "Read them with `ckpttools.load`.", first.path)
        pairs = {name: (tensor, right[name]) for name, tensor in left.items() if name in right}
        tallies = compare_pairs(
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
        job.log.notes,
        job.log.warnings,
    )


def _with_tied_head(model: Model, around: Folder, other: Model) -> TensorMap:
    """Return the tensors, with the embedding in place of a head that the config ties and the files leave out."""
    tensors, folder = dict(model.tensors), model.origin.home or around
    embedding, absent = embedding_name(tensors), [name for name in other.tensors if name not in tensors]
    if embedding is None or not absent or not folder.catalog.status(folder.path / CONFIG):
        return tensors
    guess = tensors | dict.fromkeys(absent, tensors[embedding])
    left_out = guess.keys() - without_tied_head(read_json_object(folder.file(CONFIG)), guess).keys()
    return tensors | dict.fromkeys(left_out, tensors[embedding])
