"""Between an `Architecture` and a family's config.json."""

from __future__ import annotations

from typing import Any

from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import Config, architecture
from ckpttools.models.trainers.architecture import Architecture
from ckpttools.models.trainers.targets import TARGETS, Target

_SCALING_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
# GPT-2's, which no trainer here has.
_FIXED_SETTINGS = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}


def target_of(config: Config) -> Target | None:
    """Return the config's family. Some, such as Kimi K2, are another family's class under a name of their own."""
    by_type = (target for target in TARGETS if target.model_type == config.get("model_type"))
    return next(by_type, None) or next((t for t in TARGETS if t.class_name == architecture(config)), None)


def read_config(config: Config, target: Target) -> Architecture:
    """Return what transformers builds from the config. Raises `ValueError` if it does not say, or cannot be."""
    config = config | _older_rope(config, target)
    if "experts" in target.keys and "num_local_experts" in config:  # transformers 5 takes that in every family.
        config |= {target.keys["experts"][0]: config["num_local_experts"]}
    fields: dict[str, Any] = {name: config.get(*key) for name, key in target.keys.items()} | dict(target.fixed)
    sizes = [name for name, (_, default) in target.keys.items() if default is None]
    derived = ("mlp_width", "key_value_heads", "head_size", "rope_scaling", "sliding_window")
    if absent := [
        name for name in sizes if name not in derived and not (type(fields[name]) is int and fields[name] > 0)
    ]:
        raise ValueError(f"it has no {target.keys[absent[0]][0]}")
    if odd := [key for key, usual in _FIXED_SETTINGS.items() if config.get(key, usual) != usual]:
        raise ValueError(f"no trainer has its {odd[0]}")
    fields["key_value_heads"] = fields.get("key_value_heads") or fields["heads"]
    fields["head_size"] = fields.get("head_size") or fields["hidden_size"] // fields["heads"]
    fields["mlp_width"] = fields["mlp_width"] or 4 * fields["hidden_size"]
    fields["rope_scaling"] = plain_scaling(fields.get("rope_scaling"))
    if target.model_type.startswith("qwen") and not _slides_everywhere(config):
        fields["sliding_window"] = None
    if "experts" in fields:
        fields["expert_layers"] = _expert_layers(config, fields["layers"], target)
    if "kv_rank" in fields:
        fields["shared_expert_width"] = fields["expert_width"] * config.get("n_shared_experts", 1)
        fields["query_rank"] = fields["query_rank"] or 0
        # With all groups to choose from there is no limit.
        if (fields["expert_groups"] or 1) == (fields["groups_per_token"] or 1):
            fields["expert_groups"] = fields["groups_per_token"] = 1
    return Architecture(**fields)


def write_config(model: Architecture) -> tuple[Config, Target]:
    """Return a config of the nearest family, spelled so that transformers 4 and 5 both read it."""
    target = next(target for target in TARGETS if target.suits(model))
    config: Config = {"architectures": [target.class_name], "model_type": target.model_type}
    config |= {key: getattr(model, name) for name, (key, _) in target.keys.items()}
    config |= {"bos_token_id": None, "eos_token_id": None}  # Only the tokenizer knows them.
    if config.get("intermediate_size") == 0:
        config["intermediate_size"] = model.expert_width
    dense = [index for index in range(model.layers) if index not in model.expert_layers]
    if target.model_type.startswith("qwen"):
        config |= {"use_sliding_window": model.sliding_window is not None}
        config |= {"mlp_only_layers": dense} if model.experts else {}
        config |= {"max_window_layers": 0} if model.sliding_window else {}
    if model.kv_rank:
        shared = model.shared_expert_width // (model.expert_width or 1)
        config |= {"first_k_dense_replace": len(dense), "n_shared_experts": shared, "num_nextn_predict_layers": 0}
        config |= {"q_lora_rank": model.query_rank or None, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    return config, target


def plain_scaling(scaling: object) -> dict[str, Any] | None:
    """Return RoPE's scaling in one spelling, without the values that go without saying."""
    entries = dict(mapping_of(scaling))
    kind = entries.pop("rope_type", None) or entries.get("type", "default")
    entries = {k: v for k, v in entries.items() if k != "type" and v is not None and v != _SCALING_DEFAULTS.get(k)}
    return None if kind == "default" or entries.get("factor") == 1 else {"rope_type": kind, **entries}


def _older_rope(config: Config, target: Target) -> Config:
    parameters = dict(mapping_of(config.get("rope_parameters")))
    if not parameters or "rope_theta" not in target.keys:
        return {}
    older = {target.keys["rope_theta"][0]: parameters.pop("rope_theta")} if "rope_theta" in parameters else {}
    older |= {"rotary_pct": parameters.pop("partial_rotary_factor")} if "partial_rotary_factor" in parameters else {}
    return older | {"rope_scaling": config.get("rope_scaling") or parameters}


def _slides_everywhere(config: Config) -> bool:
    kinds = config.get("layer_types") or ["sliding_attention" if config.get("max_window_layers", 28) == 0 else ""]
    is_everywhere = config.get("model_type") == "qwen3_moe" or set(kinds) == {"sliding_attention"}
    return bool(config.get("use_sliding_window")) and is_everywhere and config.get("model_type") != "qwen2_moe"


def _expert_layers(config: Config, layers: int, target: Target) -> tuple[int, ...]:
    first = config.get("first_k_dense_replace", 3) if "kv_rank" in target.keys else 0
    step, dense = config.get("decoder_sparse_step") or 1, config.get("mlp_only_layers") or ()
    return tuple(index for index in range(first, layers) if (index + 1) % step == 0 and index not in dense)
