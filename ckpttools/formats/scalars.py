"""Single numbers in a saved tree."""

from __future__ import annotations

from ckpttools.tensors.dtypes import BFLOAT16, FLOAT32
from ckpttools.tensors.lazy import LazyTensor, cast
from ckpttools.tensors.stream import to_array


def scalar(value: object) -> float | None:
    """Return a number, whether it was saved as one or as a tensor of one element."""
    if isinstance(value, LazyTensor) and value.numel == 1:
        return float(to_array(cast(value, FLOAT32) if value.dtype is BFLOAT16 else value).real.item())
    return value if isinstance(value, int | float) else None
