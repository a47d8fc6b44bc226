"""Comparing a merged model's logits with those of the base under its live adapter."""

from __future__ import annotations

import gc
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttools.errors import MismatchError, UnsupportedError
from ckpttools.live.loading import Network, load_model
from ckpttools.models.config import Config
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import Tensors
from ckpttools.tensors.to_torch import torch_dtype
from ckpttools.wording import listed

if TYPE_CHECKING:
    from torch import Tensor

_BATCH, _LENGTH = 4, 24
# Rounding is a draw of the same noise that the reference measures; a mistake is many times larger.
_NOISE_MARGIN = 4
_FP32_TOLERANCE = 1e-4
# Rounding can flip a router's choice of expert, which moves a few positions far.
_QUANTILE = 0.9
_OFF_THE_GRID = 0.7311


@dataclass(frozen=True)
class Reference:
    inputs: dict[str, Tensor]
    logits: Tensor
    tolerance: float
    device: str
    class_name: str


def measure_live(live: Network, dtype: DType, new_tokens: range) -> Reference:
    """Measure the logits to match, and how far rounding the weights to `dtype` may move them. This spoils `live`."""
    import torch

    model = live.get_base_model()
    inputs = _inputs(model, new_tokens)
    device = _device(model)
    logits = _logits(model, inputs, device)
    _round_weights(model, dtype)
    noise = _difference(_logits(model, inputs, device), logits)
    model.cpu()
    tolerance = _NOISE_MARGIN * noise + _FP32_TOLERANCE * float(logits.abs().max())
    if not torch.isfinite(logits).all():
        raise FloatingPointError("the live adapter's logits are not finite")
    return Reference(inputs, logits, tolerance, device, type(model).__name__)


def require_same_logits(
    merged: Path, config: Config, reference: Reference, shown: Path, tensors: Tensors | None = None
) -> float:
    """Raise unless the merged model's logits match, and return the difference. `shown` is the path that errors give."""
    gc.collect()
    model, report = load_model(merged, config, reference.class_name, tensors)
    fix = "Nothing was written. Try `--dtype fp32` or `--use-peft`, and report it if this is the right base."
    if faults := [*report.get("missing_keys", ()), *report.get("mismatched_keys", ())]:
        message = f"transformers cannot load {listed(sorted(map(str, faults)), 3)} from the merge for {shown}."
        raise MismatchError("verify_failed", message, fix, shown)
    # Tokens that the live model has no rows for add columns.
    logits = _logits(model, reference.inputs, reference.device)[..., : reference.logits.shape[-1]]
    difference = _difference(logits, reference.logits)
    if not difference <= reference.tolerance:
        message = (
            f"The logits of the merge for {shown} differ from the live adapter's by {difference:.3g}, "
            f"and rounding explains only {reference.tolerance:.3g}."
        )
        raise MismatchError("verify_failed", message, fix, shown)
    return difference


def _device(model: Network) -> str:
    """Choose the GPU, if the model fits with room to work."""
    import torch

    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    return "cuda" if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > 1.25 * nbytes else "cpu"


def _inputs(model: Network, new_tokens: range) -> dict[str, Tensor]:
    import torch

    config, generator = model.config, torch.Generator().manual_seed(0)
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, Tensor] = {}
    if model.main_input_name == "input_ids" or "decoder_input_ids" in accepted:
        rows = len(model.get_input_embeddings().weight)
        length = min(_LENGTH, (getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 20) - 2)
        ids = torch.randint(rows, (_BATCH, length), generator=generator)
        if new_tokens:
            ids[:, ::3] = torch.randint(new_tokens.start, new_tokens.stop, ids[:, ::3].shape, generator=generator)
        # A placeholder with no picture or sound behind it is an error.
        for name, value in config.to_dict().items():
            if name.startswith(("image_", "video_", "audio_", "vision_")) and "_token_" in name and type(value) is int:
                ids[ids == value] = 0 if value else 1
        if config.is_encoder_decoder and "Classification" in type(model).__name__:
            ids[ids == config.eos_token_id] = 0 if config.eos_token_id else 1
            ids[:, -1] = config.eos_token_id
        inputs |= {name: ids for name in ("input_ids", "decoder_input_ids") if name in accepted}
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (_BATCH, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        inputs["pixel_values"] = torch.randn(shape, generator=generator)
    elif model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        shape = (_BATCH, config.num_mel_bins, 2 * config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, generator=generator)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn((_BATCH, 8000), generator=generator)
    elif model.main_input_name != "input_ids":
        message = (
            f"ckpt cannot make up {model.main_input_name} for a {type(model).__name__}, so it cannot compare logits."
        )
        raise UnsupportedError("unsupported", message, "Merge without `--verify` and `--use-peft`.")
    return inputs


def _logits(model: Network, inputs: dict[str, Tensor], device: str) -> Tensor:
    """Run one sequence at a time, since a classifier without a pad token takes no batch."""
    import torch

    model.to(device)
    rows = ({name: tensor[row : row + 1].to(device) for name, tensor in inputs.items()} for row in range(_BATCH))
    return torch.cat([model(**row)[0].float().cpu() for row in rows])


def _difference(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape:
        return float("inf")
    return float((first - second).abs().amax(-1).flatten().quantile(_QUANTILE))


def _round_weights(model: Network, dtype: DType) -> None:
    """Disturb the weights as much as the merge's rounding will."""
    for name, parameter in model.named_parameters():
        # A weight beneath an update is representable now, but will not be once merged.
        shift = _OFF_THE_GRID if ".base_layer." in name else 1.0
        if ".lora_" not in name:
            parameter.copy_((parameter * shift).to(torch_dtype(dtype)).float() / shift)
