"""The trainers' names for their tensors, and the common ones, which are close to Llama's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from ckpttools.tensors.axes import reshaped, unstacked
from ckpttools.tensors.lazy import LazyTensor, TensorMap, Tensors

# In a common name, `*` stands for an axis along which the trainer has stacked layers or experts.
_OUTER = {
    r"(embedding\.)?(word|tok)_embeddings": "embed_tokens",
    r"(embedding\.)?position_embeddings": "embed_positions",
    r"((decoder|encoder|transformer)\.)?(final_layernorm|final_norm|norm)": "norm",
    r"output_layer|output|lm_head|final_linear": "lm_head",
}
_ATTENTION = {
    r"linear_qkv|query_key_value|qkv_linear\.wqkv": "qkv_proj",
    r"(?:qkv_linear\.)?w([qkv])": r"\1_proj",
    r"linear_proj|dense|wo": "o_proj",
    r"([qk])_(?:layer)?norm": r"\1_norm",
    r"linear_q_proj": "q_proj",
    r"linear_q_down_proj|wq_a": "q_a_proj",
    r"linear_q_up_proj\.layer_norm": "q_norm",
    r"linear_q_up_proj|wq_b": "q_b_proj",
    r"linear_kv_down_proj|wkv_a": "kv_a_proj_with_mqa",
    r"linear_kv_up_proj\.layer_norm|kv_layernorm|kv_norm": "kv_a_layernorm",
    r"linear_kv_up_proj|(inner_attention\.)?wkv_b": "kv_b_proj",
}
_PROJECTIONS = {
    # Without a gate, the first of these is the up projection alone.
    r"linear_fc1|dense_h_to_4h|linear1|w13": "gate_up_proj",
    r"linear_fc1_w|w1": "gate_proj",
    r"linear_fc1_v|w3": "up_proj",
    r"linear_fc2|dense_4h_to_h|linear2|w2": "down_proj",
}
_HOLDERS = {
    "": "",
    r"(?:experts\.experts|experts|routed_experts(?:\.inner_experts)?)\.": "experts.*.",
    r"experts\.(?:local_)?experts\.(\d+)\.": r"experts.\1.",
    r"shared_experts\.": "shared_experts.",
}
_IN_LAYER = {
    r"input_layernorm|input_norm|attention_norm|self_attention\.linear_qkv\.layer_norm": "input_layernorm",
    r"post_attention_(layer)?norm|pre_mlp_layernorm|ffn_norm|mlp\.linear_fc1\.layer_norm": "post_attention_layernorm",
    r"(mlp|moe|feed_forward)\.router(\.gate)?": "mlp.gate",
    r"mlp\.shared_experts\.gate": "mlp.shared_expert_gate",
    **{rf"(?:self_)?attention\.(?:{old})": f"self_attn.{new}" for old, new in _ATTENTION.items()},
    **{
        rf"(?:mlp|moe|feed_forward)\.{holder}(?:{old})": f"mlp.{new_holder}{new}"
        for holder, new_holder in _HOLDERS.items()
        for old, new in _PROJECTIONS.items()
    },
}
_SPELLINGS = {
    r"^((module|model|_orig_mod|language_model)\.)+|_checkpoint_wrapped_module\.|_orig_mod\.": "",
    r"(layer_norm|gate)_(weight|bias)$": r"\1.\2",
    r"\.experts\.(linear_fc[12]\.(?:weight|bias))(\d+)": r".experts.experts.\2.\1",
    r"\.(weight|bias)_([wv])$": r"_\2.\1",
    r"\.scale$": ".weight",
    r"(experts\.w[123])(_EFD|_EDF)?$": r"\1.weight",
}
_ROUTER_BIAS = re.compile(r"(mlp\.router|moe|feed_forward)\.expert_bias(_E)?")
_LAYER = re.compile(r"((decoder|encoder|transformer)\.)?layers\.((?P<index>\d+)\.)?(?P<rest>.+)")
_NO_WEIGHT = re.compile(
    r"(.*\.)?(_extra_state\d*|inv_freq|freqs_cis|rope\.(freqs|cache)|rope_cache|(local_)?tokens_per_expert(_E)?)"
    r"|(.*\.)?word_embeddings_for_head\.weight"
)
_NUMBERED = re.compile(r"(sequential\.)?(?P<place>\d+|tied_modules\.\w+)\.(?P<rest>.+)")


def is_no_weight(name: str) -> bool:
    """Return True for a buffer that models compute anew, a statistic, or a pipeline's copy of the embedding."""
    return bool(_NO_WEIGHT.fullmatch(name))


def common_name(name: str) -> str | None:
    """Return the common name of a trainer's tensor, or None if no rule knows it."""
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    if not (layer := _LAYER.fullmatch(name)):
        return _renamed(name, is_in_layer=False)
    rest = _renamed(layer["rest"], is_in_layer=True)
    return rest and f"layers.{layer['index'] or '*'}.{rest}"


def by_pipeline_place(names: Iterable[str]) -> dict[str, str]:
    """Return names that `common_name` knows, for those which count a DeepSpeed pipeline's modules. Others stay."""
    matches = {name: _NUMBERED.fullmatch(name) for name in names}
    places = {m["place"] for m in matches.values() if m and m["place"].isdecimal() and "attention" in m["rest"]}
    first = min(map(int, places), default=0)

    def renamed(match: re.Match[str]) -> str:
        if match["place"] in places:
            return f"layers.{int(match['place']) - first}.{match['rest']}"
        return match["rest"] if "." in match["rest"] else f"norm.{match['rest']}"

    return {name: renamed(match) if match else name for name, match in matches.items()}


def has_megatrons_names(tensors: Iterable[str]) -> bool:
    """Return True for the names of Megatron, or of a trainer that descends from it."""
    names = by_pipeline_place(tensors).values()
    telling = [
        name for name in names if re.search(r"word_embeddings\.w|query_key_value\.w|linear_(qkv|kv_up_proj)\.w", name)
    ]
    common = [common_name(name) or "" for name in telling]
    return "embed_tokens.weight" in common and any(name.startswith("layers.") for name in common)


def under_common_names(tensors: Tensors) -> tuple[TensorMap, list[str]]:
    """Return each layer's and each expert's tensors, and the names that no rule knows or that repeat another."""
    common: TensorMap = {}
    unknown = []
    for name, plain in by_pipeline_place(name for name in tensors if not is_no_weight(name)).items():
        new, tensor = common_name(plain), tensors[name]
        if new is None or len(tensor.shape) <= new.count("*"):
            unknown.append(name)
            continue
        for part_name, part in _unstacked(new, tensor):
            if name.endswith("w13.weight") and len(part.shape) == 3:
                part = reshaped(part, (2 * part.shape[1], part.shape[2]))
            # The last stage of a pipeline has a tied embedding again.
            if part_name in common and not part_name.startswith("embed_"):
                unknown.append(name)
            common.setdefault(part_name, part)
    if any(name.endswith("kv_b_proj.weight") for name in common):
        common = {name.replace(".q_norm.", ".q_a_layernorm."): tensor for name, tensor in common.items()}
    return common, list(dict.fromkeys(unknown))


@lru_cache(maxsize=1 << 14)
def _renamed(name: str, *, is_in_layer: bool) -> str | None:
    if is_in_layer and _ROUTER_BIAS.fullmatch(name):
        return "mlp.gate.e_score_correction_bias"
    module, _, parameter = name.rpartition(".")
    for pattern, new in (_IN_LAYER if is_in_layer else _OUTER).items() if parameter in ("weight", "bias") else ():
        if match := re.fullmatch(pattern, module):
            return f"{match.expand(new)}.{parameter}"
    return None


def _unstacked(name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    if "*" not in name:
        yield name, tensor
        return
    for index, part in enumerate(unstacked(tensor, 0)):
        yield from _unstacked(name.replace("*", str(index), 1), part)
