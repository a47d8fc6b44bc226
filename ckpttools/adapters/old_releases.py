"""Factors that earlier PEFT releases applied differently, restated in today's terms."""

from __future__ import annotations

import math
from dataclasses import replace

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.foreign.restatement import Factors, joined_by_rows
from ckpttools.log import Log
from ckpttools.models.config import Config, text_config
from ckpttools.tensors.axes import concatenated, reshaped, split
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.matrices import scaled
from ckpttools.tensors.strided import zeros

_EMBEDDING_FACTORS = (".embed_tokens.lora_embedding_B", ".shared.lora_embedding_B")


def modernised(adapter: Adapter, base_config: Config, log: Log) -> Adapter:
    adapter = _without_merged_linear(adapter)
    tensors, release = dict(adapter.model.tensors), adapter.config.release
    if not release and (scale := _embedding_scale(text_config(base_config))) != 1:
        for key in (key for key in adapter.model.tensors if key.endswith(_EMBEDDING_FACTORS)):
            tensors[key] = scaled(tensors[key], 1 / scale)
            log.warn(
                f"{adapter.config.path} has no peft_version, so {key} is taken to be from PEFT before 0.18, which did "
                f"not scale it with the embedding's output, and is divided by {scale:.4g}.",
                'If a later release trained it, add "peft_version" to that file.',
            )
    if release < (0, 22):
        for key in (key for key in adapter.model.tensors if key.endswith(".base_layer.out_proj.lora_B.weight")):
            tensors[key] = scaled(tensors[key], 2)
            log.note(f"PEFT before 0.22 applied {key} twice in training, so it is doubled.")
    return replace(adapter, model=replace(adapter.model, tensors=tensors))


def _without_merged_linear(adapter: Adapter) -> Adapter:
    """Restate `enable_lora` of PEFT 0.1 and 0.2: lora_B is a grouped convolution over some equal blocks of rows."""
    config, tensors = adapter.config, dict(adapter.model.tensors)
    if (enabled := config.fields.get("enable_lora")) is None:
        return adapter
    if not isinstance(enabled, list) or not all(type(flag) is bool for flag in enabled) or not any(enabled):
        raise config.invalid("enable_lora", "must list true or false for each block of rows")
    count, ranks = sum(enabled), set()
    for key, b in adapter.model.tensors.items():
        a = tensors.get(key.removesuffix("B.weight") + "A.weight") if key.endswith(".lora_B.weight") else None
        if a is None or len(a.shape) != 2 or b.shape[2:] != (1,) or not b.numel:
            continue
        groups, surplus = divmod(a.shape[0], b.shape[1])
        if surplus or not groups or b.shape[0] % groups or b.shape[0] % count:
            raise config.invalid("enable_lora", f"does not fit the shape {list(b.shape)} of {key}")
        pairs = zip(*(_equal_parts(t, groups) for t in (a, reshaped(b, b.shape[:2]))), strict=True)
        blocks = iter(_equal_parts(joined_by_rows([Factors(*pair) for pair in pairs]).b, count))
        unchanged = reshaped(zeros(b.dtype, b.shape[0] // count * a.shape[0]), (b.shape[0] // count, a.shape[0]))
        tensors[key] = concatenated([next(blocks) if flag else unchanged for flag in enabled], 0)
        ranks.add(a.shape[0])
    fields = {name: value for name, value in config.fields.items() if name != "enable_lora"}
    if ranks:  # The factors have the rank r for each block, and the scale stays alpha / r.
        fields |= {"r": max(ranks), "lora_alpha": config.alphas("")[0] * count}
    return replace(adapter, model=replace(adapter.model, tensors=tensors), config=replace(config, fields=fields))


def _equal_parts(matrix: LazyTensor, count: int) -> list[LazyTensor]:
    return split(matrix, [matrix.shape[0] // count] * count, 0)


def _embedding_scale(config: Config) -> float:
    """Return the factor that the embedding module applied itself in transformers 4. Gemma 1 and 2 did so later."""
    width = config.get("hidden_size") or config.get("d_model")
    is_scaled = str(config.get("model_type")).startswith("gemma3") or config.get("scale_embedding") is True
    return math.sqrt(width) if is_scaled and type(width) is int else 1
