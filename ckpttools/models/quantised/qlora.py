"""The weights that QLoRA sees when it quantises a 16-bit base on loading, with bitsandbytes' own arithmetic."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ckpttools.errors import UnsupportedError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import is_conv1d
from ckpttools.models.families.family import Family
from ckpttools.models.families.translation import translate
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model
from ckpttools.models.quantised.dequantise import Dequantised
from ckpttools.models.quantised.linear_layers import quantised_on_loading, table
from ckpttools.models.quantised.scheme import turned
from ckpttools.tensors.dtypes import FLOAT32, Array
from ckpttools.tensors.lazy import LazyTensor, TensorMap, Workspace, cast, read_float32
from ckpttools.tensors.reductions import mean_row
from ckpttools.wording import counted, listed

KINDS = ("nf4", "nf4-double", "fp4", "fp4-double")
_BLOCK = 64
_SCALE_BLOCK = 256
_STEP = 8 * _BLOCK * _SCALE_BLOCK
_BINS = 65535
_TINY = np.float32(1e-38)


@dataclass(frozen=True)
class QLoRA:
    """How a training loaded its base."""

    kind: str
    skipped: Sequence[str] = ()
    """`llm_int8_skip_modules`."""

    @classmethod
    def of(cls, kind: str | None, skipped: Sequence[str]) -> QLoRA | None:
        if kind is None and skipped:
            raise UsageError("Nothing is quantised, so nothing can be skipped.", UseOption("Add {}.", "qlora", "nf4"))
        return None if kind is None else cls(kind, [skipped] if isinstance(skipped, str) else skipped)

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            fix = UseOption(f"Give {{}} one of {listed(KINDS)}.", "qlora")
            raise UsageError(f"{self.kind!r} is not a 4-bit type of bitsandbytes.", fix)
        for pattern in self.skipped:
            try:
                re.compile(pattern)
            except re.error as error:
                fix = UseOption("Give {} the entries of llm_int8_skip_modules.", "qlora_skip")
                raise UsageError(f"{pattern!r} is neither a module's name nor a pattern: {error}.", fix) from error


def as_qlora_saw(model: Model, how: QLoRA, log: Log) -> Dequantised:
    """Return the model with dequantise(quantise(W)) for each weight that transformers would quantise."""
    family = Family(config_of(model))
    loaded = translate(model.tensors, family, "load")
    if matrices := [name for name in loaded.unfollowed if len(model.tensors[name].shape) == 2]:
        message = (
            f"transformers rearranges {listed(matrices, 2)} before it quantises, in a way that ckpt cannot follow."
        )
        fix = UseOption("Save the 4-bit model with `save_pretrained`, and pass that as {}.", "base")
        raise UnsupportedError("quantised", message, fix, model.path)
    in_memory = loaded.tensors
    chosen = set(quantised_on_loading(in_memory, family, how.skipped, log))
    for name in chosen:
        weight = in_memory[name]
        is_turned = is_conv1d(name, family.config)
        in_memory[name] = turned(round_trip(turned(weight), how.kind)) if is_turned else round_trip(weight, how.kind)
    changed: TensorMap = {}
    for group in loaded.groups:
        changed |= group.undo(in_memory) if chosen & group.results.keys() else {}
    log.note(f"As in the training, {counted(len(chosen), 'weight')} of the base went through {how.kind} first.")
    return Dequantised(replace(model, tensors={**model.tensors, **changed}), weights=list(changed))


def round_trip(weight: LazyTensor, kind: str) -> LazyTensor:
    """Return what `dequantize_4bit(*quantize_4bit(weight))` gives."""
    values, _, double = kind.partition("-")
    return cast(_RoundTrip(weight, values, mean_row(_Maxima(weight)) if double else None), weight.dtype)


def _read_blocks(tensor: LazyTensor, first: int, flat: Array, workspace: Workspace) -> Array:
    """Read into `flat` from element `first` on, and return it as a row for each block. Zeros fill the last one."""
    count = min(len(flat), tensor.numel - first)
    read_float32(tensor, first, flat[:count], workspace)
    flat[count:] = 0
    return flat[: -(-count // _BLOCK) * _BLOCK].reshape(-1, _BLOCK)


def _largest(blocks: Array) -> Array:
    # Sizes are ordered as their bits are, and numpy finds the largest of integers sooner.
    sizes: Array = (blocks.view(np.int32) & 0x7FFFFFFF).max(axis=1).view(np.float32)
    return sizes


class _Maxima(LazyTensor):
    """A column with the largest size in each block."""

    __slots__ = ("base",)

    def __init__(self, base: LazyTensor) -> None:
        super().__init__(FLOAT32, (-(-base.numel // _BLOCK), 1))
        self.base = base

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        for done in range(0, len(out), _STEP // _BLOCK):
            part = out[done : done + _STEP // _BLOCK]
            with workspace.scratch(len(part) * _BLOCK, FLOAT32.carrier) as flat:
                part[:] = _largest(_read_blocks(self.base, (start + done) * _BLOCK, flat, workspace))


class _RoundTrip(LazyTensor):
    """Each value moved to the nearest of 16 multiples of its block's scale. With `mean`, the scales take 8 bits."""

    __slots__ = ("_bounds", "_mean", "_values", "base")

    def __init__(self, base: LazyTensor, kind: str, mean: LazyTensor | None) -> None:
        super().__init__(FLOAT32, base.shape)
        self.base, self._mean = base, mean
        self._values = np.sort(np.array(table()["values"][kind], np.float32))
        self._bounds = (self._values[:-1] + self._values[1:]) / 2

    def inputs(self) -> Sequence[LazyTensor]:
        return [self.base, *([self._mean] if self._mean else [])]

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        unit, end = _BLOCK * _SCALE_BLOCK, start + len(out)
        for first in range(start - start % unit, end, _STEP):
            count = min(_STEP, -(-(end - first) // unit) * unit)
            with workspace.scratch(count, FLOAT32.carrier) as flat, np.errstate(all="ignore"):
                self._change(_read_blocks(self.base, first, flat, workspace), self.numel - first, workspace)
                begin, stop = max(start, first), min(end, first + count)
                out[begin - start : stop - start] = flat[begin - first : stop - first]

    def _change(self, blocks: Array, remaining: int, workspace: Workspace) -> None:
        scales = _largest(blocks)
        whole, divisors = remaining // _BLOCK, np.maximum(scales, _TINY)[:, None]
        blocks[:whole] *= 1 / divisors[:whole]
        blocks[whole:] /= divisors[whole:]
        codes = np.zeros(blocks.shape, np.uint8)
        for bound in self._bounds:
            codes += (blocks > bound).view(np.uint8)
        if self._mean is not None:
            self._mean.read_into(0, mean := np.empty(1, np.float32), workspace)
            scales = _through_8_bits(scales - mean) + mean
        np.take(self._values, codes, out=blocks, mode="clip")
        blocks *= scales[:, None]


def _through_8_bits(values: Array) -> Array:
    blocks = np.pad(values, (0, -len(values) % _SCALE_BLOCK)).reshape(-1, _SCALE_BLOCK)
    largest = _largest(blocks)[:, None]
    shares = np.clip(blocks * (1 / np.maximum(largest, _TINY)), -1, 1)
    bins = ((shares + 1) * np.float32(_BINS / 2) + np.float32(0.5)).astype(np.uint16)
    rounded: Array = (_scale_by_bin()[bins] * largest).reshape(-1)[: len(values)]
    return rounded


@cache
def _scale_by_bin() -> Array:
    """On a processor, bitsandbytes gives a scale the code that is nearest to one of 65,536 equal bins."""
    values = np.array(table()["values"]["scales"], np.float32)
    centres = np.arange(_BINS + 1, dtype=np.float32) * 2 / np.float32(_BINS) - 1
    return values[np.searchsorted((values[:-1] + values[1:]) / 2, centres)]
