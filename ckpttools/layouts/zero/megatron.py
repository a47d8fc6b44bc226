"""GPT-NeoX, Megatron-DeepSpeed and ru-gpts: Megatron's slices, of which each is a DeepSpeed checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import NotFoundError
from ckpttools.formats.tree import attributes_of, mapping_of
from ckpttools.layouts.layout import ReadOptions
from ckpttools.layouts.single_file import read_single_file
from ckpttools.layouts.zero.consolidate import Reading, consolidate, first_model_file, is_unsharded
from ckpttools.layouts.zero.files import TagFiles
from ckpttools.layouts.zero.pipeline import merge_stages
from ckpttools.layouts.zero.state_dict import StateDict
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.log import Log
from ckpttools.models.trainers.megatron_arguments import megatron_form, tensor_ranks, with_vocab_size
from ckpttools.models.trainers.names import has_megatrons_names
from ckpttools.models.trainers.native import Native
from ckpttools.models.trainers.neox_settings import neox_form, read_settings, with_neoxs_order
from ckpttools.models.trainers.slices import Slices, slices_by_shapes
from ckpttools.tensors.lazy import TensorMap
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import listed

_SETTINGS_FOLDER = "configs"


def is_megatron(files: TagFiles, model: ModelStates) -> bool:
    return "num_attention_heads" in _arguments(model) if files.layers else has_megatrons_names(model.module)


def read_megatron(
    files: TagFiles, models: Sequence[ModelStates], options: ReadOptions, reading: Reading
) -> tuple[StateDict, Native]:
    """Join the stages and then the slices. Keys stay as the training had them."""
    native = _form(files, models[0], options)
    count = (
        max(tensor_ranks(_arguments(models[0])), *(part + 1 for _, part in files.layers))
        if files.layers
        else len(models)
    )
    _require_layer_files(files, models, native, count)
    if not files.layers and count < slices_by_shapes(models[0].module):
        first_model_file(files.of_mp_rank(count))
    has_masters = any(ranks.optimizer for ranks in files.mp_ranks.values()) or is_unsharded(
        files.of_mp_rank(0), models[0]
    )
    has_masters &= not files.layers or isinstance(models[0].entries.get("param_shapes"), list)
    if has_masters:
        reading.log.note("Reading the fp32 master weights.")
        states = [_with_masters(files, models, part, count, reading) for part in range(count)]
    else:
        reading.log.note("No file names the master weights, so the weights are read in the training's precision.")
        states = [_without_masters(files, models[part], part) for part in range(count)]
    if native.trainer == "GPT-NeoX":
        native = with_neoxs_order(native, states[0].tensors, options.qkv_order)
    slices = Slices([state.tensors for state in states], [model.path for model in models[:count]])
    is_summed = native.recorded.get("parallel_residual") and native.trainer == "GPT-NeoX"
    compares = not (reading.trust_shards or is_summed)
    tensors = slices.joined(reading.log, qkv_by_rank=native.qkv == "stacked", compare_copies=compares)
    if is_summed:
        tensors |= slices.summed_biases()
    elif native.trainer == "GPT-NeoX" and not native.is_described:
        native = replace(native, summed_biases=slices.summed_biases())
    return replace(states[0], tensors=tensors), native


def _arguments(model: ModelStates) -> dict[str, object]:
    return attributes_of(args := model.entries.get("args")) or mapping_of(args)


def _form(files: TagFiles, model: ModelStates, options: ReadOptions) -> Native:
    if isinstance(model.entries.get("args"), dict):  # Only GPT-NeoX saves a plain dict.
        folder = files.folder.child(_SETTINGS_FOLDER) if files.folder.has_folder(_SETTINGS_FOLDER) else None
        saved = [folder.file(name) for name in folder.file_names if name.endswith((".yml", ".yaml"))] if folder else []
        return neox_form(read_settings(saved), _arguments(model))
    is_core = any("linear_qkv" in name for name in model.module)
    version = model.entries.get("checkpoint_version")
    native = megatron_form(_arguments(model), version, is_core=is_core, order=options.qkv_order)
    return with_vocab_size(
        native, mapping_of(model.entries.get("universal_checkpoint_info")).get("original_vocab_size")
    )


def _require_layer_files(files: TagFiles, models: Sequence[ModelStates], native: Native, count: int) -> None:
    if not files.layers:
        return
    groups = (group for model in models for group in model.entries.get("param_shapes") or ())
    named = {
        int(first) for group in groups for name in mapping_of(group) if (first := name.partition(".")[0]).isdecimal()
    }
    places = {place for place, _ in files.layers} | named | _usual_places(native)
    absent = [(place, part) for place in sorted(places) for part in range(count) if (place, part) not in files.layers]
    if names := [f"layer_{place:02d}-model_{part:02d}-model_states.pt" for place, part in absent]:
        fix = "Gather every node's files in this folder."
        raise NotFoundError("missing_rank", f"{files.path} lacks {listed(names)}.", fix, files.path / names[0])


def _usual_places(native: Native) -> set[int]:
    """Return where GPT-NeoX has its embedding, blocks, final norm and head. Megatron's forks differ in that."""
    if native.trainer != "GPT-NeoX" or not (layers := native.recorded.get("layers")):
        return set()
    return {0, *range(2, 2 + layers), layers + 3, *([] if native.recorded.get("tied_head", True) else [layers + 4])}


def _with_masters(files: TagFiles, models: Sequence[ModelStates], part: int, count: int, reading: Reading) -> StateDict:
    if not files.layers:
        return consolidate(files.of_mp_rank(part), models[part], reading)
    stages = range(part, len(models), count)  # The tensor-parallel rank counts fastest.
    own = replace(
        files,
        mp_ranks={stage: files.of_mp_rank(rank) for stage, rank in enumerate(stages)},
        layers={key: path for key, path in files.layers.items() if key[1] == part},
    )
    return merge_stages(own, [models[rank] for rank in stages], reading)


def _without_masters(files: TagFiles, model: ModelStates, part: int) -> StateDict:
    def read_layer(item: tuple[int, Path]) -> TensorMap:
        saved = read_single_file(files.folder.file(item[1].name), Log())
        return {f"{item[0]}.{name}": tensor for name, tensor in saved.tensors.items()}

    layers = read_each(
        [(place, path) for (place, own), path in sorted(files.layers.items()) if own == part], read_layer
    )
    return StateDict(model.module | {name: tensor for layer in layers for name, tensor in layer.items()}, {}, [])
