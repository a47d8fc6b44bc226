"""A decoder's sizes and settings, in terms that belong to no trainer and no family."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckpttools.tensors.lazy import Shape, Tensors

EMBEDDING, POSITIONS, HEAD = "embed_tokens.weight", "embed_positions.weight", "lm_head.weight"


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    key_value_heads: int
    head_size: int
    max_positions: int
    mlp_width: int = 0
    activation: str = "silu"
    is_gated: bool = True
    norm: str = "rms"
    """Or `layer`, which also has a bias."""
    norm_epsilon: float = 1e-5
    positions: str = "rotary"
    """Or `learned`."""
    rope_theta: float = 10_000
    rotary_share: float = 1
    rope_scaling: dict[str, Any] | None = None
    sliding_window: int | None = None
    parallel_residual: bool = False
    tied_head: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    shared_expert_width: int = 0
    shared_expert_gate: bool = False
    expert_layers: tuple[int, ...] = ()
    router_function: str = "softmax"
    normalised_routing: bool = True
    routing_scale: float = 1
    expert_groups: int = 1
    groups_per_token: int = 1

    kv_rank: int = 0
    """Above 0 for latent attention, where `head_size` leaves out the rotary part."""
    query_rank: int = 0
    rotary_size: int = 0
    value_size: int = 0
    latent_rotary_pairs: bool = True


def shown_by_shapes(tensors: Tensors) -> dict[str, Any]:
    """Return the fields that tensors under the common names show, before any of them is split."""
    first: dict[str, Shape] = {}
    layers: dict[int, set[str]] = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"layers\.(\d+)\.(.+)", name):
            layers.setdefault(int(match[1]), set()).add(match[2])
            first.setdefault(match[2], tensor.shape)

    def size(name: str, axis: int) -> int:
        return first[name][axis] if len(first.get(name, ())) > axis else 0

    mlp = "mlp." if size("mlp.down_proj.weight", 1) else "mlp.experts.0."
    return {
        "vocab_size": tensors[EMBEDDING].shape[0],
        "hidden_size": tensors[EMBEDDING].shape[-1],
        "layers": max(layers, default=-1) + 1,
        "mlp_width": size("mlp.down_proj.weight", 1),
        "is_gated": size(f"{mlp}gate_up_proj.weight", 0) != size(f"{mlp}down_proj.weight", 1),
        "tied_head": HEAD not in tensors,
        "qkv_bias": "self_attn.qkv_proj.bias" in first or "self_attn.q_proj.bias" in first,
        "output_bias": "self_attn.o_proj.bias" in first,
        "mlp_bias": "mlp.down_proj.bias" in first,
        "qk_norm": "self_attn.k_norm.weight" in first,
        "experts": size("mlp.gate.weight", 0),
        "expert_width": size("mlp.experts.0.down_proj.weight", 1),
        "shared_expert_width": size("mlp.shared_experts.down_proj.weight", 1),
        "shared_expert_gate": "mlp.shared_expert_gate.weight" in first,
        "expert_layers": tuple(sorted(index for index, names in layers.items() if "mlp.gate.weight" in names)),
    } | ({"max_positions": tensors[POSITIONS].shape[0]} if POSITIONS in tensors else {})


def wanted_shapes(model: Architecture) -> dict[str, Shape]:
    """Return every tensor that such a model has, under the common names."""
    width = model.hidden_size
    shapes = {EMBEDDING: (model.vocab_size, width), **dict(_norm("norm", width, model))}
    shapes |= {} if model.tied_head else {HEAD: (model.vocab_size, width)}
    shapes |= {POSITIONS: (model.max_positions, width)} if model.positions == "learned" else {}
    for index in range(model.layers):
        mlp = _experts(model) if index in model.expert_layers else _mlp("mlp", model.mlp_width, model)
        norms = (*_norm("input_layernorm", width, model), *_norm("post_attention_layernorm", width, model))
        shapes |= {f"layers.{index}.{name}": shape for name, shape in (*norms, *_attention(model), *mlp)}
    return shapes


def _norm(name: str, size: int, model: Architecture) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (size,)
    if model.norm == "layer":
        yield f"{name}.bias", (size,)


def _linear(name: str, rows: int, columns: int, has_bias: bool = False) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (rows, columns)
    if has_bias:
        yield f"{name}.bias", (rows,)


def _attention(model: Architecture) -> Iterator[tuple[str, Shape]]:
    width, heads, size = model.hidden_size, model.heads, model.head_size
    yield from _linear("self_attn.o_proj", width, heads * (model.value_size or size), model.output_bias)
    if not model.kv_rank:
        for part, count in (("q", heads), ("k", model.key_value_heads), ("v", model.key_value_heads)):
            yield from _linear(f"self_attn.{part}_proj", count * size, width, model.qkv_bias)
        for part in "qk" if model.qk_norm else "":
            yield from _norm(f"self_attn.{part}_norm", size, model)
        return
    query_rows = heads * (size + model.rotary_size)
    if model.query_rank:
        yield from _linear("self_attn.q_a_proj", model.query_rank, width)
        yield from _norm("self_attn.q_a_layernorm", model.query_rank, model)
    yield from _linear(
        "self_attn.q_b_proj" if model.query_rank else "self_attn.q_proj", query_rows, model.query_rank or width
    )
    yield from _linear("self_attn.kv_a_proj_with_mqa", model.kv_rank + model.rotary_size, width)
    yield from _norm("self_attn.kv_a_layernorm", model.kv_rank, model)
    yield from _linear("self_attn.kv_b_proj", heads * (size + model.value_size), model.kv_rank)


def _mlp(name: str, inner: int, model: Architecture) -> Iterator[tuple[str, Shape]]:
    for part in ("gate", "up") if model.is_gated else ("up",):
        yield from _linear(f"{name}.{part}_proj", inner, model.hidden_size, model.mlp_bias)
    yield from _linear(f"{name}.down_proj", model.hidden_size, inner, model.mlp_bias)


def _experts(model: Architecture) -> Iterator[tuple[str, Shape]]:
    yield from _linear("mlp.gate", model.experts, model.hidden_size)
    if model.router_function == "sigmoid":
        yield "mlp.gate.e_score_correction_bias", (model.experts,)
    for index in range(model.experts):
        yield from _mlp(f"mlp.experts.{index}", model.expert_width, model)
    if model.shared_expert_width:
        yield from _mlp("mlp.shared_experts", model.shared_expert_width, model)
    if model.shared_expert_gate:
        yield from _linear("mlp.shared_expert_gate", 1, model.hidden_size)
