"""The tensors that have a row for each token, and changing their number of rows."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckpttools.errors import UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.models.config import EMBEDDING, HEAD, HEAD_BIAS, Config, set_wherever_present, text_config
from ckpttools.models.families.family import Family
from ckpttools.models.families.translation import renamed_for_memory
from ckpttools.models.quantised.signs import quantised_modules
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import InMemory, LazyTensor, TensorMap, Tensors, Window
from ckpttools.tensors.matrices import append_rows, slice_rows
from ckpttools.tensors.reductions import mean_row
from ckpttools.tensors.stream import same_bits
from ckpttools.wording import listed

_LOGIT_OFFSETS = "final_logits_bias"
PER_LAYER_TABLE, PER_LAYER_SIZE = "embed_tokens_per_layer.weight", "vocab_size_per_layer_input"


@dataclass(frozen=True)
class Vocabulary:
    rows: int
    embeddings: list[str]
    """One matrix, which an encoder and a decoder may each list again."""
    head: str | None
    """None where the files leave out a tied head, or the model has none."""
    biases: list[str]
    tables: list[str]
    """What else has a row for each token. Gemma 3n's per-layer table stops short until the vocabulary is resized."""
    is_tied: bool
    is_resizable: bool
    """False where the config, the embedding and the head disagree about the size, as some families do on purpose."""


def find_vocabulary(tensors: Tensors, config: Config) -> Vocabulary | None:
    """Return the tensors that tokens index, or None unless the model has exactly one token embedding."""
    stated = text_config(config).get("vocab_size")
    found = [name for name, tensor in tensors.items() if EMBEDDING.fullmatch(name) and len(tensor.shape) == 2]
    found = [name for name in found if tensors[name].shape[0] == stated] or found
    if not found or not all(same_bits(tensors[found[0]], tensors[name]) for name in found[1:]):
        return None
    embedding = tensors[found[0]]
    rows = embedding.shape[0]
    family = Family(config)
    matrices = [
        name for name, tensor in tensors.items() if len(tensor.shape) == 2 and tensor.shape[0] in (rows, stated)
    ]
    heads = list(filter(HEAD.fullmatch, matrices))
    if not heads and family.head:
        in_memory = renamed_for_memory([name for name in matrices if name not in found], family)
        heads = [name for name in in_memory if in_memory[name] == family.head]
    if heads[1:]:
        return None
    head = heads[0] if heads else None
    may_be_tied = config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings")) is not False
    per_token = [name for name, tensor in tensors.items() if tensor.shape[:1] == (rows,)]
    own_bias = head and head.removesuffix("weight") + "bias"
    biases = [n for n in per_token if (HEAD_BIAS.fullmatch(n) or n == own_bias) and len(tensors[n].shape) == 1]
    tables = [name for name in per_token if family.spare_rows(name) is not None and not name.endswith(PER_LAYER_TABLE)]
    tables += [name for name, tensor in tensors.items() if name.endswith(PER_LAYER_TABLE) and len(tensor.shape) == 2]
    return Vocabulary(
        rows,
        found,
        head,
        biases,
        [name for name in tables if name not in (*found, head, *biases)],
        is_tied=may_be_tied and (head is None or same_bits(tensors[head], embedding)),
        is_resizable=stated in (None, rows),
    )


def with_rows(tensor: LazyTensor, rows: int) -> LazyTensor:
    """Cut the tensor short, or continue it with the mean row, which keeps new logits among the old ones."""
    if rows <= tensor.shape[0]:
        return tensor if rows == tensor.shape[0] else slice_rows(tensor, 0, rows)
    return append_rows(tensor, mean_row(tensor), rows - tensor.shape[0])


def no_mean_row(name: str, path: Path) -> UnsupportedError:
    message = f"{name} in {path} gives each token whole numbers, such as its experts, and new tokens have none."
    return UnsupportedError(
        "unsupported", message, "Use tokens that the vocabulary has, such as its reserved ones.", path
    )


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
        if config.get("decoder_vocab_size") == vocabulary.rows or config.get("share_encoder_decoder_embeddings"):
            config["decoder_vocab_size"] = rows
    tables = vocabulary.tables if rows != vocabulary.rows else []
    listing = (*vocabulary.embeddings, vocabulary.head, *vocabulary.biases, *tables)
    names = [name for name in listing if name and name in tensors]
    if whole := [name for name in tables if not tensors[name].dtype.is_float and tensors[name].shape[0] < rows]:
        raise no_mean_row(whole[0], path)
    weights = (f"{module}.weight" for module in quantised_modules(tensors))
    packed = [name for name in weights if HEAD.fullmatch(name) or EMBEDDING.fullmatch(name)]
    if packed := packed or [name for name in names if not (tensors[name].dtype.is_float or name in tables)]:
        message = f"{path} holds {listed(packed)} in quantised form, so no rows can be added."
        raise UnsupportedError("quantised", message, UseOption("Dequantise it with {}.", "dtype", "bf16"), path)
    resized = {tensors[name]: with_rows(tensors[name], rows) for name in names}
    tensors.update({name: resized[tensors[name]] for name in names})
    if per_layer := [name for name in vocabulary.tables if name.endswith(PER_LAYER_TABLE)]:
        set_wherever_present(config, PER_LAYER_SIZE, tensors[per_layer[0]].shape[0])
    if (offsets := tensors.get(_LOGIT_OFFSETS)) is not None and offsets.numel != rows:
        column = Window(offsets, 0, (offsets.numel,))
        padded = append_rows(column, InMemory(np.zeros(1, np.float32), FLOAT32), max(0, rows - offsets.numel))
        tensors[_LOGIT_OFFSETS] = Window(padded, 0, (1, rows))
