"""Megatron-Bridge saves no arguments. Its `run_config.yaml` has the same facts, mostly under the same names."""

from __future__ import annotations

import re
from typing import Any

from ckpttools.formats.tree import mapping_of
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import read_yaml_object

RUN_CONFIG = "run_config.yaml"

# Other providers change the computation in their code, as Gemma's scales the embedding.
_PLAIN_PROVIDER = re.compile(
    r"(GPT|MLA|(Code)?Llama(2|3\d?)?|Mistral(Small3)?|Qwen(25?|3|3MoE)|DeepSeek(V\d(Lite)?)?|Moonlight|KimiK2)"
    r"(Model)?Provider\w*"
)
_PLAIN_SPEC = re.compile(r"megatron\.(core\.models\.gpt\.gpt_layer_specs|bridge\.models\.gpt_provider)\.")
_RENAMED = {
    "num_moe_experts": "num_experts",
    "bias_activation_fusion": "bias_gelu_fusion",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    # Before `rope_scaling`, only the providers of Llama 3.1 and later had this.
    "scale_factor": "rope_scaling_factor",
}
_ACTIVATIONS = ("silu", "gelu", "openai_gelu", "fast_gelu", "squared_relu")
_YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim")


def bridge_arguments(file: SourceFile) -> dict[str, Any]:
    """Return the model's settings as Megatron-LM's arguments, or nothing if the file has none."""
    model = mapping_of(read_yaml_object(file).get("model"))
    if type(model.get("num_attention_heads")) is not int:
        return {}
    args = model | {new: model[old] for old, new in _RENAMED.items() if old in model}
    if model.get("position_embedding_type") == "yarn":
        args |= {name: model.get(f"yarn_{name}") for name in _YARN}
    provider, activation = (_target(item).rpartition(".")[2] for item in (model, model.get("activation_func")))
    spec = _target(model.get("transformer_layer_spec"))
    return args | {
        "untie_embeddings_and_output_weights": not model.get("share_embeddings_and_output_weights", True),
        "use_rope_scaling": model.get("rope_scaling") or "scale_factor" in model,
        "rope_type": model.get("rope_type"),
        "swiglu": activation == "silu",
        "squared_relu": activation == "squared_relu",
        "openai_gelu": activation in ("openai_gelu", "fast_gelu"),
        "unknown_activation": None if activation in _ACTIVATIONS else activation or "unnamed",
        "unknown_provider": None if _PLAIN_PROVIDER.fullmatch(provider) else provider or "unnamed",
        "spec": None if _PLAIN_SPEC.match(spec) else spec,
    }


def _target(item: object) -> str:
    return str(mapping_of(item).get("_target_", ""))
