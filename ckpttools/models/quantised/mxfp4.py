"""The experts of gpt-oss: blocks of 32 4-bit floats, each with a power of two as its scale."""

from __future__ import annotations

from ckpttools.models.quantised.scheme import Scheme, Source, float4_codes, float4_values, scale_values, turned
from ckpttools.tensors.axes import reshaped
from ckpttools.tensors.dtypes import UINT8
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.tensors.packed import BlockScaled

_BLOCK = 32


def _marks(name: str, tensors: TensorMap) -> bool:
    return name.endswith("_proj_blocks") and tensors[name].dtype is UINT8


def _read(key: str, source: Source) -> tuple[str, LazyTensor]:
    name = key.removesuffix("_blocks")
    blocks, scales = source.take(key), source.take(f"{name}_scales")
    if len(blocks.shape) != 4 or blocks.shape != (*scales.shape, _BLOCK // 2):
        raise ValueError(f"scales of shape {list(scales.shape)} do not fit blocks of shape {list(blocks.shape)}")
    codes = float4_codes(reshaped(blocks, (*blocks.shape[:2], blocks.shape[2] * _BLOCK // 2)))
    # The plain tensor has its inputs first. Turning the codes moves a quarter of the bytes that the values have.
    return name, BlockScaled(float4_values(turned(codes)), scale_values(turned(scales)), (_BLOCK, 1))


MXFP4 = Scheme("MXFP4", ("mxfp4",), _marks, _read, needs_settings=False)
