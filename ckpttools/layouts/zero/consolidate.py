"""The data-parallel ranks of one model-parallel rank, as one state dict."""

from __future__ import annotations

from dataclasses import dataclass

from ckpttools.errors import NotFoundError
from ckpttools.layouts.zero.files import RankFiles
from ckpttools.layouts.zero.flat_groups import FlatGroup, flat_groups, require_agreement
from ckpttools.layouts.zero.ranks import read_ranks, require_one_save
from ckpttools.layouts.zero.stage0 import stage0_masters
from ckpttools.layouts.zero.stage3 import frozen_parameters, stage3_masters
from ckpttools.layouts.zero.state_dict import StateDict, assemble
from ckpttools.layouts.zero.states import (
    ModelStates,
    OptimizerLayout,
    OptimizerShard,
    Partitioning,
    read_model_states,
)
from ckpttools.log import Log
from ckpttools.storage.address import Url
from ckpttools.tensors.lazy import TensorMap


@dataclass
class Reading:
    """How a checkpoint is being read, and what has been learnt on the way."""

    exclude_frozen: bool
    trust_shards: bool
    log: Log
    quick: bool = False
    stage: int = 0
    data_ranks: int = 1
    has_crcs: bool = True


def first_model_file(files: RankFiles) -> ModelStates:
    if 0 not in files.model:
        path = files.model_path(0, stage3=bool(files.model))
        raise NotFoundError(
            "missing_rank",
            f"{path} is missing. It holds the names and shapes of the parameters.",
            "Copy it from the node that wrote it, or use an earlier checkpoint.",
            path,
        )
    return read_model_states(files.folder.file(files.model[0].name))


def is_unsharded(files: RankFiles, model: ModelStates) -> bool:
    """Return True for stage 0. Optimizer files that are merely lost must not pass for it."""
    is_stage0 = not model.config("zero_optimization", "stage") and not model.entries.get("param_shapes")
    says_so = model.entries.get("optimizer") is not None or ("ds_config" in model.entries and is_stage0)
    return says_so and not files.optimizer


def consolidate(files: RankFiles, model: ModelStates, reading: Reading) -> StateDict:
    reading.has_crcs &= model.has_crcs
    if is_unsharded(files, model):
        reading.data_ranks = model.count("dp_world_size") or 1
        masters = stage0_masters(model, reading.log, trust=reading.trust_shards)
        return assemble(model, masters, None, reading.log)
    shards, layout = checked_ranks(files, model, reading)
    if shards[0].partitioning is not Partitioning.BY_PARAMETER:
        return assemble(model, checked_masters(flat_groups(model, shards, layout), model, reading), None, reading.log)
    masters, frozen = stage3_masters(model, shards, layout, files.folder), {}
    if not reading.exclude_frozen:
        frozen = frozen_parameters(model, files, len(shards), reading.log, trust=reading.trust_shards)
    return assemble(model, masters, frozen, reading.log)


def checked_ranks(
    files: RankFiles, model: ModelStates, reading: Reading
) -> tuple[list[OptimizerShard], OptimizerLayout]:
    shards, layout = read_ranks(files, model)
    if not reading.trust_shards:
        require_one_save({shard.path: shard.progress for shard in shards})
    configured = model.config("zero_optimization", "stage")
    reading.stage = layout.stage or (configured if type(configured) is int else 0)
    reading.data_ranks = len(shards)
    reading.has_crcs &= all(shard.has_crcs for shard in shards)
    return shards, layout


def checked_masters(groups: list[FlatGroup], model: ModelStates, reading: Reading) -> TensorMap:
    if not reading.trust_shards:
        require_agreement(groups, model.module, model.path, is_sparing=reading.quick and isinstance(model.path, Url))
    return {name: tensor for group in groups for name, tensor in group.tensors().items()}
