"""Lazy tensors as torch tensors. torch is imported on first use."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpttools.optional import require_package
from ckpttools.tensors.dtypes import Array, DType
from ckpttools.tensors.lazy import LazyTensor

if TYPE_CHECKING:
    import torch


def empty_like(tensor: LazyTensor) -> tuple[torch.Tensor, Array]:
    """A new CPU tensor, and a flat array over its memory for `read_into` to fill while the tensor is alive."""
    torch = require_package("torch", "Returning tensors")
    result = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
    # Not `.numpy()`, which would mark the storage as one that can never be resized.
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(result.data_ptr()) if tensor.nbytes else bytearray()
    return result, np.frombuffer(memory, tensor.dtype.carrier)


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(require_package("torch", "Returning tensors"), dtype.name)
    return found
