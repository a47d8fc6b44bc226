"""What the `args` of Megatron-LM and Megatron-DeepSpeed say about the model, in every release's spelling."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckpttools.fixes import UseOption
from ckpttools.formats.tree import Inert
from ckpttools.log import Entry
from ckpttools.models.trainers.configs import plain_scaling
from ckpttools.models.trainers.native import Native, QkvOrder

Arguments = Mapping[str, Any]

# Each changes the computation unless it is off, and most have no tensor that would give them away.
_INEXPRESSIBLE = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "attn_logit_softcapping",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_activation",
    "glu_linear_offset",
    "heterogeneous_layers_config_path",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "mrope_section",
    "no_rope_freq",
    "parallel_attn",
    "qk_l2_norm",
    "quick_geglu",
    "softmax_scale",
    "unknown_activation",
    "unknown_provider",
    "use_mup",
    "window_attn_skip_freq",
)
# Megatron's legacy models take these arguments and ignore them. Each has its field, and what was computed.
_ONLY_IN_CORE = {
    "rotary_base": ("rope_theta", 10_000.0),
    "use_rope_scaling": ("rope_scaling", None),
    "window_size": ("sliding_window", None),
}
_LLAMA3_SCALING = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
# The enum of BigScience's fork.
_NUMBERED_POSITIONS = {1: "rope", 2: "learned_absolute", 3: "alibi"}


def llama3_scaling(factor: float) -> dict[str, Any]:
    return {"rope_type": "llama3", "factor": float(factor), **_LLAMA3_SCALING}


def megatron_form(args: Arguments, version: object, *, is_core: bool, order: QkvOrder | None = None) -> Native:
    """Describe a model from its arguments, which may be empty, and its `checkpoint_version`.

    `is_core` is for Megatron-Core's modules. `order` is the user's word on the order of queries, keys and values.
    """
    is_deepspeed = "num_key_value_heads" in args and "no_pipeline_parallel" in args and not is_core
    trainer = "Megatron-DeepSpeed" if is_deepspeed else "Megatron"
    qkv: Any = "grouped" if is_core or version not in (None, 0, 1) else "alternating" if version == 1 else "stacked"
    remarks = []
    if order is not None:
        qkv = "grouped" if order == "grouped" else "stacked"
    elif is_deepspeed:
        # The commit that changed the order also brought this argument.
        is_newer = "ds_sequence_parallel_fpdt" in args
        qkv, taken, other = ("stacked", "by-rank", "grouped") if is_newer else ("grouped", "grouped", "by-rank")
        message = f"{trainer} changed its order of queries, keys and values in December 2024, and does not record it."
        fix = UseOption(f"The {taken} order was taken. If the model writes nonsense, pass {{}}.", "qkv_order", other)
        remarks.append(Entry("warning", "qkv_order", message, fix))
    if type(args.get("num_attention_heads")) is not int:
        message = "The checkpoint has no arguments, so only its shapes were held against the config."
        fix = UseOption("If it was trained with interleaved rotary embeddings, pass {}.", "rotary_order", "pairs")
        remarks.append(Entry("note", "unrecorded", message, fix if is_core else ()))
        return Native(trainer, qkv=qkv, padding_unit=None, remarks=tuple(remarks))
    if args.get("spec"):
        message = f"The training built its layers from the spec {args['spec']}, whose code ckpt cannot see."
        remarks.append(Entry("warning", "custom_layers", message, "Compare the model's logits with the training's."))
    args = {**args, **_early_yarn(args)}
    recorded = _sizes(args) | _positions(args) | _routing(args) | _latent_attention(args)
    assumed = {"max_positions": args.get("max_position_embeddings") or args.get("seq_length")}
    for name, (field, computed) in _ONLY_IN_CORE.items() if args.get("use_legacy_models") and not is_core else ():
        if args.get(name) and recorded.get(field, computed) != computed:
            del recorded[field]  # A fork may heed it, so a config has the last word.
            assumed[field] = computed
            message = f"Megatron's legacy models ignore {name}={args[name]}, and compute with {field}={computed}."
            advice = "Unless the training's fork heeds it, config.json must have that value."
            remarks.append(Entry("warning", "ignored_argument", message, advice))
    return Native(
        trainer,
        recorded,
        assumed,
        tuple(_inexpressible(args)),
        qkv,
        "pairs" if args.get("rotary_interleaved") else "halves",
        has_norms_minus_one=bool(args.get("layernorm_zero_centered_gamma") or args.get("apply_layernorm_1p")),
        padding_unit=(args.get("make_vocab_size_divisible_by") or 128) * tensor_ranks(args),
        least_vocab_size=args.get("vocab_size") or 0,
        trained_length=args.get("seq_length"),
        remarks=tuple(remarks),
    )


def with_vocab_size(native: Native, tokens: object) -> Native:
    """Take note of the exact number of tokens, which Megatron's own arguments do not give."""
    if type(tokens) is not int:
        return native
    return replace(native, assumed={**native.assumed, "vocab_size": tokens}, least_vocab_size=tokens)


def tensor_ranks(args: Arguments) -> int:
    return int(args.get("tensor_model_parallel_size") or args.get("model_parallel_size") or 1)


def _sizes(args: Arguments) -> dict[str, Any]:
    heads = args["num_attention_heads"]
    groups = args.get("num_query_groups") if args.get("group_query_attention", True) else None
    is_tanh = args.get("openai_gelu") or (args.get("bias_gelu_fusion") and args.get("add_bias_linear", True))
    activation = "relu2" if args.get("squared_relu") else "gelu_new" if is_tanh else "gelu"
    window = args.get("window_size")
    fields = {
        "heads": heads,
        "key_value_heads": groups or args.get("num_key_value_heads") or heads,
        "head_size": args.get("kv_channels") or args["hidden_size"] // heads,
        "activation": "silu" if args.get("swiglu") else activation,
        "norm": "rms" if str(args.get("normalization")).lower() == "rmsnorm" else "layer",
        "norm_epsilon": args.get("norm_epsilon") or args.get("layernorm_epsilon") or 1e-5,
        "tied_head": not args.get("untie_embeddings_and_output_weights"),
        # Megatron counts the earlier tokens, and transformers the present one too.
        "sliding_window": window[0] + 1 if isinstance(window, tuple | list) and window[0] >= 0 else None,
        "parallel_residual": False,
    }
    return fields | ({"layers": layers} if (layers := args.get("num_layers")) else {})


def _position_type(args: Arguments) -> str:
    kind = args.get("position_embedding_type")
    if isinstance(kind, Inert):
        return _NUMBERED_POSITIONS.get(kind.args[0] if kind.args else 0, "unknown")
    if args.get("use_rotary_position_embeddings"):
        return "rope"
    return str(kind or ("learned_absolute" if args.get("add_position_embedding", True) else "none"))


def _positions(args: Arguments) -> dict[str, Any]:
    if _position_type(args) == "learned_absolute":
        return {"positions": "learned"}
    scaling = None
    if args.get("use_rope_scaling"):
        scaling = llama3_scaling(args.get("rope_scaling_factor") or 8)
    elif factor := args.get("rotary_seq_len_interpolation_factor"):
        scaling = {"rope_type": "linear", "factor": float(factor)}
    elif _uses_yarn(args):
        length = args.get("yarn_original_max_position_embeddings") or args.get("original_max_position_embeddings")
        scaling = {
            "rope_type": "yarn",
            "factor": float(args.get("rotary_scaling_factor") or 1),
            "original_max_position_embeddings": length or 4096,
            "beta_fast": args.get("yarn_beta_fast") or args.get("beta_fast"),
            "beta_slow": args.get("yarn_beta_slow") or args.get("beta_slow"),
            "truncate": args.get("yarn_correction_range_round_to_int"),
        } | ({key: args.get(key) for key in ("mscale", "mscale_all_dim")} if args.get("mscale_all_dim") else {})
    return {
        "positions": "rotary",
        "rope_theta": float(args.get("rotary_base") or args.get("rope_theta") or 10_000),
        "rotary_share": float(args.get("rotary_percent") or 1),
        "rope_scaling": plain_scaling(scaling),
    }


def _early_yarn(args: Arguments) -> dict[str, Any]:
    """Return what latent attention's YaRN took up to release 0.13, which has no `rope_type` among its arguments."""
    if not args.get("multi_latent_attention") or "rope_type" in args:
        return {}
    scales = {name: args.get(name, 0.707) for name in ("mscale", "mscale_all_dim")}
    return scales | {"original_max_position_embeddings": args.get("max_position_embeddings")}


def _uses_yarn(args: Arguments) -> bool:
    return args.get("rope_type") != "rope" if args.get("multi_latent_attention") else _position_type(args) == "yarn"


def _routing(args: Arguments) -> dict[str, Any]:
    if type(args.get("num_experts")) is not int:
        return {}
    chosen, function = args.get("moe_router_topk", 2), args.get("moe_router_score_function", "softmax")
    groups, open_groups = args.get("moe_router_num_groups"), args.get("moe_router_group_topk")
    return {
        "experts": args["num_experts"],
        "experts_per_token": chosen,
        "router_function": function,
        "normalised_routing": chosen > 1 if function == "sigmoid" else not args.get("moe_router_pre_softmax"),
        "routing_scale": float(args.get("moe_router_topk_scaling_factor") or 1),
    } | dict(
        zip(
            ("expert_groups", "groups_per_token"),
            (groups, open_groups) if _limits_groups(args) else (1, 1),
            strict=True,
        )
    )


def _limits_groups(args: Arguments) -> bool:
    return args.get("moe_router_group_topk") not in (None, args.get("moe_router_num_groups"))


def _latent_attention(args: Arguments) -> dict[str, Any]:
    if not args.get("multi_latent_attention"):
        return {}
    return {
        "key_value_heads": args["num_attention_heads"],
        "head_size": args["qk_head_dim"],
        "rotary_size": args["qk_pos_emb_head_dim"],
        "value_size": args["v_head_dim"],
        "kv_rank": args["kv_lora_rank"],
        "query_rank": args.get("q_lora_rank") or 0,
        "latent_rotary_pairs": True,
    }


def _inexpressible(args: Arguments) -> Iterator[str]:
    names = [name for name in _INEXPRESSIBLE if args.get(name)]
    stretch = args.get("rotary_scaling_factor") or 1
    is_latent, window = args.get("multi_latent_attention"), args.get("window_size")
    special = {
        "softmax_type": args.get("softmax_type") not in (None, "vanilla"),
        "window_size": isinstance(window, tuple | list) and window[1] > 0,
        "moe_router_load_balancing_type": "sinkhorn" in str(args.get("moe_router_load_balancing_type")),
        "moe_router_topk_limited_devices": args.get("moe_router_topk_limited_devices") and not _limits_groups(args),
        # transformers ranks a group by its two best experts.
        "moe_router_group_topk": _limits_groups(args) and args["moe_router_topk"] // args["moe_router_group_topk"] != 2,
        "rotary_interleaved": is_latent and args.get("rotary_interleaved"),
        "rotary_seq_len_interpolation_factor": args.get("use_rope_scaling")
        and args.get("rotary_seq_len_interpolation_factor"),
        # transformers scales by `mscale` only together with `mscale_all_dim`, and by that only under YaRN.
        # Early releases scale the softmax by `mscale`, and transformers by the other.
        "mscale": stretch > 1
        and (
            args["mscale"] != args["mscale_all_dim"]
            if _early_yarn(args)
            else not args.get("mscale_all_dim") and not math.isclose(args.get("mscale") or 1, 1)
        ),
        "mscale_all_dim": stretch > 1 and args.get("mscale_all_dim") and bool(is_latent) != _uses_yarn(args),
    }
    yield from (f"{name}={args.get(name)}" for name in (*names, *(name for name, is_odd in special.items() if is_odd)))
    if (kind := _position_type(args)) not in ("learned_absolute", "rope", "yarn"):
        yield f"position_embedding_type={kind}"
