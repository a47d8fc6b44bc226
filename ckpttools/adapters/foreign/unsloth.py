"""Unsloth's LoRA on fused experts. Up to unsloth_zoo 2026.9.5 it gave each expert consecutive columns of lora_B."""

from __future__ import annotations

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.config import AdapterConfig
from ckpttools.errors import UnsupportedError
from ckpttools.formats.tree import mapping_of
from ckpttools.log import Log
from ckpttools.models.config import Config, text_config
from ckpttools.tensors.lazy import LazyTensor

_ORDER, _DETAIL = "lora_B_layout", "unsloth_fused_expert_lora"
_GROUPED, _AS_IN_PEFT = "grouped_by_expert", "rank_major"
_PARAMETERS = ("gate_up_proj", "down_proj")
# Unsloth ran its own forward pass for the experts of these, and PEFT's for all others.
_GROUPING_FAMILIES = (
    *("deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite", "gpt_oss"),
    *("lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
)


def has_grouped_columns(adapter: Adapter, parameter: str, b: LazyTensor, base_config: Config, log: Log) -> bool:
    """Return True if each expert's columns of `b` are consecutive, and False if they are in PEFT's order."""
    config = adapter.config
    if len(b.shape) == 3:  # Later releases save that order as [out, experts, r], so that PEFT refuses it.
        return True
    if (stated := _stated_order(config, parameter)) is not None:
        if stated not in (_GROUPED, _AS_IN_PEFT):
            message = f"{config.path} gives Unsloth's {_ORDER} of {parameter} as {stated!r}, which is no one order."
            raise UnsupportedError(
                "unsupported", message, "Merge it with Unsloth, in the training's process.", config.path
            )
        return stated == _GROUPED
    families = {str(part.get("model_type")).removesuffix("_text") for part in (base_config, text_config(base_config))}
    is_unsloths = mapping_of(config.fields.get("auto_mapping")).get("unsloth_fixed")
    if not (is_unsloths and parameter in _PARAMETERS and families & set(_GROUPING_FAMILIES)):
        return False
    if not log.has("unsloth_order"):
        log.warn(
            f"{config.path} is from Unsloth and states no {_ORDER}, so the experts' columns are taken to be grouped, "
            "as unsloth_zoo wrote them up to 2026.9.5.",
            f'If the training set UNSLOTH_MOE_LORA_MERGED=1, add "{_ORDER}": "{_AS_IN_PEFT}" to that file.',
            code="unsloth_order",
        )
    return True


def is_misread_by_peft(adapter: Adapter, base_config: Config) -> bool:
    factors = [t for key, t in adapter.model.tensors.items() if ".experts." in key and key.endswith(".lora_B.weight")]
    parameters = {name.rpartition(".")[2] for name in adapter.config.names("target_parameters")}
    return any(has_grouped_columns(adapter, name, b, base_config, Log()) for name in parameters for b in factors[:2])


def _stated_order(config: AdapterConfig, parameter: str) -> object:
    for fields in (config.fields, mapping_of(config.fields.get("auto_mapping"))):
        if parameters := mapping_of(mapping_of(fields.get(_DETAIL)).get("parameters")):
            return mapping_of(parameters.get(parameter)).get(_ORDER, _AS_IN_PEFT)
        if fields.get(_ORDER) is not None:
            return fields[_ORDER] if parameter in _PARAMETERS else _AS_IN_PEFT
    return None
