"""The tensors that have a row for each token, and changing their number of rows."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckpttools.errors import UnsupportedError
from ckpttools.layouts.model_config import EMBEDDING, HEAD, HEAD_BIAS, Config, set_wherever_present, text_config
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import InMemory, LazyTensor, TensorMap, Window
from ckpttools.tensors.matrices import append_rows, slice_rows
from ckpttools.tensors.reductions import mean_row
from ckpttools.tensors.stream import same_bits
from ckpttools.wording import listed

_LOGIT_OFFSETS = "final_logits_bias"
_PER_LAYER_TABLE = "embed_tokens_per_layer.weight"


@dataclass(frozen=True)
class Vocabulary:
    rows: int
    embeddings: list[str]
    """One matrix, which an encoder and a decoder may each list again."""
    head: str | None
    """None where the files leave out a tied head, or the model has none."""
    biases: list[str]
    tables: list[str]
    """Gemma 4 also looks each token up in a table with a part for every layer."""
    is_tied: bool
    is_resizable: bool
    """False where the config, the embedding and the head disagree about the size, as some families do on purpose."""


def find_vocabulary(tensors: TensorMap, config: Config) -> Vocabulary | None:
    """None unless the model has exactly one token embedding."""
    stated = text_config(config).get("vocab_size")
    found = [name for name, tensor in tensors.items() if EMBEDDING.fullmatch(name) and len(tensor.shape) == 2]
    found = [name for name in found if tensors[name].shape[0] == stated] or found
    if not found or not all(same_bits(tensors[found[0]], tensors[name]) for name in found[1:]):
        return None
    embedding = tensors[found[0]]
    rows = embedding.shape[0]
    heads = [n for n, t in tensors.items() if HEAD.fullmatch(n) and len(t.shape) == 2 and t.shape[0] in (rows, stated)]
    if heads[1:]:
        return None
    head = heads[0] if heads else None
    may_be_tied = config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings")) is not False
    return Vocabulary(
        rows,
        found,
        head,
        [name for name, tensor in tensors.items() if HEAD_BIAS.fullmatch(name) and tensor.shape == (rows,)],
        [name for name, tensor in tensors.items() if name.endswith(_PER_LAYER_TABLE) and tensor.shape[:1] == (rows,)],
        is_tied=may_be_tied and (head is None or same_bits(tensors[head], embedding)),
        is_resizable=stated in (None, rows),
    )


def with_rows(tensor: LazyTensor, rows: int) -> LazyTensor:
    """Cut short, or continued with the mean row, which keeps a new token's logit among those of the old ones."""
    if rows <= tensor.shape[0]:
        return tensor if rows == tensor.shape[0] else slice_rows(tensor, 0, rows)
    return append_rows(tensor, mean_row(tensor), rows - tensor.shape[0])


def resize_vocabulary(tensors: TensorMap, config: Config, vocabulary: Vocabulary, rows: int, path: Path) -> None:
    """Give `rows` rows to each of the vocabulary's tensors, and say so in the config. Tied ones stay tied."""
    if rows != vocabulary.rows:
        if not vocabulary.is_resizable:
            raise UnsupportedError(
                "unsupported",
                f"{path} cannot be resized: its config says vocab_size {text_config(config)['vocab_size']}, "
                f"but {vocabulary.embeddings[0]} has {vocabulary.rows} rows.",
                "Correct config.json if it is wrong. If the family keeps extra rows, resize it with transformers.",
                path,
            )
        set_wherever_present(config, "vocab_size", rows)
        if config.get("decoder_vocab_size") == vocabulary.rows:
            config["decoder_vocab_size"] = rows
        if vocabulary.tables:
            set_wherever_present(config, "vocab_size_per_layer_input", rows)
    listing = (*vocabulary.embeddings, vocabulary.head, *vocabulary.biases, *vocabulary.tables)
    names = [name for name in listing if name and name in tensors]
    if packed := [name for name in names if not tensors[name].dtype.is_float]:
        message = f"{path} holds {listed(packed)} in quantised form, so no rows can be added."
        raise UnsupportedError("quantised", message, "Use the full-precision model.", path)
    resized = {tensors[name]: with_rows(tensors[name], rows) for name in names}
    tensors.update({name: resized[tensors[name]] for name in names})
    if (offsets := tensors.get(_LOGIT_OFFSETS)) is not None and offsets.numel != rows:
        column = Window(offsets, 0, (offsets.numel,))
        padded = append_rows(column, InMemory(np.zeros(1, np.float32), FLOAT32), max(0, rows - offsets.numel))
        tensors[_LOGIT_OFFSETS] = Window(padded, 0, (1, rows))
