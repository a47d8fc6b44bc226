"""Element types, and casts that round as torch does.

numpy has no bfloat16 or float8, so arrays of those types hold bit patterns in unsigned integers: the `carrier`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ckpttools.errors import UsageError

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
FLOAT32 = DType("float32", "F32", "FloatStorage", np.dtype("<f4"), 0x7F80 << 16)
FLOAT16 = DType("float16", "F16", "HalfStorage", np.dtype("<f2"), 0x7C00)
BFLOAT16 = DType("bfloat16", "BF16", "BFloat16Storage", np.dtype("<u2"), 0x7F80)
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


def to_float32(values: Array, dtype: DType, out: Array | None = None) -> Array:
    """`values` holds `dtype` in its carrier. Only 64-bit types and wide integers are rounded."""
    if out is None:
        out = np.empty(values.shape, np.float32)
    if dtype is BFLOAT16:
        np.left_shift(values, 16, out=out.view(np.uint32), dtype=np.uint32)
        return out
    if dtype.name.startswith("float8"):
        import ml_dtypes  # Most of a second to import, so only when needed.

        values = values.view(getattr(ml_dtypes, dtype.name))
    with np.errstate(all="ignore"):
        np.copyto(out, values, casting="unsafe")
    return out


def from_float32(values: Array, dtype: DType, out: Array | None = None) -> Array:
    """Round contiguous float32 values to nearest-even in `dtype`, and return them in its carrier."""
    if out is None:
        out = np.empty(values.shape, dtype.carrier)
    if dtype is BFLOAT16:
        _round_to_bfloat16(values.reshape(-1), out.reshape(-1))
    else:
        with np.errstate(all="ignore"):
            np.copyto(out, values, casting="unsafe")
    return out


def _round_to_bfloat16(values: Array, out: Array) -> None:
    """Twice as fast as ml_dtypes' cast, and spares its import."""
    scratch = np.empty(min(len(values), _CAST_STEP), np.uint32)
    for start in range(0, len(values), _CAST_STEP):
        floats = values[start : start + _CAST_STEP]
        bits, rounded, sums = floats.view(np.uint32), out[start : start + _CAST_STEP], scratch[: len(floats)]
        np.right_shift(bits, 16, out=sums)
        sums &= 1
        sums += bits
        sums += 0x7FFF
        sums >>= 16
        np.copyto(rounded, sums, casting="unsafe")
        # The carry would turn some NaNs into zero or infinity.
        if not all_finite(floats, FLOAT32):
            rounded[np.isnan(floats)] = 0x7FC0


def all_finite(values: Array, dtype: DType) -> bool:
    """Compares bit patterns, which needs no temporary array and works for bfloat16."""
    if dtype.infinity_bits is None or not values.size:
        return True
    width = values.itemsize
    largest_positive, largest_negative = values.view(f"<i{width}").max(), values.view(f"<u{width}").max()
    sign_bit = 1 << (8 * width - 1)
    return int(largest_positive) < dtype.infinity_bits and int(largest_negative) < sign_bit | dtype.infinity_bits
