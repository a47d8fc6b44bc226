"""Which files a model is written as. Nothing is read or written here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial

from ckpttools.formats.plan import FilePlan, plan_bytes
from ckpttools.formats.safetensors import plan_safetensors
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.layouts.hf.files import INDEX_SUFFIX
from ckpttools.storage.text import json_bytes
from ckpttools.tensors.lazy import LazyTensor, TensorMap, Tensors


def plan_weights(
    tensors: Tensors,
    file_name: str,
    max_shard_bytes: int | None,
    *,
    safetensors: bool,
    metadata: Mapping[str, str] | None = None,
) -> dict[str, FilePlan]:
    """Plan one file called `file_name`, or shards named after it and then their index."""
    plan_file = partial(plan_safetensors, metadata=metadata) if safetensors else plan_torch_file
    shards = _split_into_shards(tensors, max_shard_bytes, share_tied=not safetensors)
    if len(shards) == 1:
        return {file_name: plan_file(shards[0])}
    stem, suffix = os.path.splitext(file_name)
    by_name = {f"{stem}-{number:05d}-of-{len(shards):05d}{suffix}": s for number, s in enumerate(shards, 1)}
    files = {name: plan_file(shard) for name, shard in by_name.items()}
    weight_map = {tensor: name for name, shard in by_name.items() for tensor in shard}
    total = sum(placement.tensor.nbytes for plan in files.values() for placement in plan.placements)
    return files | {file_name + INDEX_SUFFIX: plan_bytes(index_bytes(weight_map, total))}


def index_bytes(weight_map: dict[str, str], tensor_bytes: int) -> bytes:
    return json_bytes({"metadata": {"total_size": tensor_bytes}, "weight_map": dict(sorted(weight_map.items()))})


def _split_into_shards(tensors: Tensors, max_bytes: int | None, *, share_tied: bool) -> list[TensorMap]:
    """Fill shards in key order. A tensor above the limit gets one to itself."""
    shards: list[TensorMap] = [{}]
    homes: dict[LazyTensor, TensorMap] = {}
    filled = 0
    for name, tensor in tensors.items():
        if share_tied and tensor in homes:
            homes[tensor][name] = tensor
            continue
        if max_bytes is not None and filled and filled + tensor.nbytes > max_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        homes[tensor] = shards[-1]
        filled += tensor.nbytes
    return shards
