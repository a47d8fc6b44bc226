"""bitsandbytes: NF4 and FP4 codes with a scale for each block, and 8-bit integers with a scale for each row."""

from __future__ import annotations

import math
import re

import numpy as np

from ckpttools.models.quantised.scheme import Scheme, Source
from ckpttools.storage.text import parse_json_object
from ckpttools.tensors.dtypes import BY_NAME, FLOAT32, INT8, Array
from ckpttools.tensors.lazy import InMemory, LazyTensor, Window, Workspace, cast, read_float32
from ckpttools.tensors.matrices import Added, Multiplied, scaled
from ckpttools.tensors.stream import to_array

_STATE_KEY = re.compile(r"(?P<weight>.+)\.quant_state\.bitsandbytes__(nf4|fp4)")


def _read(key: str, source: Source) -> tuple[str, LazyTensor]:
    if state := _STATE_KEY.fullmatch(key):
        return state["weight"], _from_4_bits(state["weight"], key, source)
    name = key.removesuffix("SCB") + "weight"
    return name, _from_8_bits(name, key, source)


def _from_4_bits(name: str, state_key: str, source: Source) -> LazyTensor:
    state = parse_json_object(to_array(source.take(state_key)).tobytes(), source.path)
    scales = source.take(f"{name}.absmax")
    if "nested_blocksize" in state:
        table, outer = source.take(f"{name}.nested_quant_map"), source.take(f"{name}.nested_absmax")
        centred = _Decoded(scales, table, outer, state["nested_blocksize"], (scales.numel,))
        scales = Added(centred, InMemory(np.array([state["nested_offset"]], np.float32), FLOAT32))
    values = _Decoded(source.take(name), source.take(f"{name}.quant_map"), scales, state["blocksize"], state["shape"])
    # The layer computes with values of this dtype, so they are what a training saw.
    return cast(values, BY_NAME[state["dtype"]])


def _from_8_bits(name: str, scales_key: str, source: Source) -> LazyTensor:
    layout = source.take_any(f"{name}_format")
    if layout is not None and to_array(layout).any():
        raise source.unsupported("in the tiled 8-bit layout of early bitsandbytes releases")
    codes, scales = source.take(name), source.take(scales_key)
    if codes.dtype is not INT8 or scales.numel != codes.shape[0]:
        raise ValueError(f"{scales!r} does not scale {codes!r}")
    return scaled(Multiplied(codes, Window(scales, 0, (scales.numel,))), 1 / 127)


class _Decoded(LazyTensor):
    """`table[code] * scale`, with a scale for each block. Under a table of 16 a byte holds two codes, high first."""

    __slots__ = ("_block", "_codes", "_per_byte", "_scales", "_table")

    def __init__(
        self, codes: LazyTensor, table: LazyTensor, scales: LazyTensor, block: int, shape: tuple[int, ...]
    ) -> None:
        super().__init__(FLOAT32, shape)
        self._codes, self._table, self._scales, self._block = codes, table, scales, block
        self._per_byte = {16: 2, 256: 1}[table.numel]
        if codes.nbytes != math.ceil(self.numel / self._per_byte) or scales.numel != math.ceil(self.numel / block):
            raise ValueError(f"{codes!r} and {scales!r} do not make {self!r}")

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        # For FSDP's sake the codes may be stored as a wider type.
        per_item = self._per_byte * self._codes.dtype.itemsize
        first, within = divmod(start, per_item)
        with workspace.scratch(-(-(within + len(out)) // per_item), self._codes.dtype.carrier) as items:
            self._codes.read_into(first, items, workspace)
            values = self._values_by_byte(workspace).take(items.view(np.uint8)).view(np.float32)
        first_block, in_block = divmod(start, self._block)
        with workspace.scratch(-(-(in_block + len(out)) // self._block), FLOAT32.carrier) as scales:
            read_float32(self._scales, first_block, scales, workspace)
            spread = np.repeat(scales, self._block)
        np.multiply(values[within : within + len(out)], spread[in_block : in_block + len(out)], out=out)

    def _values_by_byte(self, workspace: Workspace) -> Array:
        table = np.empty(self._table.numel, np.float32)
        read_float32(self._table, 0, table, workspace)
        if self._per_byte == 1:
            return table
        return np.stack([np.repeat(table, 16), np.tile(table, 16)], axis=1).view(np.uint64).reshape(256)


BITSANDBYTES = Scheme(
    "bitsandbytes",
    ("bitsandbytes",),
    lambda name, _: name.endswith(".SCB") or bool(_STATE_KEY.fullmatch(name)),
    _read,
    needs_settings=False,
    turns_conv1d=True,
)
