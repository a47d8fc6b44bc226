"""What DCP's `HuggingFaceStorageWriter` leaves when it does not consolidate: safetensors files for each rank.

They have no index, and record neither the number of ranks nor any tensor's whole shape.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools.errors import CkptError, DamagedError, MismatchError, NotFoundError, UnsupportedError
from ckpttools.fixes import Fix, UseOption
from ckpttools.formats.detect import detect_format
from ckpttools.formats.distributed import Box
from ckpttools.formats.plan import plan_copy
from ckpttools.formats.safetensors import plan_safetensors, read_safetensors_header
from ckpttools.formats.salvage import TensorOutcome
from ckpttools.formats.survey import Survey
from ckpttools.layouts.dcp.safetensors_chunks import SHARDING_INFO, corners_in, read_pieces, sharding_metadata
from ckpttools.layouts.hf import MODEL
from ckpttools.layouts.layout import Layout, Mending, ReadOptions, Weights
from ckpttools.layouts.mending import surveyed
from ckpttools.layouts.pieces import Pieces, PieceTable
from ckpttools.layouts.second_copy import SecondCopy
from ckpttools.log import Log
from ckpttools.models.fit import misfits
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model, Origin
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import listed, natural_order

_SHARD = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")
_INNER_FOLDER = "sharded"
_GATHER = "Gather every node's files, or use an earlier checkpoint."


@dataclass(frozen=True)
class _ShardWeights(Weights):
    named_file: Path | None = None


class _SafetensorsShards(Layout):
    name = "dcp-safetensors"
    title = "per-rank safetensors"
    is_training_state = True

    def owns(self, name: str) -> bool:
        return bool(_SHARD.fullmatch(name))

    def find(self, folder: Folder) -> list[Weights]:
        # torch and torchtitan put them one level below the folder that consolidation would fill.
        inner = [folder.child(_INNER_FOLDER)] if folder.has_folder(_INNER_FOLDER) else []
        for holder in (folder, *inner):
            if files := tuple(holder.path / name for name in holder.file_names if self.owns(name)):
                is_inner = holder.name == _INNER_FOLDER and "config.json" not in holder
                return [_ShardWeights(self, holder.path, holder, files, holder.parent if is_inner else holder)]
        return []

    def at(self, file: SourceFile) -> Weights | None:
        if self.owns(file.path.name):
            found = self.find(folder_of(file))[0]
            assert isinstance(found, _ShardWeights)
            return replace(found, named_file=file.path)
        _refuse_renamed_piece(file)
        return None

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        if isinstance(weights, _ShardWeights) and weights.named_file and weights.files[1:]:
            log.note(f"{weights.named_file} is one rank's part, so all ranks beside it are read.")
        table, numbers = PieceTable(), _numbers(weights)
        files = read_each(weights.files, lambda path: read_pieces(weights.folder.file(path.name), table))
        ranks = max(rank for rank, _, _ in numbers)
        absent, is_certain = _absent(weights, table, files)
        if absent and is_certain:
            raise _missing(absent, _GATHER)
        tensors = _joined(table, files, absent)
        details = {"world_size": ranks}
        origin = Origin(self.name, weights.path, weights.files, weights.home, details, "FSDP", must_fit=True)
        model = Model(tensors, origin)
        if absent and not options.trust_shards and not _is_plausible(numbers):
            raise _missing(absent, (_GATHER, UseOption("If they had nothing to save, pass {}.", "trust_shards")))
        if sign := next(_signs_of_lost_rank(model, weights), None):
            message = f"{weights.path} {sign}. A last rank, from shard-{ranks + 1:05d} on, seems to be missing."
            raise NotFoundError("missing_rank", message, _GATHER, absent[0] if absent else weights.path)
        if not config_of(model):
            log.note(f"{weights.path} does not record its number of ranks, so only a config shows a lost last one.")
        return model

    def mend(self, weights: Weights, mending: Mending) -> bool:
        surveys = {path: surveyed(path, mending) for path in weights.files}
        copy = SecondCopy([weights.home or weights.folder], mending)
        if any(survey and not survey.is_sound for survey in surveys.values()):
            pieces = (piece for survey in surveys.values() if survey for piece in _boxes(survey, copy))
            copy.vouch((name, box, tensor) for name, box, tensor, is_lost in pieces if not is_lost)
        first = len(mending.plan.tensors)
        for path, survey in surveys.items():
            if survey is None:
                mending.plan.lost_files.append(path)
            else:
                _mend_file(survey, copy, mending)
        return all(surveys.values()) and all(outcome.status != "lost" for outcome in mending.plan.tensors[first:])


SAFETENSORS_SHARDS = _SafetensorsShards()


def _numbers(weights: Weights) -> list[tuple[int, ...]]:
    """Return each file's rank, its part and the number of parts, all counted from 1."""
    numbers = [tuple(map(int, match.groups())) for path in weights.files if (match := _SHARD.fullmatch(path.name))]
    if len(counts := sorted({count for _, _, count in numbers})) > 1:
        message = f"{weights.path} holds several saves, in {listed(counts)} files for each rank."
        raise MismatchError("stale_shard", message, "Move the older (see `ls -lt`) to another folder.", weights.path)
    return numbers


def _absent(weights: Weights, table: PieceTable, files: Sequence[Pieces]) -> tuple[list[Path], bool]:
    """Return the files that the names of the others call for, and whether those must have been written.

    Of replicas only one is saved, so a rank may lack a part. It cannot where tensors are cut among all ranks.
    """
    numbers = _numbers(weights)
    ranks, parts = max(rank for rank, _, _ in numbers), numbers[0][2]
    wanted = ((rank, part) for rank in range(1, ranks + 1) for part in range(1, min(parts, 1 << 10) + 1))
    names = (f"shard-{rank:05d}-model-{part:05d}-of-{parts:05d}.safetensors" for rank, part in wanted)
    absent = [weights.path / name for name in names if name not in weights.folder]
    return absent, bool(absent) and any(len(table.copies(name, files)) == ranks > 1 for name in table.names)


def _is_plausible(numbers: list[tuple[int, ...]]) -> bool:
    """Return True if every rank and every part has some file."""
    ranks, parts = ({each[column] for each in numbers} for column in (0, 1))
    return len(ranks) == max(ranks) and len(parts) == numbers[0][2]


def _missing(absent: list[Path], fix: Fix) -> CkptError:
    message = f"{absent[0].parent} lacks {listed(path.name for path in absent)}."
    return NotFoundError("missing_rank", message, fix, absent[0])


def _joined(table: PieceTable, files: Sequence[Pieces], absent: list[Path]) -> TensorMap:
    tensors = {}
    for name in sorted(table.names, key=natural_order):
        holders = table.copies(name, files)
        path = next(iter(holders.values()))[0].file.path
        try:
            if any(others for form, (_, *others) in holders.items() if 0 not in form.box.sizes):
                raise ValueError("two files hold the same part")
            boxes = [form.box for form in holders if 0 not in form.box.sizes] or [next(iter(holders)).box]
            ends = [map(int.__add__, box.corner, box.sizes) for box in boxes]
            tensors[name] = table.joined(name, tuple(map(max, zip(*ends, strict=True))), holders)
        except ValueError as error:
            if absent:
                raise _missing(absent, _GATHER) from None
            message = f"The files in {path.parent} do not make up {name!r}: {error}."
            fix = "A file is missing, or from another save. Copy them again, or use another checkpoint."
            raise MismatchError("stale_shard", message, fix, path) from error
    return tensors


def _signs_of_lost_rank(model: Model, weights: Weights) -> Iterator[str]:
    """Yield what shows that tensors are cut short. Each continues a sentence that starts with the folder."""
    tensors = model.tensors
    for name in (name for name in tensors if name.endswith("embed_tokens.weight")):
        norm = name.replace("embed_tokens", "norm")
        if norm in tensors and len(tensors[name].shape) == 2 and tensors[norm].numel < tensors[name].shape[1]:
            yield f"has {tensors[norm].numel} elements of {norm}, where {name} is {tensors[name].shape[1]} wide"
    found = misfits(tensors, config_of(model), is_adapter=False)
    yield from (misfit.problem for misfit in found if misfit.code == "config_mismatch" and misfit.is_certain)
    for joined in MODEL.find(weights.home or weights.folder):
        with suppress(DamagedError, MismatchError, NotFoundError):  # Consolidation may have been cut off.
            for name, tensor in joined.read(ReadOptions(), Log()).tensors.items():
                if name in tensors and tensors[name].numel < tensor.numel:
                    yield f"has {name} as {list(tensors[name].shape)}, but {joined.path} as {list(tensor.shape)}"


def _refuse_renamed_piece(file: SourceFile) -> None:
    corners = {}
    with suppress(DamagedError, UnsupportedError):  # Reading the file reports that.
        saved = read_safetensors_header(file) if detect_format(file) == "safetensors" else None
        corners = corners_in(saved) if saved and SHARDING_INFO in saved.metadata else {}
    if name := next((name for name, corner in corners.items() if any(corner)), None):
        message = f"{file.path} is one rank's part of a model: it holds {name!r} from {list(corners[name])} on."
        fix = "Pass a folder that has every rank's file, under the names that torch gave them."
        raise MismatchError("missing_rank", message, fix, file.path)


def _boxes(survey: Survey, copy: SecondCopy) -> Iterator[tuple[str, Box, LazyTensor, bool]]:
    """Yield each piece of a file with its place in the second copy, and whether it is lost."""
    corners = corners_in(read_safetensors_header(survey.file))
    for name, tensor in survey.tensors.items():
        yield name, Box(copy.shape_of(name), corners[name], tensor.shape), tensor, bool(survey.why_lost(tensor))


def _mend_file(survey: Survey, copy: SecondCopy, mending: Mending) -> None:
    path, plan, kept, corners = survey.file.path, mending.plan, {}, {}
    for name, box, tensor, is_lost in _boxes(survey, copy):
        outcome = TensorOutcome(path, name, "exact", "", tensor.nbytes)
        found = copy.refill(name, box, tensor.dtype, path) if is_lost else (tensor, outcome)
        plan.tensors.append(found[1] if found else TensorOutcome(path, name, "lost", survey.why_lost(tensor) or ""))
        if found:
            kept[name], corners[name] = found[0], box.corner
    if survey.is_sound:
        plan.files[mending.root.name_of(path)] = plan_copy(survey.file)
    else:
        plan.files[mending.root.name_of(path)] = plan_safetensors(kept, sharding_metadata(corners))
        plan.actions.append(f"Rebuilt {path} with {len(kept):,} of its {len(survey.tensors):,} pieces.")
