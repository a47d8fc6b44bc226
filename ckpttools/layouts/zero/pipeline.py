"""Pipeline parallelism: each stage is a ZeRO checkpoint of its own layers, and each layer has a file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import MismatchError, NotFoundError, UnsupportedError
from ckpttools.layouts.single_file import read_single_file
from ckpttools.layouts.zero.consolidate import Reading, checked_masters, checked_ranks, is_unsharded
from ckpttools.layouts.zero.files import TagFiles
from ckpttools.layouts.zero.flat_groups import flat_groups, rounds_to
from ckpttools.layouts.zero.ranks import STALE_FIX
from ckpttools.layouts.zero.state_dict import StateDict, assemble
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.tensors.lazy import TensorMap
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.stream import same_bits
from ckpttools.wording import listed

_TIED = "tied_modules."
_SAMPLE_ELEMENTS = 1 << 16


def merge_stages(files: TagFiles, stages: Sequence[ModelStates], reading: Reading) -> StateDict:
    """Join the stages into one state dict. Its keys are those of a `PipelineModule` that runs as one stage."""
    listed_layers = sorted(files.layers.items())
    saved = read_each(listed_layers, lambda item: read_single_file(files.folder.file(item[1].name), reading.log))
    layers = {layer: dict(file.tensors) for ((layer, _), _), file in zip(listed_layers, saved, strict=True)}
    masters: TensorMap = {}
    by_stage = []
    for index, stage in enumerate(stages):
        ranks = files.of_mp_rank(index)
        if is_unsharded(ranks, stage) and not stage.is_half_precision:
            reading.data_ranks = stage.count("dp_world_size") or 1
            continue
        if not isinstance(stage.entries.get("param_shapes"), list):
            message = f"{files.path} is a pipeline checkpoint whose master weights were saved without names."
            fix = "The half-precision weights are in its layer files, which `ckpt convert` reads one by one."
            raise UnsupportedError("unsupported", message, fix, stage.path)
        groups = flat_groups(stage, *checked_ranks(ranks, stage, reading))
        checked = checked_masters(groups, replace(stage, module=_numbered(layers)), reading)
        by_stage.append(checked)
        _add_stage(masters, checked, reading)
    _require_layer_files(files, masters, stages)
    module = _name_layers(files, layers, by_stage, reading)
    buffer_names = [name for stage in stages for name in stage.buffer_names or ()]
    unfiled = {name: tensor for name, tensor in masters.items() if name.startswith(_TIED) and name not in module}
    whole = replace(stages[0], module=module | unfiled, entries={"buffer_names": buffer_names})
    return assemble(whole, masters, None, reading.log)


def _numbered(layers: dict[int, TensorMap]) -> TensorMap:
    return {f"{layer}.{name}": tensor for layer, tensors in layers.items() for name, tensor in tensors.items()}


def _add_stage(masters: TensorMap, stage: TensorMap, reading: Reading) -> None:
    repeated = [] if reading.trust_shards else [name for name in stage if name in masters]
    if drifted := [name for name in repeated if not same_bits(stage[name], masters[name])]:
        reading.log.warn(f"The stages hold different values of {listed(drifted)}; the first stage's are used.")
    masters |= {name: tensor for name, tensor in stage.items() if name not in masters}


def _require_layer_files(files: TagFiles, masters: TensorMap, stages: Sequence[ModelStates]) -> None:
    names = [*masters, *(name for stage in stages for name in stage.buffer_names or ())]
    needed = {int(first) for name in names if (first := name.partition(".")[0]).isdecimal()}
    absent = sorted(needed - {layer for layer, _ in files.layers})
    if absent or not files.layers:
        paths = [files.path / f"layer_{layer:02d}-model_states.pt" for layer in absent or [0]]
        message = f"{files.path} lacks {listed(path.name for path in paths)}."
        raise NotFoundError("missing_rank", message, "Gather every node's files in this folder.", paths[0])


def _name_layers(
    files: TagFiles, layers: dict[int, TensorMap], by_stage: list[TensorMap], reading: Reading
) -> TensorMap:
    """Name each layer's tensors. A tied module is saved as each layer that uses it, and only its values show that."""
    tied: list[tuple[str, TensorMap]] = []
    for stage in by_stage:
        for prefix in dict.fromkeys(".".join(name.split(".")[:2]) + "." for name in stage if name.startswith(_TIED)):
            tied.append(
                (prefix, {name.removeprefix(prefix): t for name, t in stage.items() if name.startswith(prefix)})
            )
    trained = {name.partition(".")[0] for stage in by_stage for name in stage}
    module: TensorMap = {}
    lookalikes: dict[str, Path] = {}
    for (layer, _), path in sorted(files.layers.items()):
        tensors = layers[layer]
        fitting = [] if str(layer) in trained else [(p, own) for p, own in tied if _has_shapes_of(tensors, own)]
        prefix = next((prefix for prefix, own in fitting if _has_values_of(tensors, own)), f"{layer}.")
        lookalikes |= {other: path for other, _ in fitting if other != prefix}
        module |= {prefix + name: t for name, t in tensors.items() if prefix + name not in module}
    for prefix, path in lookalikes.items():
        if not reading.trust_shards and not any(name.startswith(prefix) for name in module):
            message = f"{path} is from another save than the master weights: they disagree on {prefix[:-1]}."
            raise MismatchError("stale_shard", message, STALE_FIX, path)
    return module


def _has_shapes_of(layer: TensorMap, masters: TensorMap) -> bool:
    return all(name in layer and layer[name].shape == master.shape for name, master in masters.items())


def _has_values_of(layer: TensorMap, masters: TensorMap) -> bool:
    return all(rounds_to(t, layer[name], 0, min(t.numel, _SAMPLE_ELEMENTS)) for name, t in masters.items())
