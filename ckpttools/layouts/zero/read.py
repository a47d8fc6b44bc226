"""A DeepSpeed checkpoint as one state dict of lazy tensors."""

from __future__ import annotations

from collections import Counter

from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.zero.consolidate import Reading, consolidate, first_model_file
from ckpttools.layouts.zero.experts import merge_experts
from ckpttools.layouts.zero.files import TagFiles, list_tag
from ckpttools.layouts.zero.locate import Located
from ckpttools.layouts.zero.pipeline import merge_stages
from ckpttools.layouts.zero.ranks import require_one_save
from ckpttools.layouts.zero.state_dict import StateDict
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.layouts.zero.tensor_parallel import merge_slices, unrecorded_split
from ckpttools.storage.hub import with_own_name
from ckpttools.wording import counted, listed


def read_zero(located: Located, *, exclude_frozen: bool = False, trust_shards: bool = False) -> Checkpoint:
    """Reads metadata, and unless `trust_shards`, enough samples to show that the shards are from one save."""
    files = list_tag(located.tag_folder)
    models = model_files(files, trust_shards=trust_shards)
    model, reading = models[0], Reading(exclude_frozen, trust_shards)
    parallelism, state = _merge(files, models, reading)
    tensors = {name: t for name, t in state.tensors.items() if not (exclude_frozen and name in state.frozen)}
    if exclude_frozen and not state.frozen and (model.buffer_names is None or not reading.stage):
        reading.warnings.append("This checkpoint does not mark frozen parameters, so none were excluded.")
    if not reading.has_crcs:
        reading.warnings.append("These files hold no checksums, so damage inside a tensor would go unnoticed.")
    details: dict[str, object] = {
        "tag": with_own_name(located.tag_folder).name,
        "step": model.count("global_steps"),
        "stage": reading.stage,
        "world_size": reading.data_ranks * len(models),
        "parallelism": parallelism,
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
        list(dict.fromkeys(reading.warnings)),
        None if exclude_frozen else _absent_frozen_warning(model, state, reading.stage),
    )


def model_files(files: TagFiles, *, trust_shards: bool) -> list[ModelStates]:
    """The first model file of each model-parallel rank."""
    first = first_model_file(files.of_mp_rank(0))
    count = max(first.count("mp_world_size") or 1, max(files.mp_ranks) + 1)
    models = [first, *(first_model_file(files.of_mp_rank(rank)) for rank in range(1, count))]
    if not trust_shards:
        require_one_save({model.path: {"step": model.count("global_steps")} for model in models})
    return models


def has_experts(files: TagFiles, model: ModelStates) -> bool:
    return bool(files.experts or model.entries.get("num_experts") or model.entries.get("ds_autoep_layers"))


def _merge(files: TagFiles, models: list[ModelStates], reading: Reading) -> tuple[str | None, StateDict]:
    model = models[0]
    if has_experts(files, model):
        return "expert", merge_experts(files, model, reading)
    if files.layers or model.entries["module"] is None:
        degrees = mapping_of(model.entries.get("checkpoint_parallel_dimensions"))
        if degrees.get("tp_degree", 1) != 1 or any(part for _, part in files.layers):
            raise unrecorded_split(files, "its pipeline layers are saved in slices, with no axis given")
        return "pipeline", merge_stages(files, models, reading)
    if len(models) > 1:
        return "tensor", merge_slices(files, models, reading)
    return None, consolidate(files.of_mp_rank(0), model, reading)


def _absent_frozen_warning(model: ModelStates, state: StateDict, stage: int) -> str | None:
    if state.lost:
        return (
            f"No file holds the values of {counted(len(state.lost), 'untrained parameter')}, so the output lacks "
            f"{listed(state.lost, 20)}. Take them from the model that the training started from."
        )
    if stage >= 2 and model.entries.get("frozen_param_shapes", {}) is None:
        return (
            "The checkpoint was saved with exclude_frozen_parameters. "
            "Any frozen weights must come from the model that the training started from."
        )
    return None


def _precision(model: ModelStates) -> str | None:
    if model.is_half_precision:
        return model.half_precision
    dtypes = Counter(tensor.dtype.name for tensor in model.module.values() if tensor.dtype.is_float)
    return dtypes.most_common(1)[0][0] if dtypes else None
