"""The float8 types. Their values come from tables, since the oldest ml_dtypes that we allow lacks e8m0."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

_POWERS_OF_TWO = "float8_e8m0fnu"
# Mantissa bits, exponent bias, and the codes of NaN.
_SIGNED = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e5m2": (2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
}


@cache
def values_by_code(name: str) -> npt.NDArray[np.float32]:
    """Return the value of each of a type's 256 bit patterns."""
    codes = np.arange(256)
    if name == _POWERS_OF_TWO:
        return np.append(2.0 ** (codes[:-1] - 127), np.nan).astype(np.float32)
    bits, bias, nans = _SIGNED[name]
    exponent, mantissa = np.divmod(codes & 0x7F, 1 << bits)
    values = (mantissa / (1 << bits) + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if name == "float8_e5m2":
        values[exponent == 31] = np.inf
    values[128:] *= -1
    values[nans] = np.nan
    return np.asarray(values, np.float32)


def round_to_codes(values: npt.NDArray[Any], name: str) -> npt.NDArray[Any]:
    """Round float32 values to the bit patterns of a type."""
    if name != _POWERS_OF_TWO:
        import ml_dtypes  # Most of a second to import, so only when needed.

        return values.astype(getattr(ml_dtypes, name)).view(np.uint8)
    # As torch does it: the sign is dropped, and a tie rounds up unless it is subnormal.
    sizes = values.view(np.uint32) & 0x7FFFFFFF
    return np.asarray(np.minimum((sizes + 0x3FFFFF + (sizes >= 0x800000)) >> 23, 0xFF), np.uint8)
