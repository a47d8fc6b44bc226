"""A DeepSpeed checkpoint as one state dict of lazy tensors."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ckpttools.errors import NotFoundError, UnsupportedError
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.zero.files import RankFiles, TagFiles, list_tag
from ckpttools.layouts.zero.flat_groups import flat_groups, require_agreement
from ckpttools.layouts.zero.locate import Located
from ckpttools.layouts.zero.ranks import read_ranks, require_one_save
from ckpttools.layouts.zero.stage0 import stage0_masters
from ckpttools.layouts.zero.stage3 import frozen_parameters, stage3_masters
from ckpttools.layouts.zero.state_dict import StateDict, assemble
from ckpttools.layouts.zero.states import ModelStates, Partitioning, read_model_states
from ckpttools.tensors.lazy import TensorMap
from ckpttools.wording import counted, listed


@dataclass(frozen=True)
class _Consolidated:
    state: StateDict
    stage: int
    world_size: int
    has_crcs: bool


def read_zero(located: Located, *, exclude_frozen: bool = False, trust_shards: bool = False) -> Checkpoint:
    """Reads metadata, and unless `trust_shards`, enough samples to show that the shards are from one save."""
    files = list_tag(located.tag_folder)
    model = _first_model_file(files.of_mp_rank(0))
    _refuse_parallel(files, model)
    warnings: list[str] = []
    result = _consolidate(files.of_mp_rank(0), model, warnings, exclude_frozen, trust_shards)
    state = result.state
    tensors = {name: t for name, t in state.tensors.items() if not (exclude_frozen and name in state.frozen)}
    if exclude_frozen and not state.frozen and (model.buffer_names is None or not result.stage):
        warnings.append("This checkpoint does not mark frozen parameters, so none were excluded.")
    if not result.has_crcs:
        warnings.append("These files hold no checksums, so damage inside a tensor would go unnoticed.")
    details: dict[str, object] = {
        "tag": located.tag_folder.resolve().name if located.tag_folder.name in ("", "..") else located.tag_folder.name,
        "step": model.count("global_steps"),
        "stage": result.stage,
        "world_size": result.world_size,
        "precision": _precision(model),
        "deepspeed_version": version if isinstance(version := model.entries.get("ds_version"), str) else None,
    }
    return Checkpoint(
        "zero",
        located.tag_folder,
        tensors,
        files.everything,
        located.folder,
        state.frozen,
        state.buffers,
        details,
        list(located.notes),
        warnings,
        None if exclude_frozen else _absent_frozen_warning(model, result),
    )


def _first_model_file(files: RankFiles) -> ModelStates:
    if 0 not in files.model:
        path = files.model_path(0, stage3=bool(files.model))
        raise NotFoundError(
            "missing_rank",
            f"{path} is missing. It holds the names and shapes of the parameters.",
            "Copy it from the node that ran rank 0, or use an earlier checkpoint.",
            path,
        )
    return read_model_states(files.model[0])


def _refuse_parallel(files: TagFiles, model: ModelStates) -> None:
    if files.experts or model.entries.get("num_experts") or model.entries.get("ds_autoep_layers"):
        kind = "an expert-parallel (MoE)"
    elif files.layers or model.entries["module"] is None:
        kind = "a pipeline-parallel"
    elif len(files.mp_ranks) > 1 or (model.count("mp_world_size") or 1) > 1:
        kind = "a tensor-parallel"
    else:
        return
    message = f"{files.folder} is {kind} checkpoint, which ckpt does not merge."
    raise UnsupportedError("unsupported", message, "Use DeepSpeed's `ds_to_universal`.", files.folder)


def _consolidate(
    files: RankFiles, model: ModelStates, warnings: list[str], exclude_frozen: bool, trust: bool
) -> _Consolidated:
    configured_stage = model.config("zero_optimization", "stage")
    is_unsharded = model.entries.get("optimizer") is not None or (
        "ds_config" in model.entries and not configured_stage and not model.entries.get("param_shapes")
    )
    if is_unsharded and not files.optimizer:
        state = assemble(model, stage0_masters(model, warnings, trust=trust), None, warnings)
        return _Consolidated(state, 0, model.count("dp_world_size") or 1, model.has_crcs)
    shards, layout = read_ranks(files, model)
    if not trust:
        require_one_save({shard.path: shard.progress for shard in shards})
    frozen: TensorMap | None = None
    if shards[0].partitioning is Partitioning.BY_PARAMETER:
        masters = stage3_masters(model, shards, layout)
        frozen = {} if exclude_frozen else frozen_parameters(model, files, len(shards), warnings, trust=trust)
    else:
        groups = flat_groups(model, shards, layout)
        if not trust:
            require_agreement(groups, model.module, model.path)
        masters = {name: tensor for group in groups for name, tensor in group.tensors().items()}
    stage = layout.stage or (configured_stage if type(configured_stage) is int else 0)
    has_crcs = model.has_crcs and all(shard.has_crcs for shard in shards)
    return _Consolidated(assemble(model, masters, frozen, warnings), stage, len(shards), has_crcs)


def _absent_frozen_warning(model: ModelStates, result: _Consolidated) -> str | None:
    if lost := result.state.lost:
        return (
            f"No file holds the values of {counted(len(lost), 'untrained parameter')}, so the output lacks "
            f"{listed(lost, 20)}. Take them from the model that the training started from."
        )
    if result.stage >= 2 and model.entries.get("frozen_param_shapes", {}) is None:
        return (
            "The checkpoint was saved with exclude_frozen_parameters. "
            "Any frozen weights must come from the model that the training started from."
        )
    return None


def _precision(model: ModelStates) -> str | None:
    if model.is_bf16 or model.config("fp16", "enabled") is True:
        return "bfloat16" if model.is_bf16 else "float16"
    dtypes = Counter(tensor.dtype.name for tensor in model.module.values() if tensor.dtype.is_float)
    return dtypes.most_common(1)[0][0] if dtypes else None
