"""Recognising torchtitan's models. Its checkpoints are plain DCP, and record nothing of the architecture."""

from __future__ import annotations

from ckpttools.log import Entry
from ckpttools.models.trainers.native import Native
from ckpttools.tensors.lazy import Tensors


def torchtitan_form(tensors: Tensors) -> Native | None:
    """Return how to publish the tensors, if they have torchtitan's names."""
    names = {name.removeprefix("model.").replace("_orig_mod.", "") for name in tensors}
    if not {"tok_embeddings.weight", "layers.0.ffn_norm.weight", "layers.0.attention.wo.weight"} <= names:
        return None
    # InternLM2 and gpt-fast have these names too, around a projection that each fuses in its own way.
    if "layers.0.attention.wqkv.weight" in names:
        return None
    message = "torchtitan records no settings, so RoPE's base and scaling and the norms' epsilon are the config's."
    fix = "Its Llama of release 0.2 always has Llama 3's scaling." if "output.weight" in names else ()
    return Native("torchtitan", rotary=None, remarks=(Entry("note", "unrecorded", message, fix),))
