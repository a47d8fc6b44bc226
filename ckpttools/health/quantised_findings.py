"""What is wrong with a quantised model: codes and scales that do not fit each other, or that stand for NaN."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ckpttools.errors import DamagedError, UnsupportedError
from ckpttools.log import Entry
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model
from ckpttools.models.quantised.dequantise import dequantised
from ckpttools.models.quantised.scheme import is_float8
from ckpttools.models.quantised.signs import stated_settings
from ckpttools.tensors.dtypes import UINT8
from ckpttools.tensors.finite import non_finite_entry
from ckpttools.tensors.float8 import values_by_code
from ckpttools.tensors.lazy import Tensors, Workspace
from ckpttools.tensors.stream import blocks, run_verified

_SCALE_ENDINGS = ("scale", "scales", "scale_inv")


def quantised_findings(model: Model, *, quick: bool) -> Iterator[Entry]:
    """Judge the weights of a model whose config says that it is quantised."""
    if model.is_adapter or not stated_settings(config_of(model)):
        return
    try:
        parts = dequantised(model).parts
    except UnsupportedError as error:
        fix = "Its codes and scales were not checked against each other. Try loading it with its own library."
        yield replace(Entry.of(error), fix=fix)
    except DamagedError as error:
        yield Entry.of(error)
    else:
        if names := [] if quick else _with_non_finite_bytes(parts):
            yield replace(non_finite_entry(model.path, names), fix="Copy the model again, or quantise it again.")


def _with_non_finite_bytes(parts: Tensors) -> list[str]:
    """Return the one-byte floats that hold NaN or infinity. A file's own check covers the wider ones."""
    kinds = {name: tensor.dtype.name for name, tensor in parts.items() if is_float8(tensor)}
    kinds |= {n: "float8_e8m0fnu" for n, t in parts.items() if t.dtype is UINT8 and n.endswith(_SCALE_ENDINGS)}
    bad_codes = {kind: np.flatnonzero(~np.isfinite(values_by_code(kind))).tolist() for kind in set(kinds.values())}
    found = set()

    def check(task: tuple[str, int, int], workspace: Workspace) -> None:
        name, start, count = task
        with workspace.scratch(count, parts[name].dtype.carrier) as stored:
            parts[name].read_into(start, stored, workspace)
            if any((stored.view(np.uint8) == code).any() for code in bad_codes[kinds[name]]):
                found.add(name)

    run_verified(((name, *block) for name in kinds for block in blocks(parts[name])), check)
    return sorted(found)
