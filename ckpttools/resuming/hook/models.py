"""Changes to the model itself, the same under every framework."""

from __future__ import annotations

import sys
from typing import Any

from .session import Session


def adapt_model(model: Any, session: Session) -> None:
    """Safe to repeat, as Trainer, Accelerate and DeepSpeed each hand the model on to the next."""
    if session.settings.precision:
        _require_same_base(model, session)
        _cast(model, session.settings.precision)
    capable = next((part for part in model.modules() if _can_checkpoint(part)), None)
    if capable is None:
        return
    if session.settings.gradient_checkpointing:
        session.can_checkpoint_activations = True
        _enable_checkpointing(capable)
    elif not getattr(capable, "is_gradient_checkpointing", False):
        session.can_checkpoint_activations = True


def _require_same_base(model: Any, session: Session) -> None:
    """ZeRO-3 builds the weights in the new dtype, and a PEFT checkpoint does not hold the frozen ones."""
    if not hasattr(model, "peft_config") or getattr(getattr(model, "config", None), "_name_or_path", True):
        return
    frozen = next((p for p in model.parameters() if hasattr(p, "ds_tensor") and not p.requires_grad), None)
    if frozen is not None and _draws_depend_on_dtype(frozen.device):
        session.refuse(
            "other_base",
            "The frozen base is drawn at random, and in another precision this torch draws other numbers.",
            "Load the base from saved weights, or pass `--script-precision`.",
        )


def _draws_depend_on_dtype(device: Any) -> bool:
    torch = sys.modules["torch"]
    whole, *halves = (
        torch.empty(64, dtype=dtype, device=device).normal_(generator=torch.Generator(device).manual_seed(0))
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    )
    return not all(torch.allclose(half.float(), whole, atol=0.1) for half in halves)


def _cast(model: Any, precision: str) -> None:
    torch = sys.modules["torch"]
    target = torch.bfloat16 if precision == "bf16" else torch.float32
    for tensor in (*model.parameters(), *model.buffers()):
        # Quantised weights may be packed into a floating-point dtype.
        if tensor.dtype in (torch.float16, torch.bfloat16) and tensor.dtype != target and not _quantised(tensor):
            partition = getattr(tensor, "ds_tensor", None)
            if partition is not None:
                partition.data = partition.data.to(target)
            # Outside ZeRO-3, a weight that trains is its own master copy.
            tensor.data = tensor.data.to(torch.float32 if tensor.requires_grad and partition is None else target)
    for part in model.modules():
        if getattr(part, "compute_dtype", None) in (torch.float16, torch.bfloat16):  # bitsandbytes' 4-bit layers.
            part.compute_dtype = target


def _quantised(tensor: Any) -> bool:
    return hasattr(tensor, "quant_state")


def _can_checkpoint(part: Any) -> bool:
    # Asked of the class, since PEFT's wrappers pass unknown attributes on to the model inside.
    has_switch = hasattr(type(part), "gradient_checkpointing_enable")
    return has_switch and getattr(part, "supports_gradient_checkpointing", True)


def _enable_checkpointing(model: Any) -> None:
    if getattr(model, "is_gradient_checkpointing", False):
        return
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    # With frozen embeddings, no gradient would flow into a checkpointed block.
    if hasattr(model, "enable_input_require_grads") and not all(p.requires_grad for p in model.parameters()):
        model.enable_input_require_grads()
