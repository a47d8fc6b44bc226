"""FP8 weights with a scale for each block, row or tensor, as in DeepSeek V3 and Qwen3-FP8. Experts may be FP4."""

from __future__ import annotations

import math
import re

from ckpttools.models.quantised.scheme import (
    Scheme,
    Source,
    float4_codes,
    float4_values,
    float8_values,
    is_float8,
    scale_values,
)
from ckpttools.tensors.axes import reshaped
from ckpttools.tensors.dtypes import INT8
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.tensors.packed import BlockScaled, grid_shape

_USUAL_BLOCK = (128, 128)
_FLOAT4_BLOCK = (1, 32)


def _scale_names(name: str) -> list[str]:
    """All of these multiply, whatever their name says."""
    stem = name.removesuffix("weight")
    others = [f"{stem}scale", f"{stem}qscale_weight"] if name.rpartition(".")[2] == "weight" else []
    return [f"{name}_scale_inv", f"{name}_scale", *others]


def _marks(name: str, tensors: TensorMap) -> bool:
    codes = tensors[name]
    if not (is_float8(codes) or codes.dtype is INT8) or len(codes.shape) < 2:
        return False
    scales = next((tensors[other] for other in _scale_names(name) if other in tensors), None)
    # Bytes with any other grid of scales are integers, and not pairs of FP4 values.
    return scales is not None and (
        is_float8(codes) or scales.shape == grid_shape((*codes.shape[:-1], 2 * codes.shape[-1]), _FLOAT4_BLOCK)
    )


def _read(name: str, source: Source) -> tuple[str, LazyTensor]:
    codes, stored = source.take(name), source.take_any(*_scale_names(name))
    assert stored is not None
    scales = scale_values(stored)
    if codes.dtype is INT8:
        if not source.settings and stored.dtype.is_float:
            raise source.unsupported(f"({name} holds integers, and no config says how)")
        return name, BlockScaled(float4_values(float4_codes(codes)), scales, _FLOAT4_BLOCK)
    experts = codes.shape[:-2]
    if scales.numel == math.prod(experts) and len(scales.shape) != len(codes.shape):
        scales = reshaped(scales, (*experts, 1, 1))
    elif scales.shape == codes.shape[:-1] and source.settings:
        scales = reshaped(scales, (*scales.shape, 1))
    return name, BlockScaled(float8_values(codes), scales, _block(codes.shape, scales.shape, source))


def _block(shape: tuple[int, ...], grid: tuple[int, ...], source: Source) -> tuple[int, int]:
    """Return the stated block if it fits, since dividing the shapes is wrong where the last block is short."""
    height, width = source.settings.get("weight_block_size") or _USUAL_BLOCK
    if len(grid) != len(shape) or grid == grid_shape(shape, (height, width)):
        return height, width
    sizes = [size // count for size, count in zip(shape[-2:], grid[-2:], strict=True)]
    for size, whole, count in zip(sizes, shape[-2:], grid[-2:], strict=True):
        if size * count != whole or (count > 1 and size & (size - 1)):
            raise ValueError(f"scales of shape {list(grid)} do not fit weights of shape {list(shape)}")
    return sizes[0], sizes[1]


FP8 = Scheme(
    "FP8",
    ("fp8", "mxfp8"),
    _marks,
    _read,
    needs_settings=False,
    for_activations=re.compile(r"[._](activation_scale|qscale_act)$|\.(input|output)_scale$"),
)
