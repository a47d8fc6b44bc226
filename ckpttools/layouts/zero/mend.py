"""Mending a DeepSpeed tag folder. Below stage 3 the module and the master weights can stand in for each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError, StorageError, damaged
from ckpttools.formats.salvage import RepairPlan, TensorOutcome, mended_tree, outcomes
from ckpttools.formats.survey import Survey
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.layout import Mending, ReadOptions, Weights
from ckpttools.layouts.mending import add_mended, surveyed
from ckpttools.layouts.zero.files import RankFiles, TagFiles, list_tag
from ckpttools.layouts.zero.flat_groups import FlatGroup, Slot, slots_from_shapes
from ckpttools.layouts.zero.flat_ranks import WholeGroup, flat_rank_tree, flat_vector, share_length
from ckpttools.layouts.zero.read import read_zero
from ckpttools.layouts.zero.states import ModelStates, Partitioning, model_states_in, read_model_states, shapes_of
from ckpttools.log import Log
from ckpttools.models.model import Model, Origin, Role
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import LazyTensor, TensorMap, cast
from ckpttools.tensors.strided import zeros

_MASTERS = Partitioning.BY_GROUP.value
_MODULE_COPY = "the half-precision module"


@dataclass
class _FlatCheckpoint:
    """Stage 1 or 2 on one model-parallel rank, with whatever is left of each file."""

    model: ModelStates
    model_survey: Survey
    paths: list[Path]
    trees: list[dict[Any, Any] | None]
    """By rank; lost tensors are gone from them."""
    slots: list[list[Slot]]

    def piece(self, rank: int, group: int) -> LazyTensor | None:
        pieces = mapping_of(mapping_of(self.trees[rank]).get("optimizer_state_dict")).get(_MASTERS)
        piece = pieces[group] if isinstance(pieces, list) and len(pieces) == len(self.slots) else None
        start, end = self.bounds(rank, group)
        share = share_length(self.slots[group][-1].end, len(self.paths))
        return piece if isinstance(piece, LazyTensor) and piece.numel in (end - start, share) else None

    def bounds(self, rank: int, group: int) -> tuple[int, int]:
        length = self.slots[group][-1].end
        share = share_length(length, len(self.paths))
        return min(length, rank * share), min(length, (rank + 1) * share)

    def names_in(self, rank: int, group: int) -> list[str]:
        start, end = self.bounds(rank, group)
        return [slot.name for slot in self.slots[group] if slot.offset < end and start < slot.end]

    def group(self, index: int) -> FlatGroup:
        """Return one parameter group. Zeros hold the place of lost pieces, and may not be used."""
        pieces = []
        for rank, path in enumerate(self.paths):
            (start, end), piece = self.bounds(rank, index), self.piece(rank, index)
            pieces.append((path, zeros(FLOAT32, end - start) if piece is None else cast(piece, FLOAT32)))
        return FlatGroup(pieces, self.slots[index])


def mend_tag(files: TagFiles, mending: Mending) -> bool:
    """Plan the shards. Returns True if every weight is accounted for."""
    plan, surveys = mending.plan, {path: surveyed(path, mending) for path in files.shards}
    planned: set[Path] = set()
    for ranks in files.mp_ranks.values() if not files.experts else ():
        if flat := _as_flat_checkpoint(ranks, surveys):
            planned |= _mend_flat(flat, surveys, mending)
    for path, survey in surveys.items():
        if survey is None and path not in planned:
            plan.lost_files.append(path)
        elif survey is not None and path not in planned:
            add_mended(survey, mending)
    lost = [outcome for outcome in plan.tensors if outcome.status == "lost" and outcome.file.parent == files.path]
    return not any(path.parent == files.path for path in plan.lost_files) and all(t.is_optimizer_state for t in lost)


def surviving_weights(weights: Weights, plan: RepairPlan) -> Model:
    """Return the master weights or, where they are damaged, the module that stages 1 and 2 save beside them."""
    harmed = {outcome.file for outcome in plan.tensors if outcome.detail and not outcome.is_optimizer_state}
    harmed = {path for path in (*harmed, *plan.lost_files) if path.parent == weights.path}
    if not harmed:
        return read_zero(weights, ReadOptions(), Log())
    files = list_tag(weights)
    module_file = files.of_mp_rank(0).model_path(0, stage3=False)
    if module_file in harmed or module_file.name.startswith("zero") or len(files.mp_ranks) > 1 or files.experts:
        raise damaged(min(harmed), "is damaged too")
    model = read_model_states(files.folder.file(module_file.name))
    roles = dict.fromkeys(model.frozen_shapes, Role.FROZEN) | dict.fromkeys(model.buffer_names or (), Role.BUFFER)
    return Model(model.module, Origin("zero", weights.path, (), details={"precision": model.half_precision}), roles)


def _as_flat_checkpoint(files: RankFiles, surveys: dict[Path, Survey | None]) -> _FlatCheckpoint | None:
    if (survey := surveys.get(files.model_path(0, stage3=False))) is None:
        return None
    trees = {rank: mended_tree(s, {}) for rank, path in files.optimizer.items() if (s := surveys[path]) is not None}
    state = mapping_of(mapping_of(next(iter(trees.values()), None)).get("optimizer_state_dict"))
    try:
        model = model_states_in(survey.tree, survey.file.path, has_crcs=True)
        listing, world_size = model.entries.get("param_shapes"), model.count("dp_world_size")
        if not (
            isinstance(listing, list) and all(listing) and world_size and model.module and "group_paddings" in state
        ):
            return None
        paddings = state.get("param_alignment_paddings") or [None] * len(listing)
        slots = [
            slots_from_shapes(shapes_of(shapes, model.path), padding, model.path)
            for shapes, padding in zip(listing, paddings, strict=True)
        ]
    except StorageError:
        raise
    except (CkptError, ValueError):
        return None
    if any(slot.name not in model.module for group in slots for slot in group):
        return None
    paths = [files.optimizer_path(rank, bf16=model.is_bf16) for rank in range(world_size)]
    return _FlatCheckpoint(model, survey, paths, [trees.get(rank) for rank in range(world_size)], slots)


def _mend_flat(flat: _FlatCheckpoint, surveys: dict[Path, Survey | None], mending: Mending) -> set[Path]:
    """Fill the gaps of the module and of the master weights from each other. Returns the files that it planned."""
    plan, survey = mending.plan, flat.model_survey
    module = {name: t for name, t in flat.model.module.items() if not survey.why_lost(survey.tensors[f"module.{name}"])}
    stale = _drop_stale_ranks(flat, module)
    ranks, groups = range(len(flat.paths)), range(len(flat.slots))
    gaps = {rank: lost for rank in ranks if (lost := [g for g in groups if flat.piece(rank, g) is None])}
    inexact = {name for rank, lost in gaps.items() for group in lost for name in flat.names_in(rank, group)}
    masters = {name: t for g in groups for name, t in flat.group(g).tensors().items() if name not in inexact}
    refills = {f"module.{n}": cast(t, flat.model.module[n].dtype) for n, t in masters.items() if n not in module}
    if not inexact <= module.keys():
        return set()
    tied = {survey.tensors[name]: tensor for name, tensor in refills.items()}
    add_mended(survey, mending, {n: tied[t] for n, t in survey.tensors.items() if t in tied}, "the master weights")
    if refills:
        plan.actions.append(f"Refilled the module in {survey.file.path} from the master weights.")
    template = next(tree for tree in flat.trees if tree is not None)
    best = {name: cast(tensor, FLOAT32) for name, tensor in module.items() if tensor.dtype.is_float} | masters
    for rank, lost in gaps.items():
        path = flat.paths[rank]
        tree = _rebuilt(flat, template, best, rank, lost)
        plan.files[mending.root.name_of(path)] = plan_torch_file(tree, keep_views=True)
        why = "is from another save" if path in stale else "has lost master weights" if flat.trees[rank] else "is lost"
        plan.actions.append(f"{path} {why}; took its weights from {_MODULE_COPY}.")
        plan.tensors += _rank_outcomes(flat, rank, lost, surveys.get(path))
    return {survey.file.path, *(flat.paths[rank] for rank in gaps)}


def _drop_stale_ranks(flat: _FlatCheckpoint, module: TensorMap) -> set[Path]:
    """Drop the ranks that disagree with the module, unless all do: then it is the module that is stale."""
    stale = set()
    for group in range(len(flat.slots)):
        real = {path for rank, path in enumerate(flat.paths) if flat.piece(rank, group) is not None}
        stale |= real & flat.group(group).disagreements(module).keys()
    if all(path in stale or tree is None for path, tree in zip(flat.paths, flat.trees, strict=True)):
        return set()
    flat.trees = [None if path in stale else tree for path, tree in zip(flat.paths, flat.trees, strict=True)]
    return stale


def _rebuilt(flat: _FlatCheckpoint, template: dict[Any, Any], best: TensorMap, rank: int, lost: Sequence[int]) -> Any:
    """Return a rank's tree with its lost weights put back. Lost moments are left out, for the optimizer to restart."""
    groups = [WholeGroup(slots, flat_vector(slots, best), {}, {}) for slots in flat.slots]
    fresh = flat_rank_tree(template, groups, rank, len(flat.paths))
    if (own := flat.trees[rank]) is None:
        return fresh
    pieces = fresh["optimizer_state_dict"][_MASTERS]
    kept = [piece if group in lost else flat.piece(rank, group) for group, piece in enumerate(pieces)]
    return own | {"optimizer_state_dict": own["optimizer_state_dict"] | {_MASTERS: kept}}


def _rank_outcomes(flat: _FlatCheckpoint, rank: int, lost: Sequence[int], survey: Survey | None) -> list[TensorOutcome]:
    path = flat.paths[rank]
    found = [
        TensorOutcome(path, name, "exact" if is_fp32 else "reduced_precision", f"this rank's part is from {source}")
        for group in lost
        for name in flat.names_in(rank, group)
        for is_fp32 in [flat.model.module[name].dtype is FLOAT32]
        for source in ["the module" if is_fp32 else _MODULE_COPY]
    ]
    if survey is not None and flat.trees[rank] is not None:
        replaced = {f"optimizer_state_dict.{_MASTERS}.{group}" for group in lost}
        return found + [outcome for outcome in outcomes(survey, {}) if outcome.name not in replaced]
    why = "the optimizer will start it afresh"
    return [*found, TensorOutcome(path, "optimizer_state_dict.base_optimizer_state.state.*", "lost", why)]
