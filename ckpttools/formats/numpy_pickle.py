"""numpy's arrays and scalars from their recipes. numpy's own `__setstate__` trusts its input, and is not called."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ckpttools.formats.tree import Global, Inert

_MAKER = re.compile(r"numpy(?:\._?core\.(?:multiarray|numeric))?\.(dtype|scalar|_reconstruct|_frombuffer)")
_PLAIN_CODE = re.compile(r"[biufcSU][0-9]{1,6}")


def numpy_value(recipe: Any) -> Any:
    """Return the dtype, scalar or array that a recipe describes, or None unless it holds plain numbers or strings."""
    maker = _maker(recipe)
    if maker == "dtype":
        return _dtype(recipe)
    if (fields := _array_fields(recipe)) is None:
        return None
    data, dtype, shape, order = fields
    # Python 2 had one type for text and bytes, and the unpickler took whatever is valid UTF-8 for text.
    array = np.frombuffer(bytearray(data.encode() if isinstance(data, str) else data), dtype)
    return array.reshape(shape)[()] if maker == "scalar" else array.reshape(shape, order=order)


def is_float_matrix(recipe: Inert) -> bool:
    fields = _array_fields(recipe)
    return fields is not None and fields[1].kind == "f" and len(fields[2]) > 1


def _maker(recipe: Any) -> str | None:
    is_call = isinstance(recipe, Inert) and isinstance(recipe.maker, Global)
    return match[1] if is_call and (match := _MAKER.fullmatch(str(recipe.maker))) else None


def _array_fields(recipe: Any) -> tuple[Any, np.dtype[Any], tuple[int, ...], Any] | None:
    """Return an array's bytes, dtype, shape and order."""
    match _maker(recipe), getattr(recipe, "args", ()), getattr(recipe, "state", None):
        case "scalar", (dtype, data), _:
            shape, order = (), "C"
        case "_frombuffer", (data, dtype, shape, "C" | "F" as order, *_), _:
            pass
        case "_reconstruct", (Global("numpy", "ndarray"), *_), (_, shape, dtype, is_fortran, data):
            order = "F" if is_fortran else "C"
        case _:
            return None
    plain = _dtype(dtype)
    if plain is None or not isinstance(data, bytes | bytearray | str) or not isinstance(shape, tuple):
        return None
    return data, plain, shape, order


def _dtype(recipe: Any) -> np.dtype[Any] | None:
    if _maker(recipe) != "dtype" or not recipe.args:
        return None
    code, order = recipe.args[0], recipe.state[1] if isinstance(recipe.state, tuple) and recipe.state[1:] else "="
    if not (isinstance(code, str) and _PLAIN_CODE.fullmatch(code) and order in ("<", ">", "|", "=")):
        return None
    try:
        return np.dtype(order + code)
    except TypeError:  # A width that no such type has.
        return None
