"""Recognising quantised weights by their names and dtypes alone, whatever the scheme and with or without a config."""

from __future__ import annotations

import re
from collections import defaultdict

from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import Config, text_config
from ckpttools.models.quantised.scheme import is_float8
from ckpttools.tensors.lazy import Tensors

SETTINGS_KEYS = ("quantization_config", "compression_config")
CACHE_SCALE = re.compile(r"(attn|attention|_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$")
"""Found in the names of the scales of a quantised attention cache."""

_CERTAIN = re.compile(
    r"qweight|qzeros|W_q|SCB|weight_packed|\w*weight_scale|\w+_scale_inv|\w+_proj_blocks"
    r"|(weight\.)?absmax|weight\.quant_state\..+"
)
_SCALE = re.compile(r".*(scal|zero|absmax|biases|g_idx).*")
_CODE_DTYPES = ("int8", "uint8", "int32", "uint32")


def stated_settings(config: Config) -> Config:
    """Return the config's `quantization_config`, which is empty if it has none."""
    found = (mapping_of(part.get(key)) for part in (config, text_config(config)) for key in SETTINGS_KEYS)
    return next(filter(None, found), {})


def remove_settings(config: Config) -> None:
    for part in (config, text_config(config)):
        for key in (*SETTINGS_KEYS, "_pre_quantization_dtype"):
            part.pop(key, None)


def module_and_leaf(name: str) -> tuple[str, str]:
    """Cut a name after its module's. What hangs below a weight, such as `weight.absmax`, is the module's too."""
    module, weight, rest = name.rpartition(".weight.")
    if weight:
        return module, f"weight.{rest}"
    module, _, leaf = name.rpartition(".")
    return module, leaf


def is_scale_or_packed(name: str) -> bool:
    """Return True if a tensor of a quantised module has a name that no plain weight has."""
    leaf = module_and_leaf(name)[1]
    return bool(_CERTAIN.fullmatch(leaf) or _SCALE.fullmatch(leaf))


def quantised_modules(tensors: Tensors) -> dict[str, list[str]]:
    """Return the names of the codes and scales of each module that holds any."""
    marked, parts = set(), defaultdict(list)
    for name, tensor in tensors.items():
        module, leaf = module_and_leaf(name)
        holds_integers = leaf == "weight" and tensor.dtype.name in _CODE_DTYPES and len(tensor.shape) > 1
        if is_marked := bool(holds_integers or is_float8(tensor) or _CERTAIN.fullmatch(leaf)):
            marked.add(module)
        if is_marked or "weight" in leaf or _SCALE.fullmatch(leaf):
            parts[module].append(name)
    return {module: names for module, names in parts.items() if module in marked}


def quantised_names(tensors: Tensors, config: Config) -> list[str]:
    """Return the names of all codes and scales, none of which may be cast alone."""
    names = [name for parts in quantised_modules(tensors).values() for name in parts]
    if names or stated_settings(config):
        names += filter(CACHE_SCALE.search, tensors)
    return list(dict.fromkeys(names))


def is_quantised(tensors: Tensors, config: Config) -> bool:
    return bool(stated_settings(config) or quantised_modules(tensors))
