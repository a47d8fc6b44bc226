"""Factors that earlier PEFT releases applied differently, restated in today's terms."""

from __future__ import annotations

import math

from ckpttools.adapters.adapter import Adapter
from ckpttools.layouts.model_config import Config, text_config
from ckpttools.tensors.matrices import scaled


def modernise(adapter: Adapter, base_config: Config) -> None:
    tensors, release, warnings = adapter.checkpoint.tensors, adapter.config.release, adapter.checkpoint.warnings
    if not release and (scale := _embedding_scale(text_config(base_config))) != 1:
        for key in [
            key for key in tensors if key.endswith((".embed_tokens.lora_embedding_B", ".shared.lora_embedding_B"))
        ]:
            tensors[key] = scaled(tensors[key], 1 / scale)
            warnings.append(
                f"{adapter.config.path} has no peft_version, so {key} is taken to be from PEFT before 0.18, which did "
                f"not scale it with the embedding's output, and is divided by {scale:.4g}. "
                'If a later release trained it, add "peft_version" to that file.'
            )
    if release < (0, 22):
        for key in [key for key in tensors if key.endswith(".base_layer.out_proj.lora_B.weight")]:
            tensors[key] = scaled(tensors[key], 2)
            adapter.checkpoint.notes.append(f"PEFT before 0.22 applied {key} twice in training, so it is doubled.")


def _embedding_scale(config: Config) -> float:
    """Where the embedding module did the scaling itself in transformers 4. Gemma 1 and 2 did it later."""
    width = config.get("hidden_size") or config.get("d_model")
    is_scaled = str(config.get("model_type")).startswith("gemma3") or config.get("scale_embedding") is True
    return math.sqrt(width) if is_scaled and type(width) is int else 1
