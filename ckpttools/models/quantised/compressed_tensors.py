"""compressed-tensors, which llm-compressor writes: FP8, integers, and the 4-bit floats of NVFP4 and MXFP4."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import Config
from ckpttools.models.quantised.scheme import (
    INT32,
    Scheme,
    Source,
    float4_codes,
    float4_values,
    float8_values,
    is_float8,
    scale_values,
    turned,
)
from ckpttools.tensors.axes import reshaped, split
from ckpttools.tensors.dtypes import INT8, UINT8
from ckpttools.tensors.lazy import Joined, LazyTensor
from ckpttools.tensors.matrices import Divided
from ckpttools.tensors.packed import BlockScaled, LookedUp, Unpacked, grid_shape
from ckpttools.tensors.stream import to_array

_FORMATS = (
    "dense",
    "mixed-precision",
    "naive-quantized",
    "float-quantized",
    "int-quantized",
    "mxfp8-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
# Whether fields of other widths cross from word to word depends on the release.
_PACKED_BITS = (2, 4, 8)


@dataclass(frozen=True)
class _Reading:
    """What a config group says of a weight, as far as its values depend on it."""

    bits: int
    block: tuple[int, int]


def _groups(source: Source) -> list[Config]:
    return [mapping_of(group) for group in mapping_of(source.settings.get("config_groups")).values()]


def _check(source: Source) -> None:
    settings = source.settings
    if mapping_of(settings.get("sparsity_config")).get("format", "dense") != "dense":
        raise source.unsupported(f"with compressed-tensors and {settings['sparsity_config']['format']} sparsity")
    if settings.get("transform_config"):
        raise source.unsupported("with compressed-tensors and a transform_config")
    for group in _groups(source) or [{}]:
        stated, weights = group.get("format") or settings.get("format"), mapping_of(group.get("weights"))
        if stated not in _FORMATS:
            raise source.unsupported(f"with compressed-tensors in the {stated} format")
        if stated == "pack-quantized" and weights and weights.get("num_bits") not in _PACKED_BITS:
            raise source.unsupported(f"with compressed-tensors to {weights.get('num_bits')} packed bits")


def _read(key: str, source: Source) -> tuple[str, LazyTensor]:
    name = key.removesuffix("_scale")
    scales, zeros = scale_values(source.take(key)), source.take_any(f"{name}_zero_point")
    stored = source.take_any(f"{name}_packed") or source.take(name)
    stated_shape, order = source.take_any(f"{name}_shape"), source.take_any(f"{name}_g_idx")
    if stored.dtype.is_float:
        raise source.unsupported(f"with compressed-tensors only as it runs ({name} is still {stored.dtype})")
    if stored.dtype is INT32:
        if stated_shape is None:
            raise ValueError(f"{name}_shape is missing")
        shape = tuple(to_array(stated_shape).tolist())
    else:
        shape = (*stored.shape[:-1], stored.shape[-1] * (2 if stored.dtype is UINT8 else 1))
    scales = reshaped(scales, [1] * len(shape)) if scales.numel == 1 else scales
    reading = _reading(stored, shape, scales.shape, source, has_zeros=zeros is not None)
    if (overall := source.take_any(f"{name}_global_scale")) is not None:
        scales = Divided(scales, Joined([overall], (1,)))
    elif stored.dtype is UINT8 and reading.block[1] == 16:
        raise ValueError(f"{name}_global_scale is missing")
    if zeros is not None and zeros.dtype is INT32:
        zeros = turned(_integers(turned(zeros), reading.bits, scales.shape[-2]))
    elif zeros is not None and zeros.numel == 1:
        zeros = reshaped(zeros, scales.shape)
    groups = None if order is None else to_array(order)
    # -1 is what a layer has whose columns were never reordered.
    groups = None if groups is None or (groups == -1).all() else groups
    return name, BlockScaled(_values(stored, reading.bits, shape[-1]), scales, reading.block, zeros, groups)


def _reading(
    stored: LazyTensor, shape: tuple[int, ...], grid: tuple[int, ...], source: Source, *, has_zeros: bool
) -> _Reading:
    """Find the weight's group by what fits it. `targets` names classes and modules in memory, which files lack."""
    fitting = set()
    for weights in filter(None, (mapping_of(group.get("weights")) for group in _groups(source))):
        bits, block = weights.get("num_bits", 8), _block(weights, shape)
        is_float = weights.get("type") == "float"
        if stored.dtype is INT32:
            fits = not is_float and stored.shape == (*shape[:-1], -(-shape[-1] * bits // 32))
        elif stored.dtype is INT8:
            fits, bits = not is_float, 8
        else:
            fits = is_float and bits == (4 if stored.dtype is UINT8 else 8)
        if fits and block and grid_shape(shape, block) == grid and (has_zeros or weights.get("symmetric", True)):
            fitting.add(_Reading(bits, (min(block[0], shape[-2]), min(block[1], shape[-1]))))
    if len(fitting) > 1:
        raise source.unsupported(f"with compressed-tensors groups of which several fit a weight of shape {list(shape)}")
    if not fitting:
        zeros = "" if has_zeros else " and no zero points"
        raise ValueError(f"no config group has {stored.dtype} of shape {list(shape)} with scales {list(grid)}{zeros}")
    return fitting.pop()


def _block(weights: Config, shape: tuple[int, ...]) -> tuple[int, int] | None:
    size, structure = weights.get("group_size"), weights.get("block_structure")
    strategy = weights.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")
    if strategy == "block":
        height, width = map(int, structure.split("x") if isinstance(structure, str) else structure or ())
        return height, width
    group = (1, size or 0)
    blocks = {"tensor": (shape[-2], shape[-1]), "channel": (1, shape[-1]), "group": group, "tensor_group": group}
    return blocks.get(strategy)


def _values(stored: LazyTensor, bits: int, columns: int) -> LazyTensor:
    if stored.dtype is INT32:
        return _integers(stored, bits, columns)
    if stored.dtype is UINT8:
        return float4_values(float4_codes(stored))
    return float8_values(stored) if is_float8(stored) else stored


def _integers(words: LazyTensor, bits: int, columns: int) -> LazyTensor:
    """Return the first `columns` fields of each row. They are stored with half their range added."""
    fields: LazyTensor = Unpacked(words, bits)
    if spare := fields.shape[-1] - columns:
        fields = split(fields, [columns, spare], -1)[0]
    return LookedUp(fields, np.arange(256, dtype=np.float32) - (1 << bits - 1))


COMPRESSED_TENSORS = Scheme(
    "compressed-tensors",
    ("compressed-tensors",),
    lambda name, _: name.rpartition(".")[2] == "weight_scale",
    _read,
    check=_check,
    for_activations=re.compile(r"\.(input|output)_(scale|global_scale|zero_point)$"),
)
