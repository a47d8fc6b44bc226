"""A DeepSpeed checkpoint as one state dict of lazy tensors."""

from __future__ import annotations

from collections import Counter

from ckpttools.errors import UnsupportedError
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.layout import ReadOptions, Weights
from ckpttools.layouts.zero.consolidate import Reading, consolidate, first_model_file
from ckpttools.layouts.zero.experts import merge_experts
from ckpttools.layouts.zero.files import TagFiles, list_tag
from ckpttools.layouts.zero.megatron import is_megatron, read_megatron
from ckpttools.layouts.zero.nvme import SWAP_FOLDER, swap_files
from ckpttools.layouts.zero.pipeline import merge_stages
from ckpttools.layouts.zero.ranks import require_one_save
from ckpttools.layouts.zero.state_dict import StateDict
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.layouts.zero.tensor_parallel import merge_slices, unrecorded_split
from ckpttools.layouts.zero.universal import is_universal, master_path, read_universal, trained_shapes
from ckpttools.log import Log
from ckpttools.models.model import Model, Origin, Role
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import counted, listed


def read_zero(weights: Weights, options: ReadOptions, log: Log) -> Model:
    """Read the metadata and, unless the shards are trusted, enough samples to show that they are from one save."""
    files = list_tag(weights)
    models = model_files(files, trust_shards=options.trust_shards)
    model, reading = models[0], Reading(options.exclude_frozen, options.trust_shards, log, options.quick)
    if is_megatron(files, model) and not (has_experts(files, model) or is_universal(files)):
        state, native = read_megatron(files, models, options, reading)
        parallelism = "pipeline" if files.layers else "tensor" if models[1:] else None
    else:
        (parallelism, state), native = _merge(files, models, reading), None
    frozen = {name for name, role in state.roles.items() if role is Role.FROZEN} if options.exclude_frozen else set()
    wants_frozen = not (options.exclude_frozen or options.adapter_only)
    if wants_frozen:
        _warn_of_absent_frozen(model, state, reading)
    if options.exclude_frozen and not frozen and (model.buffer_names is None or not reading.stage):
        log.warn("This checkpoint does not mark frozen parameters, so none were excluded.")
    swapped = swap_files(files.folder)
    if swapped:
        log.warn(f"The files in {files.path / SWAP_FOLDER} have no checksums, so damage in them would go unnoticed.")
    if not reading.has_crcs:
        log.warn("These files hold no checksums, so damage inside a tensor would go unnoticed.")
    details = {
        "tag": weights.folder.name,
        "step": model.count("global_steps"),
        "stage": reading.stage,
        "world_size": reading.data_ranks * len(models),
        "parallelism": parallelism,
        "precision": _precision(model),
        "deepspeed_version": version if isinstance(version := model.entries.get("ds_version"), str) else None,
    }
    paths = [*weights.files, *swapped]
    if is_universal(files):
        details["universal"] = True
        paths += [master_path(files.folder, name) for name in trained_shapes(models)]
    must_fit = is_universal(files) or bool(swapped)
    return Model(
        {name: tensor for name, tensor in state.tensors.items() if name not in frozen},
        Origin("zero", weights.path, tuple(paths), weights.home, details, "ZeRO", FLOAT32, must_fit and wants_frozen),
        state.roles,
        missing=tuple(state.lost) if wants_frozen else (),
        native=native,
    )


def model_files(files: TagFiles, *, trust_shards: bool) -> list[ModelStates]:
    """Read the first model file of each model-parallel rank."""
    first = first_model_file(files.of_mp_rank(0))
    count = max(first.count("mp_world_size") or 1, max(files.mp_ranks) + 1)
    models = [first, *read_each(range(1, count), lambda rank: first_model_file(files.of_mp_rank(rank)))]
    if not trust_shards:
        require_one_save({model.path: {"step": model.count("global_steps")} for model in models})
    return models


def has_experts(files: TagFiles, model: ModelStates) -> bool:
    return bool(files.experts or model.entries.get("num_experts") or model.entries.get("ds_autoep_layers"))


def _merge(files: TagFiles, models: list[ModelStates], reading: Reading) -> tuple[str | None, StateDict]:
    model = models[0]
    if is_universal(files):
        if has_experts(files, model):
            message = f"{files.path} is a universal checkpoint of experts, whose names do not say which rank had them."
            raise UnsupportedError("unsupported", message, "Use the checkpoint it was made from.", files.path)
        kind = "pipeline" if model.entries["module"] is None else "tensor" if models[1:] else None
        return kind, read_universal(files, models, reading)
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


def _warn_of_absent_frozen(model: ModelStates, state: StateDict, reading: Reading) -> None:
    if state.lost:
        reading.log.warn(
            f"No file holds the values of {counted(len(state.lost), 'untrained parameter')}, so the output lacks "
            f"{listed(state.lost, 20)}. Take them from the model that the training started from."
        )
    elif reading.stage >= 2 and model.entries.get("frozen_param_shapes", {}) is None:
        reading.log.warn(
            "The checkpoint was saved with exclude_frozen_parameters. "
            "Any frozen weights must come from the model that the training started from."
        )


def _precision(model: ModelStates) -> str | None:
    if model.is_half_precision:
        return model.half_precision
    dtypes = Counter(tensor.dtype.name for tensor in model.module.values() if tensor.dtype.is_float)
    return dtypes.most_common(1)[0][0] if dtypes else None
