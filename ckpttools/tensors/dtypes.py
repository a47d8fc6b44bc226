"""Element types, and casts that round as torch does.

numpy has no bfloat16 or float8, so arrays of those types hold bit patterns in unsigned integers: the `carrier`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ckpttools.errors import UsageError
from ckpttools.tensors import float8, kernel

Array = npt.NDArray[Any]


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    name: str
    """As torch spells it."""
    safetensors_name: str | None
    storage_class: str | None
    """The class that `torch.save` names; newer types have none."""
    carrier: np.dtype[Any]
    infinity_bits: int | None = None
    """Set for the floating types that weights are trained in and cast between."""
    kernel_kind: int | None = None
    """Set for the types that the compiled kernel knows, as kernel_paths.h numbers them."""

    @property
    def itemsize(self) -> int:
        return self.carrier.itemsize

    @property
    def is_float(self) -> bool:
        """float8 does not count: its values mean little without the scales stored beside them."""
        return self.infinity_bits is not None

    def __repr__(self) -> str:
        return self.name


FLOAT64 = DType("float64", "F64", "DoubleStorage", np.dtype("<f8"), 0x7FF0 << 48)
FLOAT32 = DType("float32", "F32", "FloatStorage", np.dtype("<f4"), 0x7F80 << 16, 0)
FLOAT16 = DType("float16", "F16", "HalfStorage", np.dtype("<f2"), 0x7C00, 2)
BFLOAT16 = DType("bfloat16", "BF16", "BFloat16Storage", np.dtype("<u2"), 0x7F80, 1)
INT64 = DType("int64", "I64", "LongStorage", np.dtype("<i8"))
INT8 = DType("int8", "I8", "CharStorage", np.dtype("i1"))
UINT8 = DType("uint8", "U8", "ByteStorage", np.dtype("u1"))

ALL_DTYPES = (
    FLOAT64,
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    INT64,
    DType("int32", "I32", "IntStorage", np.dtype("<i4")),
    DType("int16", "I16", "ShortStorage", np.dtype("<i2")),
    INT8,
    DType("uint64", "U64", None, np.dtype("<u8")),
    DType("uint32", "U32", None, np.dtype("<u4")),
    DType("uint16", "U16", None, np.dtype("<u2")),
    UINT8,
    DType("bool", "BOOL", "BoolStorage", np.dtype("?")),
    DType("complex64", "C64", "ComplexFloatStorage", np.dtype("<c8")),
    DType("complex128", None, "ComplexDoubleStorage", np.dtype("<c16")),
    DType("float8_e4m3fn", "F8_E4M3", None, np.dtype("u1")),
    DType("float8_e5m2", "F8_E5M2", None, np.dtype("u1")),
    DType("float8_e4m3fnuz", "F8_E4M3FNUZ", None, np.dtype("u1")),
    DType("float8_e5m2fnuz", "F8_E5M2FNUZ", None, np.dtype("u1")),
    DType("float8_e8m0fnu", "F8_E8M0", None, np.dtype("u1")),
)
BY_NAME = {dtype.name: dtype for dtype in ALL_DTYPES}

_OUTPUT_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "f32", "float"), FLOAT32),
    **dict.fromkeys(("bf16", "bfloat16"), BFLOAT16),
    **dict.fromkeys(("fp16", "float16", "f16", "half"), FLOAT16),
}
SHORT_NAMES = {FLOAT32: "fp32", BFLOAT16: "bf16", FLOAT16: "fp16"}

# Small enough that the several passes of a cast stay in the core's cache.
_CAST_STEP = 1 << 16


def parse_output_dtype(dtype: object) -> DType:
    """Takes `bf16`, `bfloat16` and `torch.bfloat16` alike."""
    found = _OUTPUT_DTYPES.get(str(dtype).strip().lower().removeprefix("torch."))
    if found is None:
        raise UsageError(f"{dtype!r} is not an output dtype.", "Use fp32, bf16 or fp16.")
    return found


def convert(values: Array, source: DType, out: Array, target: DType) -> bool:
    """Cast flat, contiguous `values` into `out` through float32, and return True if all of `out` is finite.

    Each array is in its dtype's carrier. The kernel and numpy give the same bits, those of NaN included.
    """
    if kernel.path is not None and source.kernel_kind is not None and target.kernel_kind is not None:
        return kernel.compiled.convert(kernel.path, values, source.kernel_kind, out, target.kernel_kind)
    with np.errstate(all="ignore"):
        if target is FLOAT32:
            _widen(values, source, out)
        else:
            for start in range(0, len(values), _CAST_STEP):
                part = values[start : start + _CAST_STEP]
                floats = part if source is FLOAT32 else to_float32(part, source)
                _round(floats, target, out[start : start + _CAST_STEP])
    return all_finite(out, target)


def to_float32(values: Array, dtype: DType, out: Array | None = None) -> Array:
    """Widen values of `dtype` from its carrier. Only 64-bit types and wide integers are rounded."""
    return _converted(values, dtype, out, FLOAT32)


def from_float32(values: Array, dtype: DType, out: Array | None = None) -> Array:
    """Round float32 values to nearest-even in `dtype`, and return them in its carrier."""
    return _converted(values, FLOAT32, out, dtype)


def _converted(values: Array, source: DType, out: Array | None, target: DType) -> Array:
    result = out if out is not None and out.flags.c_contiguous else np.empty(values.shape, target.carrier)
    convert(np.ascontiguousarray(values, source.carrier).reshape(-1), source, result.reshape(-1), target)
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _widen(values: Array, dtype: DType, out: Array) -> None:
    if dtype is BFLOAT16:
        np.left_shift(values, 16, out=out.view(np.uint32), dtype=np.uint32)
    elif dtype.name.startswith("float8"):
        np.take(float8.values_by_code(dtype.name), values, out=out, mode="clip")
    else:
        np.copyto(out, values, casting="unsafe")
    # Whether numpy makes a signalling NaN quiet depends on its version and on the processor.
    if dtype is FLOAT16 and not all_finite(values, dtype):
        out.view(np.uint32)[np.isnan(values)] |= 0x400000


def _round(floats: Array, dtype: DType, out: Array) -> None:
    bits = floats.view(np.uint32)
    if dtype is BFLOAT16:
        # Twice as fast as ml_dtypes' cast, and spares its import.
        sums = bits >> 16
        sums &= 1
        sums += bits
        sums += 0x7FFF
        sums >>= 16
        np.copyto(out, sums, casting="unsafe")
    elif dtype.name.startswith("float8"):
        out[:] = float8.round_to_codes(floats, dtype.name)
    else:
        np.copyto(out, floats, casting="unsafe")
    # The carry above turns some NaNs into zero or infinity, and numpy's float16 NaNs vary as they do in `_widen`.
    if dtype in (BFLOAT16, FLOAT16) and not all_finite(floats, FLOAT32):
        is_nan = np.isnan(floats)
        as_half = (bits[is_nan] >> 16) & 0x8000 | 0x7E00 | (bits[is_nan] >> 13) & 0x3FF
        out.view(np.uint16)[is_nan] = 0x7FC0 if dtype is BFLOAT16 else as_half


def all_finite(values: Array, dtype: DType) -> bool:
    """Return True if no value is NaN or infinite. A type that is not `is_float` always passes."""
    if dtype.infinity_bits is None or not values.size:
        return True
    if kernel.path is not None and dtype.kernel_kind is not None and values.flags.c_contiguous:
        return kernel.compiled.all_finite(kernel.path, values, dtype.kernel_kind)
    # Comparing bit patterns needs no temporary array, and works for bfloat16.
    width = values.itemsize
    largest_positive, largest_negative = values.view(f"<i{width}").max(), values.view(f"<u{width}").max()
    sign_bit = 1 << (8 * width - 1)
    return int(largest_positive) < dtype.infinity_bits and int(largest_negative) < sign_bit | dtype.infinity_bits
