"""The families that a trainer's model can become: how each one's config reads, and how its files name the tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpttools.models.trainers.architecture import HEAD, Architecture
from ckpttools.tensors.axes import concatenated, split
from ckpttools.tensors.lazy import TensorMap, Tensors
from ckpttools.tensors.matrices import transposed

Key = tuple[str, Any]
"""A key of config.json, and what transformers takes if it is absent."""

_LLAMA_NAMES = {f"^(?!{HEAD})": "model."}


@dataclass(frozen=True)
class Target:
    model_type: str
    class_name: str
    suits: Callable[[Architecture], bool]
    """Whether to write a config of this family. The first that suits is taken."""
    keys: Mapping[str, Key]
    """For the fields of `Architecture` that the config sets."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The fields that are the same in every model of the family, where they are not `Architecture`'s defaults."""
    renamings: Mapping[str, str] = field(default_factory=_LLAMA_NAMES.copy)
    qkv: str | None = None
    """How its files fuse queries, keys and values: `stacked`, `grouped` or not at all."""
    transposes: bool = False

    def in_files(self, tensors: Tensors, model: Architecture) -> TensorMap:
        """Return tensors that have the common names, as this family's files have them."""
        result: TensorMap = {}
        for name, tensor in tensors.items():
            if self.qkv and re.search(r"\.[kv]_proj\.", name):
                continue
            if self.qkv and ".q_proj." in name:
                parts = [tensors[name.replace(".q_proj.", f".{part}_proj.")] for part in "qkv"]
                count = model.heads if self.qkv == "grouped" else 1
                runs = [split(part, [part.shape[0] // count] * count, 0) for part in parts]
                tensor = concatenated([run for group in zip(*runs, strict=True) for run in group], 0)
            if self.transposes and name.startswith("layers.") and len(tensor.shape) == 2:
                tensor = transposed(tensor)
            for pattern, replacement in self.renamings.items():
                name = re.sub(pattern, replacement, name)
            result[name] = tensor
        return result


_MIXTRAL_NAMES = {r"\.mlp\.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_GPT2_NAMES = {
    "^embed_tokens": "wte",
    "^embed_positions": "wpe",
    "^norm": "ln_f",
    "^layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.q_proj": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
    f"^(?!{HEAD})": "transformer.",
}
_NEOX_NAMES = {
    "^embed_tokens": "embed_in",
    "^norm": "final_layer_norm",
    "self_attn.q_proj": "attention.query_key_value",
    "self_attn.o_proj": "attention.dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
    f"^(?!{HEAD})": "gpt_neox.",
    "^lm_head": "embed_out",
}

_SIZES: dict[str, Key] = {
    "vocab_size": ("vocab_size", None),
    "hidden_size": ("hidden_size", None),
    "layers": ("num_hidden_layers", None),
    "heads": ("num_attention_heads", None),
    "mlp_width": ("intermediate_size", 0),
    "max_positions": ("max_position_embeddings", 2048),
    "tied_head": ("tie_word_embeddings", False),
}
_LLAMA = _SIZES | {
    "key_value_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "activation": ("hidden_act", "silu"),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "rope_theta": ("rope_theta", 10_000),
    "rope_scaling": ("rope_scaling", None),
}
_BIASES: dict[str, Key] = {"qkv_bias": ("attention_bias", False), "output_bias": ("attention_bias", False)}
_QWEN = _LLAMA | {"sliding_window": ("sliding_window", 4096)}
_ROUTING: dict[str, Key] = {
    "experts": ("num_experts", None),
    "experts_per_token": ("num_experts_per_tok", None),
    "expert_width": ("moe_intermediate_size", None),
    "normalised_routing": ("norm_topk_prob", False),
}
_DEEPSEEK = _ROUTING | {
    "head_size": ("qk_nope_head_dim", 128),
    "rotary_size": ("qk_rope_head_dim", 64),
    "value_size": ("v_head_dim", 128),
    "kv_rank": ("kv_lora_rank", 512),
    "query_rank": ("q_lora_rank", 1536),
    "latent_rotary_pairs": ("rope_interleave", True),
    "experts": ("n_routed_experts", 256),
    "normalised_routing": ("norm_topk_prob", True),
    "routing_scale": ("routed_scaling_factor", 2.5),
    "expert_groups": ("n_group", 8),
    "groups_per_token": ("topk_group", 4),
}
_MIXTRAL = _LLAMA | {
    "norm_epsilon": ("rms_norm_eps", 1e-5),
    "rope_theta": ("rope_theta", 1e6),
    "sliding_window": ("sliding_window", None),
    "experts": ("num_local_experts", 8),
    "experts_per_token": ("num_experts_per_tok", 2),
    "expert_width": ("intermediate_size", None),
}
_GPT2 = _SIZES | {
    "hidden_size": ("n_embd", 768),
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "mlp_width": ("n_inner", None),
    "max_positions": ("n_positions", 1024),
    "tied_head": ("tie_word_embeddings", True),
    "activation": ("activation_function", "gelu_new"),
    "norm_epsilon": ("layer_norm_epsilon", 1e-5),
}
_NEOX = _SIZES | {
    "activation": ("hidden_act", "gelu"),
    "norm_epsilon": ("layer_norm_eps", 1e-5),
    "rope_theta": ("rotary_emb_base", 10_000),
    "rotary_share": ("rotary_pct", 0.25),
    "rope_scaling": ("rope_scaling", None),
    "parallel_residual": ("use_parallel_residual", True),
    "qkv_bias": ("attention_bias", True),
    "output_bias": ("attention_bias", True),
}
_LIKE_GPT = {"norm": "layer", "is_gated": False, "mlp_bias": True}

TARGETS = (
    Target(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        lambda model: model.kv_rank > 0,
        _LLAMA | _DEEPSEEK,
        {"router_function": "sigmoid"},
    ),
    Target(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        lambda model: model.shared_expert_gate,
        _QWEN
        | _ROUTING
        | {"shared_expert_width": ("shared_expert_intermediate_size", 5632), "qkv_bias": ("qkv_bias", True)},
        {"shared_expert_gate": True},
        {"shared_experts": "shared_expert", **_LLAMA_NAMES},
    ),
    Target(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        lambda model: model.experts > 0 and model.qk_norm,
        _QWEN | _BIASES | _ROUTING,
        {"qk_norm": True},
    ),
    Target(
        "mixtral", "MixtralForCausalLM", lambda model: model.experts > 0, _MIXTRAL, {}, _MIXTRAL_NAMES | _LLAMA_NAMES
    ),
    Target(
        "gpt2",
        "GPT2LMHeadModel",
        lambda model: model.positions == "learned",
        _GPT2,
        _LIKE_GPT | {"positions": "learned", "qkv_bias": True, "output_bias": True},
        _GPT2_NAMES,
        qkv="stacked",
        transposes=True,
    ),
    Target("gpt_neox", "GPTNeoXForCausalLM", lambda m: m.norm == "layer", _NEOX, _LIKE_GPT, _NEOX_NAMES, qkv="grouped"),
    Target(
        "qwen3",
        "Qwen3ForCausalLM",
        lambda model: model.qk_norm,
        _QWEN | _BIASES | {"head_size": ("head_dim", 128)},
        {"qk_norm": True},
    ),
    Target("qwen2", "Qwen2ForCausalLM", lambda m: m.qkv_bias and not m.output_bias, _QWEN, {"qkv_bias": True}),
    Target("mistral", "MistralForCausalLM", lambda model: model.sliding_window is not None, _QWEN),
    Target("llama", "LlamaForCausalLM", lambda _: True, _LLAMA | _BIASES | {"mlp_bias": ("mlp_bias", False)}),
)
