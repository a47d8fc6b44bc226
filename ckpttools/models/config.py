"""Reading and setting the fields of config.json that describe the weights."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import Tensors

Config = dict[str, Any]

EMBEDDING_NAMES = ("embed_tokens", "wte", "word_embeddings", "embed_in", "shared", "tok_embeddings")
_RARER_EMBEDDINGS = r"tokens_embed|embed_token|embeddings\.token_embedding|(backbone|rwkv)\.embeddings|transformer\.w"
EMBEDDING = re.compile(rf"(.+\.)?({'|'.join(EMBEDDING_NAMES)}|{_RARER_EMBEDDINGS})\.weight")
_HEAD = (
    r"(.+\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|output_layer|output_projection)"
    r"|output|proj_out|decoder|head|generator_lm_head"
)
HEAD = re.compile(rf"({_HEAD})\.weight")
HEAD_BIAS = re.compile(rf"({_HEAD}|(.+\.)?predictions)\.bias")
CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
# transformers leaves out tied heads of other names too, but only these are known to load without.
_HEAD_NAMES = ("lm_head.weight", "embed_out.weight", "language_model.lm_head.weight")


def text_config(config: Config) -> Config:
    """Return the part that describes the language model: all of it, except in a multimodal model."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def hidden_size(config: Config) -> int | None:
    fields = text_config(config)
    width = next((fields[key] for key in ("hidden_size", "n_embd", "d_model") if key in fields), None)
    return width if type(width) is int else None


def architecture(config: Config) -> str:
    """Return the name of the model's class, which is empty if the config gives none."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def is_conv1d(name: str, config: Config) -> bool:
    """Return True for a weight that GPT-2 and its like store as [in, out]."""
    leaf = name.removesuffix(".weight").rpartition(".")[2]
    return leaf in CONV1D_MODULES and text_config(config).get("model_type") in CONV1D_FAMILIES


def can_generate(config: Config) -> bool:
    return architecture(config).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))


def set_wherever_present(config: Config, key: str, value: object) -> None:
    """Set a field of the language model, and its copy at the top level if there is one."""
    text_config(config)[key] = value
    if key in config:
        config[key] = value


def set_dtype(config: Config, dtype: DType) -> None:
    """Set both `dtype` and `torch_dtype`, which it replaced in transformers 4.56."""
    config["dtype"] = config["torch_dtype"] = dtype.name
    for name, nested in config.items():
        if isinstance(nested, dict) and name != "quantization_config" and {"dtype", "torch_dtype"} & nested.keys():
            set_dtype(nested, dtype)


def main_dtype(tensors: Tensors) -> DType | None:
    """Return the floating dtype with the most elements."""
    elements: Counter[DType] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_float:
            elements[tensor.dtype] += tensor.numel
    return elements.most_common(1)[0][0] if elements else None


def embedding_name(tensors: Tensors) -> str | None:
    """Return the name of the token embedding, if there is exactly one."""
    found = {t: name for name, t in reversed([*tensors.items()]) if EMBEDDING.fullmatch(name) and len(t.shape) == 2}
    return next(iter(found.values())) if len(found) == 1 else None


def ties_embeddings(config: Config) -> bool:
    """Return True only if the config says so, since the default depends on the model family."""
    return config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings")) is True


def set_untied(config: Config) -> None:
    """Untie the head at both levels of a multimodal config, since releases differ in which one they obey."""
    config["tie_word_embeddings"] = text_config(config)["tie_word_embeddings"] = False


def without_tied_head(config: Config, tensors: Tensors) -> Tensors:
    """Drop a head that the config ties to the embedding, as transformers does in safetensors."""
    embedding = embedding_name(tensors)
    if embedding is None or not ties_embeddings(config):
        return tensors
    return {name: t for name, t in tensors.items() if not (name in _HEAD_NAMES and t is tensors[embedding])}
