"""Merging into a quantised base: the merge sees plain weights, and the output keeps the codes if none has changed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ckpttools.adapters.adapter import Adapter
from ckpttools.errors import UsageError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import HEAD, text_config
from ckpttools.models.model import Model
from ckpttools.models.quantised.bitsandbytes import BITSANDBYTES
from ckpttools.models.quantised.dequantise import SETTINGS_FILES, Dequantised, dequantised
from ckpttools.models.quantised.mxfp4 import MXFP4
from ckpttools.models.quantised.qlora import QLoRA, as_qlora_saw
from ckpttools.models.quantised.scheme import unsupported
from ckpttools.models.quantised.signs import SETTINGS_KEYS
from ckpttools.models.side_files import CONFIG
from ckpttools.tensors.lazy import Cast, LazyTensor

_EXPERT = re.compile(r"\.experts\.\d+\.")


def plain_base(
    base: Model, adapters: Sequence[Adapter], qlora: QLoRA | None, log: Log, *, is_residual: bool
) -> Dequantised:
    """Return the base with the weights that a training on it computed with."""
    plain = dequantised(base)
    if plain.unscaled:
        raise unsupported(base.path, f"({plain.unscaled[0]} is {base.tensors[plain.unscaled[0]].dtype}) without scales")
    if qlora and plain.weights:
        raise UsageError(f"{base.path} is quantised already.", UseOption("Leave out {}.", "qlora"))
    if qlora:
        plain = as_qlora_saw(plain.model, qlora, log)
        _warn_of_early_experts(base, adapters, log)
    for change in filter(None, (adapter.config.base_change for adapter in adapters)):
        if plain.weights and not is_residual:
            log.warn(
                f"{change} is undone on the dequantised weights, but the training quantised what it "
                "left. The result is only as close to the trained model as quantisation allows."
            )
    return plain


def _warn_of_early_experts(base: Model, adapters: Sequence[Adapter], log: Log) -> None:
    """Warn if the training may have had each expert as a linear layer, which transformers 5 does not."""
    is_early = any(not a.config.is_from_memory or any(map(_EXPERT.search, a.model.tensors)) for a in adapters)
    if is_early and any(map(_EXPERT.search, base.tensors)):
        log.warn(
            "The adapter seems to be from transformers 4, which also quantised experts and most routers. "
            "They are taken as transformers 5 loads them.",
            UseOption("Save the 4-bit model with the training's release, and pass that as {}.", "base"),
        )


def with_untouched_codes(merged: Model, base: Model, plain: Dequantised, log: Log) -> Model:
    """Give the merged model the base's codes, scales and settings back, unless a quantised weight has changed."""
    if not plain.weights or plain.scheme is None or plain.scheme is BITSANDBYTES or _has_changed(merged, plain):
        plain.report("The base", log)
        return merged
    log.note(
        f"The adapter changes no quantised weight, so the output stays {plain.scheme.title}. "
        "`ckpt convert --dtype bf16` dequantises it."
    )
    weights = set(plain.weights)
    tensors = {name: tensor for name, tensor in merged.tensors.items() if name not in weights} | plain.parts
    config, old = merged.side_files.json(CONFIG), base.side_files.json(CONFIG)
    for part, old_part in ((config, old), (text_config(config), text_config(old))):
        part.update({key: old_part[key] for key in SETTINGS_KEYS if key in old_part})
    files = merged.side_files.with_json(CONFIG, config) | base.side_files.only(SETTINGS_FILES)
    in_order = {name: tensors[name] for name in base.tensors if name in tensors} | tensors
    return replace(merged, tensors=in_order, side_files=files)


def _has_changed(merged: Model, plain: Dequantised) -> bool:
    before, after = plain.model.tensors, merged.tensors
    if any(name not in after or _uncast(after[name]) is not before[name] for name in plain.weights):
        return True
    # A loader would look for the codes of a new layer too, except where only experts are ever quantised.
    new = [name for name in after.keys() - before.keys() if len(after[name].shape) > 1 and not HEAD.fullmatch(name)]
    return any(plain.scheme is not MXFP4 or len(after[name].shape) > 2 for name in new)


def _uncast(tensor: LazyTensor) -> LazyTensor:
    return tensor.base if isinstance(tensor, Cast) else tensor
