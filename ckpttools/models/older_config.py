"""Restating a config for transformers 4, which ignores newer spellings and falls back on its defaults."""

from __future__ import annotations

from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import Config
from ckpttools.models.families.family import table

_USUAL_THETA = 10_000
_THETA, _SHARE = "rope_theta", "partial_rotary_factor"
_RENAMED_EXPERTS = ("qwen3_moe", "qwen3_vl_moe_text", "qwen3_omni_moe_talker_text")
_OLD_NAMES = {
    "gpt_neox": {_THETA: "rotary_emb_base", _SHARE: "rotary_pct"},
    "gemma3": {"sliding": "rope_local_base_freq"},
    "modernbert": {_THETA: "global_rope_theta", "sliding": "local_rope_theta"},
    "olmo3": {},
}


def add_older_spellings(config: Config) -> None:
    """Add the older spelling of settings that are not the family's defaults. transformers 5 reads both alike."""
    for key, inner in config.items():
        if key.endswith("_config") and isinstance(inner, dict):
            add_older_spellings(inner)
    if config.get("model_type") in _RENAMED_EXPERTS and "num_local_experts" in config:
        config.setdefault("num_experts", config["num_local_experts"])
    _restate_rope(config)


def _restate_rope(config: Config) -> None:
    model_type, parameters = str(config.get("model_type")), mapping_of(config.get("rope_parameters"))
    names = next((names for family, names in _OLD_NAMES.items() if model_type.startswith(family)), None)
    sliding = mapping_of(parameters.get("sliding_attention"))
    # Other families with settings for each kind of layer came after transformers 4.
    parameters = mapping_of(parameters.get("full_attention")) if names is not None and sliding else parameters
    if _THETA not in parameters or config.get("rope_scaling"):
        return
    old = {key: parameters[key] for key in (_THETA, _SHARE) if key in parameters}
    scaling = {key: value for key, value in parameters.items() if key not in old}
    if scaling not in ({}, {"rope_type": "default"}):
        old["rope_scaling"] = scaling
    if names and "sliding" in names and _THETA in sliding:
        old["sliding"] = sliding[_THETA]
    if old != {_THETA: table()["thetas"].get(model_type, _USUAL_THETA)}:
        for key, value in old.items():
            if config.get(name := (names or {}).get(key, key)) is None:
                config[name] = value
