"""Stages 1 and 2: each parameter group is one flat vector, cut into a piece per rank."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ckpttools.errors import MismatchError, damaged
from ckpttools.formats.tree import SavedTensor
from ckpttools.layouts.zero.ranks import STALE_FIX
from ckpttools.layouts.zero.states import ModelStates, OptimizerLayout, OptimizerShard, Shapes, shapes_of
from ckpttools.storage.read_ahead import Span, reading_ahead
from ckpttools.storage.records import ReadLedger
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import Joined, LazyTensor, Shape, TensorMap, Window, cast
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.stream import peek, verify
from ckpttools.wording import listed

_SAMPLE_ELEMENTS = 1024
_SAMPLES_PER_GROUP = 128

Pieces = Sequence[tuple[Path, LazyTensor]]
"""A group's vector in order, with the file that each piece is from."""


@dataclass(frozen=True, slots=True)
class Slot:
    """Where a parameter lies in its group's vector."""

    name: str
    offset: int
    shape: Shape

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


@dataclass(frozen=True)
class FlatGroup:
    pieces: Pieces
    slots: Sequence[Slot]
    """In order of offset."""

    def tensors(self) -> TensorMap:
        vector = Joined([piece for _, piece in self.pieces])
        return {slot.name: Window(vector, slot.offset, slot.shape) for slot in self.slots}

    def disagreements(
        self, module: TensorMap, ledger: ReadLedger | None = None, *, is_sparing: bool = False
    ) -> dict[Path, str]:
        """Return the files whose master weights do not round to the module's copy, each with one parameter."""
        masters, ends = self.tensors(), [slot.end for slot in self.slots]
        starts = [0, *accumulate(piece.numel for _, piece in self.pieces)]
        count = max(3, 0 if is_sparing else _SAMPLES_PER_GROUP // len(self.pieces))

        def samples_of(number: int) -> Iterator[tuple[str, int, int]]:
            for first, last in _samples(starts[number], starts[number + 1] - starts[number], count):
                index = bisect_right(ends, first)
                while index < len(ends) and (slot := self.slots[index]).offset < last:
                    begin, end = max(first, slot.offset) - slot.offset, min(last, slot.end) - slot.offset
                    if slot.name in module:
                        yield slot.name, begin, end - begin
                    index += 1

        def spans_of(sample: tuple[str, int, int]) -> Iterator[Span]:
            master, copy = masters[sample[0]], module[sample[0]]
            for tensor in (master, copy) if master.shape == copy.shape and sample[2] else ():
                yield from tensor.spans(*sample[1:])

        def first_disagreement(number: int) -> str | None:
            for name, begin, length in reading_ahead(samples_of(number), spans_of):
                if not rounds_to(masters[name], module[name], begin, length):
                    rounds_to(masters[name], module[name], begin, length, ledger)
                    return name
            return None

        names = read_each(range(len(self.pieces)), first_disagreement)
        return {path: name for (path, _), name in zip(self.pieces, names, strict=True) if name is not None}


def pieces_of(shards: Sequence[OptimizerShard], group: int) -> Pieces:
    """Return a group's pieces in order. Early stage 1 has several per rank: every rank's first, then every second."""
    by_rank = [[(shard.path, piece) for piece in shard.masters[group]] for shard in shards]
    pieces = [piece for interval in zip_longest(*by_rank) for piece in interval if piece is not None]
    for path, piece in pieces:
        if piece.dtype is not pieces[0][1].dtype:
            message = f"{path} holds {piece.dtype} master weights, but {pieces[0][0].name} holds {pieces[0][1].dtype}."
            raise MismatchError("stale_shard", message, "Copy the right file into place.", path)
    return pieces


def flat_groups(model: ModelStates, shards: Sequence[OptimizerShard], layout: OptimizerLayout) -> list[FlatGroup]:
    vectors = [pieces_of(shards, group) for group in range(len(shards[0].masters))]
    shapes = model.entries.get("param_shapes") or layout.param_shapes
    if not isinstance(shapes, list):
        # Before 0.5.4 the list of shapes is absent, or in another order than the vectors.
        return groups_from_views(vectors, model, slack=2 * len(shards))
    if len(shapes) != len(vectors):
        message = f"{model.path} lists {len(shapes)} parameter groups, but {shards[0].path.name} has {len(vectors)}."
        raise MismatchError("stale_shard", message, "Copy the right file into place.", model.path)
    return [
        group_from_shapes(pieces, shapes_of(shapes[index], model.path), paddings_of(layout, index), model.path)
        for index, pieces in enumerate(vectors)
    ]


def paddings_of(layout: OptimizerLayout, group: int) -> Any:
    paddings = layout.alignment_paddings
    return paddings[group] if isinstance(paddings, list) and group < len(paddings) else None


def slots_from_shapes(shapes: Shapes, paddings: Any, model_path: Path) -> list[Slot]:
    """Place the parameters in a row. `paddings` gives the gap after each under `parameter_alignment`."""
    paddings = paddings or [0] * len(shapes)
    if not isinstance(paddings, list) or len(paddings) != len(shapes) or any(type(p) is not int for p in paddings):
        raise damaged(model_path, "lists other parameters than the alignment paddings in the optimizer files")
    slots, offset = [], 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        slots.append(Slot(name, offset, shape))
        offset = slots[-1].end + padding
    return slots


def group_from_shapes(pieces: Pieces, shapes: Shapes, paddings: Any, model_path: Path) -> FlatGroup:
    slots = slots_from_shapes(shapes, paddings, model_path)
    needed = slots[-1].end if slots else 0
    lengths = [piece.numel for _, piece in pieces]
    # Releases differ in how much of the end padding they save.
    if not needed <= sum(lengths) < needed + 2 * len(pieces):
        share = -(-needed // len(pieces))
        culprit = max(pieces, key=lambda item: abs(item[1].numel - share))[0]
        raise MismatchError(
            "stale_shard",
            f"{culprit} does not fit {model_path.name}: the ranks hold {sum(lengths):,} elements "
            f"of a group whose parameters need {needed:,}.",
            "One of them is from another model. Copy the right file into place, or use another checkpoint.",
            culprit,
        )
    return FlatGroup(pieces, slots)


def groups_from_views(vectors: Sequence[Pieces], model: ModelStates, slack: int) -> list[FlatGroup]:
    """Find the slots from the module, whose trained tensors are views of one buffer per group at the same offsets."""
    buffers: dict[object, list[Slot]] = {}
    for tensor, name in {tensor: name for name, tensor in reversed(model.module.items())}.items():
        if isinstance(tensor, SavedTensor) and tensor.dtype.is_float and tensor.is_contiguous and tensor.numel:
            buffers.setdefault(tensor.storage, []).append(Slot(name, tensor.offset, tensor.shape))
    unused = [sorted(slots, key=lambda slot: slot.offset) for slots in reversed(buffers.values())]
    groups = []
    for pieces in vectors:
        if not (length := sum(piece.numel for _, piece in pieces)):
            continue
        fitting = [FlatGroup(pieces, s) for s in unused if 0 <= length - max(slot.end for slot in s) <= slack]
        if not fitting:
            raise MismatchError(
                "stale_shard",
                f"No buffer in {model.path} has the {length:,} elements of a group in {pieces[0][0].name}.",
                "One of them is from another model. Copy the right file into place, or use another checkpoint.",
                model.path,
            )
        groups.append(min(fitting, key=lambda group: len(group.disagreements(model.module)) if fitting[1:] else 0))
        unused = [slots for slots in unused if slots is not groups[-1].slots]
    return groups


def require_agreement(
    groups: Sequence[FlatGroup], module: TensorMap, model_path: Path, *, is_sparing: bool = False
) -> None:
    """Raise unless the master weights round to their copies in the module, as those of one save do."""
    ledger = ReadLedger()
    found = {
        path: name
        for group in groups
        for path, name in group.disagreements(module, ledger, is_sparing=is_sparing).items()
    }
    if not found:
        return
    # A flipped bit looks the same from here, and its cure is another.
    verify(ledger)
    path, name = next(iter(found.items()))
    if found.keys() == {file for group in groups for file, piece in group.pieces if piece.numel}:
        path = model_path
        message = f"{path} is from another save than the master weights: they disagree on {name!r} and every rank."
    else:
        also = f" So is {listed(other.name for other in list(found)[1:])}." if len(found) > 1 else ""
        message = f"{path} is from another save than {model_path.name}: they disagree on {name!r}.{also}"
    raise MismatchError("stale_shard", message, STALE_FIX, path)


def _samples(start: int, length: int, count: int) -> Iterator[tuple[int, int]]:
    if length <= count * _SAMPLE_ELEMENTS:
        yield start, start + length
        return
    for index in range(count):
        first = start + index * (length - _SAMPLE_ELEMENTS) // (count - 1)
        yield first, first + _SAMPLE_ELEMENTS


def rounds_to(master: LazyTensor, copy: LazyTensor, start: int, count: int, ledger: ReadLedger | None = None) -> bool:
    if master.shape != copy.shape or not copy.dtype.is_float:
        return False
    rounded, saved = (peek(cast(t, FLOAT32), start, count, ledger) for t in (cast(master, copy.dtype), copy))
    return bool(np.array_equal(rounded, saved, equal_nan=True))
