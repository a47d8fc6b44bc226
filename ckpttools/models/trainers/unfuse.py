"""Undoing a trainer's fusing, rotary order and norm offset. Each keeps the common names."""

from __future__ import annotations

import re

import numpy as np

from ckpttools.models.trainers.architecture import Architecture
from ckpttools.models.trainers.native import Native
from ckpttools.tensors.axes import concatenated, reshaped, split, swapped
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import InMemory, LazyTensor, TensorMap, Tensors
from ckpttools.tensors.weighted import WeightedSum

_ROTATED = re.compile(r".*\.self_attn\.[qk]_(proj|norm)\.\w+")


def unfused(tensors: Tensors, native: Native, model: Architecture) -> TensorMap:
    """Split the fused projections. One whose shape does not allow that stays, and so is reported as a misfit."""
    result: TensorMap = {}
    for name, tensor in tensors.items():
        parts = {name: tensor}
        if ".qkv_proj." in name and tensor.shape[0] == (model.heads + 2 * model.key_value_heads) * model.head_size:
            names = (name.replace("qkv_proj", f"{part}_proj") for part in "qkv")
            parts = dict(zip(names, _queries_keys_values(tensor, native, model), strict=True))
        elif ".gate_up_proj." in name and not model.is_gated:
            parts = {name.replace("gate_up_proj", "up_proj"): tensor}
        elif ".gate_up_proj." in name and tensor.shape[0] % 2 == 0:
            order = ("up_proj", "gate_proj") if native.is_up_before_gate else ("gate_proj", "up_proj")
            halves = split(tensor, [tensor.shape[0] // 2] * 2, 0)
            parts = {name.replace("gate_up_proj", part): half for part, half in zip(order, halves, strict=True)}
        result |= parts
    return result


def with_rotary_halves(tensors: Tensors, model: Architecture) -> TensorMap:
    """Reorder each head of the queries and keys, from rows that turn in neighbouring pairs to two halves."""
    size, turning = model.head_size, int(model.head_size * model.rotary_share)

    def reordered(tensor: LazyTensor) -> LazyTensor:
        heads = []
        for head in split(tensor, [size] * (tensor.shape[0] // size), 0):
            rotary, rest = split(head, [turning, size - turning], 0)
            pairs = reshaped(rotary, (turning // 2, 2, *tensor.shape[1:]))
            heads += [reshaped(swapped(pairs, 0, 1), rotary.shape), *([rest] if rest.numel else [])]
        return concatenated(heads, 0)

    return {name: reordered(tensor) if _ROTATED.fullmatch(name) else tensor for name, tensor in tensors.items()}


def with_norms_plus_one(tensors: Tensors) -> TensorMap:
    """Add 1 to each norm's weight. The sums are fp32, since half precision would round away most of the training."""

    def plus_one(tensor: LazyTensor) -> LazyTensor:
        return WeightedSum([(1, tensor), (1, InMemory(np.ones(tensor.shape, np.float32), FLOAT32))])

    return {name: plus_one(tensor) if name.endswith("norm.weight") else tensor for name, tensor in tensors.items()}


def _queries_keys_values(tensor: LazyTensor, native: Native, model: Architecture) -> list[LazyTensor]:
    size, groups = model.head_size, model.key_value_heads
    if native.qkv == "alternating":
        tensor = reshaped(swapped(reshaped(tensor, (tensor.shape[0] // 3, 3, *tensor.shape[1:])), 0, 1), tensor.shape)
    if native.qkv not in ("grouped", "by-head"):
        return split(tensor, [model.heads * size, groups * size, groups * size], 0)
    count = groups if native.qkv == "grouped" else model.heads
    runs = split(tensor, [heads * size // count for heads in (model.heads, groups, groups)] * count, 0)
    return [concatenated(runs[part::3], 0) for part in range(3)]
