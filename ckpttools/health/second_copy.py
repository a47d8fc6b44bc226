"""The ZeRO shards as a second copy of the weights file beside them: the checksum that safetensors lacks."""

from __future__ import annotations

from ckpttools.adapters.from_training import adapter_names, extract_adapter
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.tensors.lazy import TensorMap, cast
from ckpttools.tensors.stream import same_bits


def as_saved_beside(shards: Checkpoint, *, is_adapter: bool) -> TensorMap:
    """The shards' weights under the names of a model file or an adapter file."""
    if not is_adapter:
        return shards.tensors
    return extract_adapter(shards)[0] if len(adapter_names(shards.tensors)) == 1 else {}


def disagreeing(saved: TensorMap, masters: TensorMap) -> list[str]:
    """The floating-point tensors of a weights file that the master weights do not round to."""
    pairs = ((name, tensor, masters[name]) for name, tensor in saved.items() if name in masters)
    return [
        name
        for name, tensor, master in pairs
        if tensor.shape == master.shape and tensor.dtype.is_float and master.dtype.itemsize >= tensor.dtype.itemsize
        if not same_bits(tensor, cast(master, tensor.dtype))
    ]
