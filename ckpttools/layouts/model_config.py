"""Keeping config.json true to the weights beside it."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import TensorMap
from ckpttools.tensors.stream import same_bits

Config = dict[str, Any]

EMBEDDING_NAMES = ("embed_tokens", "wte", "word_embeddings", "embed_in", "shared", "tok_embeddings")
_RARER_EMBEDDINGS = r"tokens_embed|embed_token|(backbone|rwkv)\.embeddings|transformer\.w"
EMBEDDING = re.compile(rf"(.+\.)?({'|'.join(EMBEDDING_NAMES)}|{_RARER_EMBEDDINGS})\.weight")
_HEAD = (
    r"(.+\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|output_layer|output_projection)"
    r"|output|proj_out|decoder|head|generator_lm_head"
)
HEAD = re.compile(rf"({_HEAD})\.weight")
HEAD_BIAS = re.compile(rf"({_HEAD}|(.+\.)?predictions)\.bias")
# transformers leaves out tied heads of other names too, but only these are known to load without.
_HEAD_NAMES = ("lm_head.weight", "embed_out.weight", "language_model.lm_head.weight")


def text_config(config: Config) -> Config:
    """The part that describes the language model: all of it, except in a multimodal model."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def architecture(config: Config) -> str:
    """The name of the model's class; empty if the config gives none."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def can_generate(config: Config) -> bool:
    return architecture(config).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))


def set_wherever_present(config: Config, key: str, value: object) -> None:
    """Set a field of the language model, and its copy at the top level if there is one."""
    text_config(config)[key] = value
    if key in config:
        config[key] = value


def set_dtype(config: Config, dtype: DType) -> None:
    """`dtype` replaced `torch_dtype` in transformers 4.56; writing both serves every release."""
    config["dtype"] = config["torch_dtype"] = dtype.name
    for name, nested in config.items():
        if isinstance(nested, dict) and name != "quantization_config" and {"dtype", "torch_dtype"} & nested.keys():
            set_dtype(nested, dtype)


def main_dtype(tensors: TensorMap) -> DType | None:
    """The floating dtype with the most elements."""
    elements: Counter[DType] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_float:
            elements[tensor.dtype] += tensor.numel
    return elements.most_common(1)[0][0] if elements else None


def embedding_name(tensors: TensorMap) -> str | None:
    """The token embedding, if there is exactly one."""
    found = {t: name for name, t in reversed(tensors.items()) if EMBEDDING.fullmatch(name) and len(t.shape) == 2}
    return next(iter(found.values())) if len(found) == 1 else None


def ties_embeddings(config: Config) -> bool:
    """False when the config does not say, since the default depends on the model family."""
    return config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings")) is True


def set_untied(config: Config) -> None:
    """At both levels of a multimodal config, since releases differ in which one they obey."""
    config["tie_word_embeddings"] = text_config(config)["tie_word_embeddings"] = False


def fit_to_weights(config: Config, tensors: TensorMap) -> list[str]:
    """Correct what would make `from_pretrained` fail, round the weights or drop one. Returns warnings."""
    warnings = []
    # This entry would send the loader to a file that is not ours.
    config.pop("transformers_weights", None)
    if (dtype := main_dtype(tensors)) and "quantization_config" not in config:
        set_dtype(config, dtype)
    embedding = embedding_name(tensors)
    if embedding is None:
        return []
    rows, stated = tensors[embedding].shape[0], text_config(config).get("vocab_size")
    if type(stated) is int and stated != rows:
        # Some families keep extra rows on purpose, so a config that came with its weights is left alone.
        warnings.append(f"config.json says vocab_size {stated}, but {embedding} has {rows} rows.")
    head = next((n for n, t in tensors.items() if HEAD.fullmatch(n) and t.shape == tensors[embedding].shape), None)
    if head and ties_embeddings(config) and not same_bits(tensors[head], tensors[embedding]):
        set_untied(config)
        warnings.append(f"{head} differs from {embedding}, so tie_word_embeddings is now false in config.json.")
    return warnings


def adopt_vocab_size(config: Config, tensors: TensorMap) -> list[str]:
    """For a config borrowed from the base model, whose embeddings the training may have resized. Returns warnings."""
    embedding, stated = embedding_name(tensors), text_config(config).get("vocab_size")
    if embedding is None or type(stated) is not int or stated == (rows := tensors[embedding].shape[0]):
        return []
    set_wherever_present(config, "vocab_size", rows)
    return [
        f"{embedding} has {rows} rows, not {stated}, so vocab_size was changed in config.json. "
        "If the training added tokens, the model needs the tokenizer that the training saved."
    ]


def without_tied_head(config: Config, tensors: TensorMap) -> TensorMap:
    """transformers leaves out of safetensors a head that the config ties to the embedding."""
    embedding = embedding_name(tensors)
    if embedding is None or not ties_embeddings(config):
        return tensors
    return {name: t for name, t in tensors.items() if not (name in _HEAD_NAMES and t is tensors[embedding])}
