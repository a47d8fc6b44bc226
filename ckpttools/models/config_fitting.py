"""Keeping config.json true to the weights beside it."""

from __future__ import annotations

from ckpttools.log import Log
from ckpttools.models.config import (
    HEAD,
    Config,
    embedding_name,
    main_dtype,
    set_dtype,
    set_untied,
    set_wherever_present,
    text_config,
    ties_embeddings,
)
from ckpttools.models.families.family import Family
from ckpttools.models.older_config import add_older_spellings
from ckpttools.models.parts import is_diffusers
from ckpttools.models.vocabulary import PER_LAYER_SIZE, PER_LAYER_TABLE, with_rows
from ckpttools.tensors.lazy import Tensors, cast
from ckpttools.tensors.stream import same_bits
from ckpttools.wording import counted


def fit_to_weights(config: Config, tensors: Tensors, log: Log) -> None:
    """Correct what would make `from_pretrained` fail, round the weights or drop one."""
    # This entry would send the loader to a file that is not ours.
    config.pop("transformers_weights", None)
    if is_diffusers(config):  # diffusers records no dtype, and warns of fields that it does not know.
        return
    add_older_spellings(config)
    if (dtype := main_dtype(tensors)) and "quantization_config" not in config:
        set_dtype(config, dtype)
    embedding = embedding_name(tensors)
    if embedding is None:
        return
    if _other_vocab_size(config, tensors, embedding) is not None:
        # A config that came with its weights is left alone.
        stated, rows = text_config(config)["vocab_size"], tensors[embedding].shape[0]
        log.warn(f"config.json says vocab_size {stated}, but {embedding} has {rows} rows.")
    head = next((n for n, t in tensors.items() if HEAD.fullmatch(n) and t.shape == tensors[embedding].shape), None)
    if head and ties_embeddings(config) and not same_bits(tensors[head], tensors[embedding]):
        set_untied(config)
        log.warn(f"{head} differs from {embedding}, so tie_word_embeddings is now false in config.json.")


def adopt_vocab_size(config: Config, tensors: Tensors, log: Log) -> None:
    """Set `vocab_size` in a config borrowed from the base model, whose embeddings training may have resized."""
    table = next((tensor for name, tensor in tensors.items() if name.endswith(PER_LAYER_TABLE) and tensor.shape), None)
    if table is not None and PER_LAYER_SIZE in text_config(config):
        set_wherever_present(config, PER_LAYER_SIZE, table.shape[0])
    embedding = embedding_name(tensors)
    if embedding is None or (size := _other_vocab_size(config, tensors, embedding)) is None:
        return
    stated = text_config(config)["vocab_size"]
    set_wherever_present(config, "vocab_size", size)
    log.warn(
        f"{embedding} has {tensors[embedding].shape[0]} rows, so vocab_size was changed from {stated} to {size} in "
        "config.json. If the training added tokens, the model needs the tokenizer that the training saved."
    )


def with_spare_rows(config: Config, tensors: Tensors, log: Log) -> Tensors:
    """Give an embedding back the spare rows of its family. Resizing drops them, and the model then does not load."""
    embedding, stated = embedding_name(tensors), text_config(config).get("vocab_size")
    if embedding is None or tensors[embedding].shape[0] != stated or not tensors[embedding].dtype.is_float:
        return tensors
    if not (spare := Family(config).spare_rows(embedding)):
        return tensors
    log.note(f"{embedding} gets the {counted(spare, 'spare row')} that this family keeps beyond vocab_size.")
    return {**tensors, embedding: cast(with_rows(tensors[embedding], stated + spare), tensors[embedding].dtype)}


def _other_vocab_size(config: Config, tensors: Tensors, embedding: str) -> int | None:
    """Return the `vocab_size` that the tensors have, unless the config says so. Some families keep spare rows."""
    rows, stated = tensors[embedding].shape[0], text_config(config).get("vocab_size")
    if type(stated) is not int:
        return None
    if _has_head_of(rows, tensors):
        spare: int | None = 0
    elif (spare := Family(config).spare_rows(embedding)) is None:
        spare = max(0, rows - stated) if _has_head_of(stated, tensors) else 0
    size = rows - (spare or 0)
    return None if size == stated else size


def _has_head_of(rows: int, tensors: Tensors) -> bool:
    return any(HEAD.fullmatch(name) and tensor.shape[:1] == (rows,) for name, tensor in tensors.items())
