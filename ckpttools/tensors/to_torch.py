"""Lazy tensors as torch tensors. torch is imported on first use."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ckpttools.errors import CkptError
from ckpttools.tensors.dtypes import Array, DType
from ckpttools.tensors.lazy import LazyTensor

if TYPE_CHECKING:
    import torch


def require_package(name: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        message = f"{purpose} needs {name}, which cannot be imported: {error}."
        raise CkptError("missing_package", message, f"Install it with `pip install {name}`.") from error


def empty_like(tensor: LazyTensor) -> tuple[torch.Tensor, Array]:
    """A new CPU tensor, and a flat array over its memory for `read_into` to fill."""
    torch = require_package("torch", "Returning tensors")
    result = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
    return result, result.reshape(-1).view(torch.uint8).numpy().view(tensor.dtype.carrier)


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(require_package("torch", "Returning tensors"), dtype.name)
    return found
