"""What GPT-NeoX's YAML files, which it saves with each checkpoint, say about the model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckpttools.fixes import UseOption
from ckpttools.log import Entry
from ckpttools.models.trainers.native import Native, QkvOrder
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import read_yaml_object
from ckpttools.tensors.lazy import Tensors

Settings = Mapping[str, Any]

_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu", "mish": "mish"}
_ACTIVATIONS |= {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "glu": "sigmoid"}
_INEXPRESSIBLE = ("gpt_j_tied", "num_unique_layers", "opt_pos_emb_offset", "soft_prompt_tuning", "use_mup")
_FULL_ATTENTION = ("global", "flash")


def read_settings(files: list[SourceFile]) -> dict[str, Any]:
    return {str(key).replace("-", "_"): value for file in files for key, value in read_yaml_object(file).items()}


def neox_form(settings: Settings, args: Settings) -> Native:
    """Describe a model from its settings. `args` are the few that the model file repeats."""
    unit = args.get("make_vocab_size_divisible_by", 128) * args.get("model_parallel_size", 1)
    if "num_attention_heads" not in settings:
        message = "The checkpoint has no configs folder, so only its sizes were held against the config."
        remark = Entry("note", "unrecorded", message)
        keys = {"heads": "num_attention_heads", "layers": "num_layers"}
        sizes = {field: args[key] for field, key in keys.items() if key in args}
        return Native("GPT-NeoX", sizes, is_up_before_gate=True, padding_unit=unit, remarks=(remark,))
    heads, is_rms = settings["num_attention_heads"], "rmsnorm" in settings.get("norm", "")
    groups, activation = settings.get("num_kv_heads") or heads, settings.get("activation", "gelu")
    is_tanh = activation == "gelu" and settings.get("bias_gelu_fusion")
    recorded = {
        "layers": settings["num_layers"],
        "heads": heads,
        "key_value_heads": groups,
        "head_size": settings["hidden_size"] // heads,
        "activation": "gelu_new" if is_tanh else _ACTIVATIONS.get(activation),
        "norm": "rms" if is_rms else "layer",
        # YAML takes `1e-5` for text.
        "norm_epsilon": float(
            settings.get("rms_norm_epsilon", 1e-8) if is_rms else settings.get("layernorm_epsilon", 1e-5)
        ),
        "positions": settings.get("pos_emb", "learned"),
        "parallel_residual": bool(settings.get("gpt_j_residual")),
        "tied_head": not settings.get("no_weight_tying"),
        # Flash attention counts the earlier tokens, and transformers the present one too.
        "sliding_window": width + 1 if (width := settings.get("sliding_window_width")) else None,
    }
    if recorded["positions"] == "rotary":
        recorded["rope_theta"] = float(settings.get("rotary_emb_base", 10_000))
        recorded |= {"rotary_share": float(settings.get("rotary_pct", 1)), "rope_scaling": None}
    return Native(
        "GPT-NeoX",
        recorded,
        {"max_positions": settings["max_position_embeddings"]},
        tuple(_inexpressible(settings)),
        is_up_before_gate=True,
        padding_unit=unit,
        trained_length=settings.get("seq_length"),
    )


def with_neoxs_order(native: Native, one_slice: Tensors, order: QkvOrder | None) -> Native:
    """Settle the order of queries, keys and values, which is in doubt only with fewer keys than queries."""
    shapes = {re.sub(r".*?\d+\.", "", name, count=1): tensor.shape for name, tensor in one_slice.items()}
    fused, output = (shapes.get(f"attention.{name}.weight", ()) for name in ("query_key_value", "dense"))
    if len(fused) != 2 or len(output) != 2 or fused[0] == 3 * output[1]:
        return replace(native, qkv="stacked" if order == "by-rank" else "grouped")
    if order is not None:
        return replace(native, qkv="stacked" if order == "by-rank" else "by-head")
    # The MLP got these names two months before the order changed.
    if "mlp.linear1.weight" not in shapes:
        return replace(native, qkv="by-head")
    message = "GPT-NeoX changed its order of queries, keys and values in November 2024, and does not record it."
    fix = UseOption("The by-rank order was taken. If the model writes nonsense, pass {}.", "qkv_order", "grouped")
    return replace(native, qkv="stacked", remarks=(*native.remarks, Entry("warning", "qkv_order", message, fix)))


def _inexpressible(settings: Settings) -> Iterator[str]:
    kinds = {kind for kinds, _ in settings.get("attention_config") or () for kind in kinds}
    special = {
        "activation": settings.get("activation", "gelu") not in _ACTIVATIONS,
        "attention_config": not kinds.issubset(_FULL_ATTENTION),
        "norm": settings.get("norm", "layernorm").removeprefix("te_") not in ("layernorm", "rmsnorm"),
        "pos_emb": settings.get("pos_emb", "learned") not in ("learned", "rotary"),
    }
    names = (*filter(settings.get, _INEXPRESSIBLE), *(name for name, is_odd in special.items() if is_odd))
    yield from (f"{name}={settings[name]}" for name in names)
