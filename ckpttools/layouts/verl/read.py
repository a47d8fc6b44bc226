"""The model files of all ranks as one state dict."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError, DamagedError, MismatchError, damaged
from ckpttools.fixes import UseOption
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.distributed import piece_of
from ckpttools.formats.flatten import tensors_within
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.pieces import Form, Pieces, PieceTable
from ckpttools.layouts.verl.files import RankFiles, require_own_name
from ckpttools.log import Log
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.stream import peek, to_array
from ckpttools.wording import listed

_SAMPLE_ELEMENTS = 1 << 10
_COPY_AGAIN = "Copy the right file into place, or use another checkpoint."


@dataclass(frozen=True)
class Outline:
    """What every rank of one save says alike."""

    names: tuple[str, ...]
    plain: frozenset[str]
    """The tensors that each rank holds whole, such as buffers."""
    others: tuple[str, ...]
    """The entries that are no tensors."""
    fewest_ranks: int
    """That share any one tensor."""


class Ranks:
    """Digests model files, and joins what they hold."""

    def __init__(self) -> None:
        self.table = PieceTable()
        self._outlines: dict[Outline, Outline] = {}
        self.outline_of: dict[Pieces, Outline] = {}

    def digest(self, file: SourceFile, tree: Any, is_lost: Callable[[LazyTensor], object] | None = None) -> Pieces:
        entries = mapping_of(tree)
        if not entries or not all(isinstance(name, str) for name in entries):
            raise damaged(file.path, "holds no state dict")
        found = {name: piece for name, value in entries.items() if (piece := piece_of(value, name, file.path))}
        others = tuple(name for name in entries if name not in found)
        if nested := [name for name in others if next(tensors_within(entries[name], name), None)]:
            raise damaged(file.path, f"holds no flat state dict: there are more tensors under {listed(nested, 3)}")
        plain = frozenset(name for name, piece in found.items() if not piece.ranks)
        fewest = min((piece.ranks for piece in found.values() if piece.ranks), default=0)
        outline = Outline(tuple(found), plain, others, fewest)
        held = {
            name: (piece.box, piece.tensor)
            for name, piece in found.items()
            if piece.tensor is not None and not (is_lost and is_lost(piece.tensor))
        }
        pieces = self.table.digest(file, held)
        self.outline_of[pieces] = self._outlines.setdefault(outline, outline)
        return pieces


def read_ranks(files: RankFiles, log: Log, *, trust: bool) -> TensorMap:
    """Join the ranks. One that is missing or cut short is done without, if others repeat it."""
    ranks, absent = Ranks(), files.absent("model")

    def read(path: Path) -> Pieces | CkptError:
        try:
            saved = read_torch_file(files.folder.file(path.name))
            require_own_name(path, saved.saved_as)
            return ranks.digest(saved.file, saved.tree)
        except (DamagedError, MismatchError) as error:
            return error

    results = read_each([path for path in files.paths("model") if path.name in files.folder], read)
    sound = [result for result in results if isinstance(result, Pieces)]
    failures = [files.missing(absent)] if absent else []
    failures += [result for result in results if isinstance(result, CkptError)]
    if not sound:
        raise failures[0]
    outline = _common_outline(ranks, sound)
    # Without a mesh over all ranks, nothing shows that a lost rank only repeated another.
    if failures and outline.fewest_ranks != files.world_size:
        raise failures[0]
    tensors = _join(ranks.table, outline, sound, failures)
    if not trust:
        _compare_copies(ranks.table, outline, sound, log)
    for failure in failures:
        message = f"{failure.message} Other ranks repeat those weights, so the model is whole."
        log.warn(message, code=failure.code, path=failure.path)
    if outline.others:
        log.warn(f"Left out, as they are not tensors: {listed(outline.others)}.")
    return tensors


def _common_outline(ranks: Ranks, sound: Sequence[Pieces]) -> Outline:
    fullest = max(sound, key=lambda pieces: len(ranks.outline_of[pieces].names))
    outline = ranks.outline_of[fullest]
    for pieces in (pieces for pieces in sound if ranks.outline_of[pieces] is not outline):
        own, path = ranks.outline_of[pieces], pieces.file.path
        if odd := sorted({*outline.names} ^ {*own.names} or outline.plain ^ own.plain):
            message = f"{path} and {fullest.file.path.name} do not hold the same tensors: {listed(odd, 3)}."
            raise MismatchError("stale_shard", message, _COPY_AGAIN, path)
    return outline


def _join(table: PieceTable, outline: Outline, sound: Sequence[Pieces], failures: Sequence[CkptError]) -> TensorMap:
    tensors: TensorMap = {}
    by_first_place: dict[object, list[str]] = {}
    for name in outline.names:
        holders = table.copies(name, sound)
        try:
            tensors[name] = table.joined(name, _whole_shape(name, holders), holders)
        except ValueError as error:
            if failures:
                raise failures[0] from None
            path = sound[0].file.path.parent
            message = f"The ranks in {path} do not make up {name!r}: {error}. They are from several saves."
            raise MismatchError("stale_shard", message, _COPY_AGAIN, path) from error
        owners = [group[0] for group in holders.values()]
        rivals = by_first_place.setdefault((owners[0], owners[0].place(name)), [])
        tied = next((other for other in rivals if all(_is_tied(owner, name, other) for owner in owners)), None)
        tensors[name] = tensors[tied or name]
        rivals.append(name)
    return tensors


def _is_tied(pieces: Pieces, name: str, other: str) -> bool:
    if (form := pieces.form(name)) is None or form != pieces.form(other):
        return False
    return 0 in form.box.sizes or pieces.place(name) == pieces.place(other)


def _whole_shape(name: str, holders: dict[Form, list[Pieces]]) -> tuple[int, ...]:
    if not holders:
        raise ValueError("none has a part of it")
    (first, owners), *rest = holders.items()
    for form, (odd, *_) in rest:
        if (form.dtype, form.box.whole) != (first.dtype, first.box.whole):
            message = (
                f"{odd.file.path} holds {name!r} as {form.dtype} {list(form.box.whole)}, "
                f"but {owners[0].file.path.name} as {first.dtype} {list(first.box.whole)}."
            )
            raise MismatchError("stale_shard", message, _COPY_AGAIN, odd.file.path)
    return first.box.whole


def _compare_copies(table: PieceTable, outline: Outline, sound: Sequence[Pieces], log: Log) -> None:
    """Raise if two ranks have different values for one piece. A buffer may differ, as BatchNorm's do."""
    buffers = []
    for name in outline.names:
        for form, (first, *rest) in table.copies(name, sound).items():
            others = rest if math.prod(form.box.sizes) else ()
            if (odd := next((other for other in others if not _is_same(first, other, name)), None)) is None:
                continue
            if name in outline.plain and len(form.box.sizes) < 2 and not name.endswith((".weight", ".bias")):
                buffers.append(name)
                continue
            for pieces in (first, odd):  # Damage is the better explanation, if a CRC shows any.
                to_array(pieces.tensor(name))
            message = f"{odd.file.path} and {first.file.path.name} hold different values for the same part of {name!r}."
            fix = (
                "They are from different saves, or the model is also split in a way that they do not record.",
                UseOption("If the first rank's values are right, pass {}.", "trust_shards"),
            )
            raise MismatchError("stale_shard", message, fix, odd.file.path)
    if buffers:
        log.warn(f"The ranks hold different values of {listed(buffers, 3)}; the first rank's are used.")


def _is_same(first: Pieces, second: Pieces, name: str) -> bool:
    if None not in (sums := (first.checksum(name), second.checksum(name))):
        return sums[0] == sums[1]
    one, other = first.tensor(name), second.tensor(name)
    count = min(one.numel, _SAMPLE_ELEMENTS)
    return peek(one, 0, count).tobytes() == peek(other, 0, count).tobytes()
