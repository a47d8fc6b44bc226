"""What a quantisation scheme is to ckpt, and what the schemes' readers share."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckpttools.errors import UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.models.config import Config
from ckpttools.tensors.axes import stacked, swapped, unstacked
from ckpttools.tensors.dtypes import BY_NAME, UINT8
from ckpttools.tensors.float8 import values_by_code
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.tensors.packed import LookedUp, Unpacked

INT32 = BY_NAME["int32"]
_E2M1 = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


@dataclass(frozen=True)
class Source:
    """A quantised model while it is read."""

    tensors: TensorMap
    """Those that no weight has used yet. A reader takes out what it uses."""
    settings: Config
    """The `quantization_config`, which is empty if there is none."""
    path: Path

    def take(self, name: str) -> LazyTensor:
        if name not in self.tensors:
            raise ValueError(f"{name} is missing")
        return self.tensors.pop(name)

    def take_any(self, *names: str) -> LazyTensor | None:
        return next((self.tensors.pop(name) for name in names if name in self.tensors), None)

    def unsupported(self, how: str) -> UnsupportedError:
        return unsupported(self.path, how)


@dataclass(frozen=True)
class Scheme:
    title: str
    methods: tuple[str, ...]
    """What `quant_method` calls it."""
    marks: Callable[[str, TensorMap], bool]
    """True for the name of one tensor of each quantised weight."""
    read: Callable[[str, Source], tuple[str, LazyTensor]]
    """Given such a name, returns the weight's name and values. Raises `ValueError` if its tensors do not fit."""
    needs_settings: bool = True
    """False where the tensors alone say what they mean."""
    check: Callable[[Source], None] = lambda _: None
    """Raises if the settings ask for a variant that `read` would get wrong."""
    settings_file: str | None = None
    """Where its library put the settings before config.json had them."""
    for_activations: re.Pattern[str] | None = None
    """Found in the names of scales that do not concern the weights."""
    turns_conv1d: bool = False
    """True if it stores the [in, out] layers of GPT-2 as linear ones."""
    adds_biases: bool = False
    """True if its library may save zeros for the biases that a model does not have."""


def unsupported(path: Path, how: str) -> UnsupportedError:
    """`how` continues "is quantised"."""
    fix = UseOption(
        "Pass {} the full-precision model that it was made from.",
        "base",
        otherwise="Use the full-precision model that it was made from.",
    )
    return UnsupportedError("quantised", f"{path} is quantised {how}, which ckpt cannot dequantise.", fix, path)


def is_float8(tensor: LazyTensor) -> bool:
    return tensor.dtype.name.startswith("float8")


def float8_values(tensor: LazyTensor) -> LazyTensor:
    return LookedUp(tensor, values_by_code(tensor.dtype.name))


def float4_values(codes: LazyTensor) -> LazyTensor:
    """Return the values of E2M1 codes, one to a byte."""
    return LookedUp(codes, _E2M1)


def float4_codes(packed: LazyTensor) -> LazyTensor:
    if packed.dtype.itemsize != 1:
        raise ValueError(f"{packed!r} does not hold pairs of 4-bit floats")
    return Unpacked(packed, 4)


def scale_values(scales: LazyTensor) -> LazyTensor:
    """Return scales as numbers. A plain byte is E8M0, a power of two."""
    if scales.dtype is UINT8:
        return LookedUp(scales, values_by_code("float8_e8m0fnu"))
    if not (scales.dtype.is_float or is_float8(scales)):
        raise ValueError(f"its scales are {scales.dtype}")
    return float8_values(scales) if is_float8(scales) else scales


def turned(tensor: LazyTensor) -> LazyTensor:
    """Swap the last two axes, one matrix at a time, which is the case that the kernel transposes."""
    if len(tensor.shape) <= 2:
        return swapped(tensor, -2, -1)
    return stacked([turned(part) for part in unstacked(tensor, 0)], 0)


def group_size(settings: Config, columns: int, groups: int) -> int:
    """Return the columns in a group. Some layers may have another size than the settings state."""
    stated = settings.get("group_size")
    if type(stated) is int and stated > 0 and -(-columns // stated) == groups:
        return stated
    if not groups or columns % groups:
        raise ValueError(f"its {columns} columns do not make {groups} groups")
    return columns // groups
