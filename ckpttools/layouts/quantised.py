"""A bitsandbytes model as the floating-point one that it computes with. Other schemes are refused."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from ckpttools.errors import UnsupportedError, damaged
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.model_config import Config, main_dtype, text_config
from ckpttools.storage.text import parse_json_object
from ckpttools.tensors.dtypes import BY_NAME, FLOAT16, FLOAT32, INT8, UINT8, Array
from ckpttools.tensors.lazy import InMemory, LazyTensor, TensorMap, Window, Workspace, cast, read_float32
from ckpttools.tensors.matrices import Added, Multiplied, scaled
from ckpttools.tensors.stream import to_array

_STATE_KEY = re.compile(r"(?P<weight>.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_OTHER_SCHEME_KEY = re.compile(r".*\.(qweight|weight_packed|weight_scale(_inv)?|W_q|\w+_proj_blocks)")


def dequantise(tensors: TensorMap, config: Config, path: Path) -> tuple[TensorMap, str | None]:
    """The plain tensors, and the scheme's name if there was one. It is taken out of `config`."""
    stated = mapping_of(config.get("quantization_config") or text_config(config).get("quantization_config"))
    sign = next((k for k, t in tensors.items() if _OTHER_SCHEME_KEY.fullmatch(k) or "float8" in t.dtype.name), None)
    method = stated.get("quant_method", "bitsandbytes")
    if sign or method != "bitsandbytes":
        raise _unsupported(path, f"with {method}" if method != "bitsandbytes" else f"({sign})")
    plain, scheme = dict(tensors), None
    dtype = main_dtype({k: t for k, t in tensors.items() if k.endswith(".weight")}) or FLOAT16
    for key in tensors:
        try:
            if state := _STATE_KEY.fullmatch(key):
                plain[state["weight"]], scheme = _from_4_bits(plain, state["weight"], key, path), "4-bit"
            elif key.endswith(".SCB"):
                weight = key.removesuffix("SCB") + "weight"
                plain[weight], scheme = cast(_from_8_bits(plain, weight, key, path), dtype), "8-bit"
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise damaged(path, f"has an incomplete bitsandbytes state at {key} ({error!r})") from error
    if codes := next((k for k, t in plain.items() if k.endswith(".weight") and t.dtype in (INT8, UINT8)), None):
        raise _unsupported(path, f"({codes} holds integers and has no scales)")
    for part in (config, text_config(config)):
        part.pop("quantization_config", None)
        part.pop("_pre_quantization_dtype", None)
    return plain, scheme and f"bitsandbytes {scheme}"


def _unsupported(path: Path, how: str) -> UnsupportedError:
    message = f"{path} is quantised {how}, and only bitsandbytes weights can be dequantised."
    return UnsupportedError("quantised", message, "Pass `--base` the full-precision model that it was made from.", path)


def _from_4_bits(tensors: TensorMap, name: str, state_key: str, path: Path) -> LazyTensor:
    state = parse_json_object(to_array(tensors.pop(state_key)).tobytes(), path)
    scales = tensors.pop(f"{name}.absmax")
    if "nested_blocksize" in state:
        table, outer = tensors.pop(f"{name}.nested_quant_map"), tensors.pop(f"{name}.nested_absmax")
        centred = _Decoded(scales, table, outer, state["nested_blocksize"], (scales.numel,))
        scales = Added(centred, InMemory(np.array([state["nested_offset"]], np.float32), FLOAT32))
    values = _Decoded(tensors[name], tensors.pop(f"{name}.quant_map"), scales, state["blocksize"], state["shape"])
    return cast(values, BY_NAME[state["dtype"]])


def _from_8_bits(tensors: TensorMap, name: str, scales_key: str, path: Path) -> LazyTensor:
    layout = tensors.pop(f"{name}_format", None)
    if layout is not None and to_array(layout).any():
        raise _unsupported(path, "in the tiled 8-bit layout of early bitsandbytes releases")
    codes, scales = tensors[name], tensors.pop(scales_key)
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
