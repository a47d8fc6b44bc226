"""GPTQ: integers packed along the inputs, with a scale and a zero for each group of inputs."""

from __future__ import annotations

import numpy as np

from ckpttools.models.quantised.scheme import INT32, Scheme, Source, group_size, scale_values, turned
from ckpttools.tensors.dtypes import Array
from ckpttools.tensors.lazy import LazyTensor, Workspace
from ckpttools.tensors.packed import BlockScaled, Unpacked
from ckpttools.tensors.stream import to_array

_BITS = (2, 4, 8)


def _layout(source: Source) -> str:
    settings = source.settings
    stated = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return "marlin" if settings.get("is_marlin_format") else str(stated).lower()


def _check(source: Source) -> None:
    if (layout := _layout(source)) not in ("gptq", "gptq_v2"):
        raise source.unsupported(f"with GPTQ in the {layout} layout")
    if source.settings.get("bits") not in _BITS:
        raise source.unsupported(f"with GPTQ to {source.settings.get('bits')} bits")
    for setting in ("rotation", "adapter"):
        if source.settings.get(setting):
            raise source.unsupported(f"with GPTQ and its {setting} setting")


def _read(key: str, source: Source) -> tuple[str, LazyTensor]:
    stem = key.removesuffix("qweight")
    words, zeros, scales = source.take(key), source.take(f"{stem}qzeros"), source.take(f"{stem}scales")
    groups = source.take(f"{stem}g_idx") if source.settings.get("desc_act") else source.take_any(f"{stem}g_idx")
    if words.dtype is not INT32 or zeros.dtype is not INT32:
        raise source.unsupported(f"with GPTQ in words of {words.dtype}")
    # `dynamic` gives some layers other bits than the rest.
    bits, rest = divmod(32 * zeros.shape[1], scales.shape[1])
    if rest:
        raise ValueError(f"zeros of shape {list(zeros.shape)} do not fit scales of shape {list(scales.shape)}")
    if bits not in _BITS:
        raise source.unsupported(f"with GPTQ to {bits} bits in {key}")
    codes = Unpacked(turned(words), bits)
    if _layout(source) == "gptq":
        zeros = _OneMore(zeros, bits, carries="gptqmodel" in str(source.settings.get("meta")).lower())
    zeros = Unpacked(zeros, bits)
    block = 1, group_size(source.settings, codes.shape[1], scales.shape[0])
    order = None if groups is None else to_array(groups)
    return f"{stem}weight", BlockScaled(codes, scale_values(turned(scales)), block, turned(zeros), order)


class _OneMore(LazyTensor):
    """Words of zeros with one added to each field, since the first layout stores each less one.

    A zero of 0 is stored as all ones. GPTQModel subtracts from whole words, so there it has also borrowed from the next
    field, and the sum `carries`. For other writers it wraps around within its field, as in AutoGPTQ's usual kernel.
    """

    __slots__ = ("_ones", "_tops", "base")

    def __init__(self, base: LazyTensor, bits: int, *, carries: bool) -> None:
        super().__init__(base.dtype, base.shape)
        ones = 0xFFFFFFFF // ((1 << bits) - 1)
        self.base, self._ones, self._tops = base, np.uint32(ones), np.uint32(0 if carries else ones << bits - 1)

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        self.base.read_into(start, out, workspace)
        words = out.view(np.uint32)
        # A field without its top bit cannot overflow.
        words[:] = ((words & ~self._tops) + self._ones) ^ (words & self._tops)


GPTQ = Scheme(
    "GPTQ",
    ("gptq",),
    lambda name, _: name.rpartition(".")[2] == "qweight",
    _read,
    check=_check,
    settings_file="quantize_config.json",
    turns_conv1d=True,
    adds_biases=True,
)
