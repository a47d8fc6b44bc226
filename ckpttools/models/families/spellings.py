"""The ways in which two files of one architecture differ in their names, although transformers loads both alike."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ckpttools.log import Log
from ckpttools.models.config import Config, text_config
from ckpttools.models.families.family import Family
from ckpttools.tensors.lazy import LazyTensor, Tensors
from ckpttools.tensors.stream import same_bits
from ckpttools.wording import listed

# A training state holds these buffers, but transformers computes them anew and leaves them out of a model's files.
COMPUTED_BUFFERS = (
    ".inv_freq",
    ".original_inv_freq",
    ".position_ids",
    ".token_type_ids",
    ".masked_bias",
    ".attn.bias",
)


def under_prefix_of(own: Collection[str], base: Tensors, family: Family) -> Tensors:
    """Name the base's tensors as the model does, where only one of the two was saved with a head."""
    prefix = f"{family.prefix}."
    bare = {name.removeprefix(prefix): tensor for name, tensor in base.items()}
    prefixed = {prefix + name: tensor for name, tensor in base.items()}
    spellings = (tensors for tensors in (base, bare, prefixed) if len(tensors) == len(base))
    return max(spellings, key=lambda tensors: sum(name in own for name in tensors))


def spelled_alike(models: Sequence[Tensors], family: Family, log: Log) -> list[Tensors]:
    """Give all the last one's prefix, and drop the repeats of tied weights and the buffers that only some store."""
    models = [under_prefix_of(models[-1], tensors, family) for tensors in models]
    common = set.intersection(*map(set, models))
    ties = {} if stated_tie(family.config) is False else family.ties
    odd = ((name, tensor) for tensors in models for name, tensor in tensors.items() if name not in common)
    buffers = {name for name, tensor in odd if _is_computed(name, tensor)}
    if buffers:
        log.note(f"Left out, since only some of the models store these buffers: {listed(sorted(buffers), 3)}.")

    def is_needed(name: str, tensors: Tensors) -> bool:
        is_repeat = name not in common and ties.get(name) in common and same_bits(tensors[name], tensors[ties[name]])
        return not is_repeat and name not in buffers

    return [{name: tensor for name, tensor in tensors.items() if is_needed(name, tensors)} for tensors in models]


def stated_tie(config: Config) -> object:
    """Return `tie_word_embeddings`, or None where the config leaves it to the family's default."""
    return config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings"))


def _is_computed(name: str, tensor: LazyTensor) -> bool:
    is_layers_bias = name.endswith(".bias") and len(tensor.shape) == 1
    return name.endswith(COMPUTED_BUFFERS) and not is_layers_bias
