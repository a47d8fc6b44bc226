"""A diffusion LoRA's file as a list of layers, each with its scale. Every tensor is used, or the reading fails."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttools.adapters.config import AdapterConfig
from ckpttools.adapters.diffusion.keys import (
    Role,
    are_named_diffusion_factors,
    component_and_module,
    has_diffusion_factors,
    other_kind,
    role_of,
)
from ckpttools.adapters.open import AdapterSource, require_values
from ckpttools.errors import DamagedError, UnsupportedError, UsageError, damaged
from ckpttools.fixes import UseOption
from ckpttools.layouts import ReadOptions
from ckpttools.log import Log
from ckpttools.models.file_roles import TENSOR_SUFFIXES
from ckpttools.models.keys import without_keys
from ckpttools.models.model import Model
from ckpttools.models.side_files import ADAPTER_CONFIG
from ckpttools.runs.open import read_model
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import LazyTensor, Window, cast
from ckpttools.tensors.matrices import row_length
from ckpttools.tensors.stream import to_array
from ckpttools.wording import counted, listed

_SETTINGS_KEY = "lora_adapter_metadata"
_DIFFUSERS_STEM = "pytorch_lora_weights"


@dataclass(frozen=True)
class Layer:
    """The update `scale * up @ down` of one module."""

    name: str
    """As the file spells it."""
    component: str
    module: str
    down: LazyTensor
    up: LazyTensor
    scale: float
    magnitude: LazyTensor | None
    bias: LazyTensor | None


@dataclass(frozen=True)
class DiffusionLora:
    path: Path
    layers: Sequence[Layer]


def is_diffusion_lora(source: AdapterSource) -> bool:
    """Return True also for the related kinds that are refused by name."""
    if source.weights.layout.is_training_state or len(source.weights.files) != 1:
        return False
    if source.weights.files[0].stem == _DIFFUSERS_STEM:
        return True
    with suppress(DamagedError):  # PEFT's reader knows what may stand in for a damaged file.
        model = read_model(source.weights, ReadOptions(adapter_only=True), Log())
        is_peft = (source.is_file and ADAPTER_CONFIG in source.folder) or any("base_model." in k for k in model.tensors)
        if has_diffusion_factors(model.tensors, beyond_doubt=is_peft):
            return True
        if ADAPTER_CONFIG not in source.folder and are_named_diffusion_factors(model.tensors):
            return True
        return not is_peft and (_SETTINGS_KEY in model.metadata or other_kind(model.tensors) is not None)
    return False


def read_diffusion_lora(
    source: AdapterSource, log: Log, *, exclude: Sequence[str], lora_alpha: float | None, base_is_residual: bool
) -> DiffusionLora:
    model = without_keys(read_model(source.weights, ReadOptions(adapter_only=True), log), exclude, log)
    require_values(model)
    path, modules = source.weights.files[0], _by_layer(model)
    settings = _settings(model, source, {component_and_module(name)[0] for name in modules})
    for config in settings.values():
        _require_plain(config, log, base_is_residual=base_is_residual)
    layers, unscaled = [], 0
    for name, tensors in modules.items():
        component, module = component_and_module(name)
        down, up = _factors(name, tensors, path)
        rank, stated = down.shape[0], settings.get(component)
        if stated and stated.fields.get("use_dora") and "magnitude" not in tensors:
            raise damaged(path, f"lacks the DoRA magnitudes of {name}")
        if (scale := _scale(name, module, rank, tensors.get("alpha"), stated, path, log)) is None:
            scale, unscaled = 1.0 if lora_alpha is None else lora_alpha / rank, unscaled + 1
        magnitude, bias = (t and Window(t, 0, (t.numel,)) for t in (tensors.get("magnitude"), tensors.get("bias")))
        layers.append(Layer(name, component, module, down, up, scale, magnitude, bias))
    if lora_alpha is not None and not unscaled:
        raise UsageError(f"{path} records its alpha.", UseOption("Leave out {}.", "lora_alpha"))
    if lora_alpha is None and unscaled:
        message = f"{path} records no alpha for {counted(unscaled, 'layer')}, so it is the rank, as in diffusers."
        log.note(message, UseOption("If the training used another, pass {}.", "lora_alpha"))
    _name_the_rest(model, source, log)
    return DiffusionLora(path, layers)


def _by_layer(model: Model) -> dict[str, dict[Role, LazyTensor]]:
    path = model.origin.files[0]
    if found := other_kind(model.tensors):
        message = f"{path} is {found[0]} (it has {found[1]}), and ckpt does not merge that."
        raise UnsupportedError("unsupported", message, "Load it over its base, in a program that knows the kind.", path)
    layers: dict[str, dict[Role, LazyTensor]] = defaultdict(dict)
    for key, tensor in model.tensors.items():
        if (parsed := role_of(key)) is None:
            fix = UseOption("To merge without it, add {}.", "exclude", key)
            raise UnsupportedError("unsupported", f"{path} has {key}, which is no part of a LoRA layer.", fix, path)
        if layers[parsed[0]].setdefault(parsed[1], tensor) is not tensor:
            raise damaged(path, f"has {key} under two spellings")
    return layers


def _factors(name: str, tensors: dict[Role, LazyTensor], path: Path) -> tuple[LazyTensor, LazyTensor]:
    if "down" not in tensors or "up" not in tensors:
        raise damaged(path, f"lacks a factor of {name}, though it has the rest of that layer")
    down, up = tensors["down"], tensors["up"]
    if len(down.shape) < 2 or len(up.shape) < 2 or not down.numel or row_length(up) != down.shape[0]:
        raise damaged(path, f"has factors of shapes {list(down.shape)} and {list(up.shape)} for {name}")
    if any(tensor and tensor.numel != up.shape[0] for tensor in (tensors.get("magnitude"), tensors.get("bias"))):
        raise damaged(path, f"has a bias or DoRA magnitudes for {name} that do not fit its {up.shape[0]} outputs")
    return down, up


def _settings(model: Model, source: AdapterSource, components: set[str]) -> dict[str, AdapterConfig]:
    """Return PEFT's config of each component that has one: from the file's metadata, or else from beside it."""
    path = source.weights.files[0]
    if text := model.metadata.get(_SETTINGS_KEY):
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise damaged(path, f"has a {_SETTINGS_KEY} that is no JSON object")
    elif ADAPTER_CONFIG in source.folder and (source.is_file or path.stem == _DIFFUSERS_STEM):
        path, fields = source.folder.path / ADAPTER_CONFIG, read_json_object(source.folder.file(ADAPTER_CONFIG))
    else:
        return {}
    common = {key: value for key, value in fields.items() if "." not in key}
    own = {c: {k.removeprefix(f"{c}."): v for k, v in fields.items() if k.startswith(f"{c}.")} for c in components}
    return {name: AdapterConfig(common | own[name], path) for name in sorted(components) if common or own[name]}


def _require_plain(config: AdapterConfig, log: Log, *, base_is_residual: bool) -> None:
    path = config.path
    if config.base_change and not base_is_residual:
        message = f"{path} has init_lora_weights={config.base_change!r}, which changed the base before training."
        fix = UseOption("Pass the changed model as the base, and add {}.", "base_is_residual")
        raise UnsupportedError("changed_base", message, fix, path)
    config.require_mergeable(base_is_residual=base_is_residual)
    if kind := config.variant_without_stream:
        message = f"{path} is {kind}, which ckpt does not merge into a diffusion model."
        raise UnsupportedError("unsupported", message, "Merge it with `fuse_lora` of diffusers.", path)
    if unknown := [name for name, value in config.unknown_settings(set()).items() if value]:
        log.warn(f"{path} sets {listed(unknown)}, which ckpt does not know. It is merged as a plain LoRA.")


def _scale(
    name: str, module: str, rank: int, alpha: LazyTensor | None, config: AdapterConfig | None, path: Path, log: Log
) -> float | None:
    """Return what the layer's product is multiplied by, if the file says."""
    stated = config.scale(module, rank) if config else None
    if config and len(set(config.alphas(module))) > 1:
        message = f"Several keys of alpha_pattern in {config.path} match {name}, and the first is used."
        log.warn(message, "diffusers sorted them on saving: check that the training had them in that order.")
    if alpha is None:
        return stated
    if alpha.numel != 1 or not math.isfinite(value := to_array(cast(alpha, FLOAT32)).item()):
        raise damaged(path, f"has an alpha for {name} that is not one finite number")
    if stated is not None and not math.isclose(stated, value / rank, rel_tol=0.01):  # It may be rounded to bf16.
        message = f"{path} gives {name} two scales: {value / rank:g} in a tensor, and {stated:g} in its settings."
        raise UnsupportedError("ambiguous", message, UseOption("{} takes the settings.", "exclude", "*.alpha"), path)
    return float(value / rank)


def _name_the_rest(model: Model, source: AdapterSource, log: Log) -> None:
    path = source.weights.files[0]
    if dropped := model.metadata.keys() - {"format", _SETTINGS_KEY}:
        log.note(f"The safetensors metadata of {path} is not copied: {listed(sorted(dropped))}.")
    # The folder around a file of any other name may hold anything.
    is_own_folder = source.is_file or path.stem == _DIFFUSERS_STEM
    others = [name for name in source.folder.names if name != path.name and (is_own_folder or path.stem in name)]
    if embeddings := [name for name in others if "_emb" in name and name.endswith(TENSOR_SUFFIXES)]:
        message = f"{listed(embeddings)} beside {path} may hold tokens that were trained with it, and is not merged."
        log.warn(message, "Load it into the merged pipeline with `load_textual_inversion`.")
    if rest := [name for name in others if name not in embeddings and name != ADAPTER_CONFIG]:
        log.note(f"Not copied from {source.folder.path}: {listed(rest, 8)}.", code="left_out")
