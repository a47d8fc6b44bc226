"""Finding NaN and infinity in whole tensors, and the one rule for where infinity belongs."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ckpttools.log import Entry
from ckpttools.tensors.dtypes import all_finite, to_float32
from ckpttools.tensors.lazy import LazyTensor, Tensors, Workspace
from ckpttools.tensors.stream import blocks, peek, run_verified
from ckpttools.wording import counted, listed

_MASK = re.compile(r"(.*[._])?(mask|masks|mask_cache|mask_value|masked_bias)|(.*\.)?(attn|attention)\.bias")
_PARAMETER = re.compile(r"(.*\.)?(weight|bias)")


def may_be_infinite(name: str, tensor: LazyTensor, *, is_buffer: bool = False) -> bool:
    """Return True for a known buffer, an attention mask, or a single number such as a best score so far."""
    return is_buffer or bool(_MASK.fullmatch(name)) or (tensor.numel == 1 and not _PARAMETER.fullmatch(name))


def holds_non_finite(tensor: LazyTensor, *, allow_infinity: bool = False) -> bool:
    """Return True if the tensor holds NaN, or infinity where that is not allowed."""
    for block in blocks(tensor) if tensor.dtype.is_float else ():
        raw = peek(tensor, *block)
        if all_finite(raw, tensor.dtype):
            continue
        if not allow_infinity or np.isnan(raw if raw.dtype.kind == "f" else to_float32(raw, tensor.dtype)).any():
            return True
    return False


def non_finite_entry(path: Path, names: Sequence[str]) -> Entry:
    message = f"{path} holds NaN or infinity in {counted(len(names), 'tensor')}: {listed(names, 3)}."
    return Entry("error", "non_finite", message, "The training had diverged by then. Use an earlier checkpoint.", path)


def diverged_names(tensors: Tensors, advance: Callable[[int], None] | None = None) -> list[str]:
    """Read all the tensors, with CRCs checked, and return the names of those that hold what they may not."""
    suspects, lock = set(), threading.Lock()

    def check(task: tuple[str, int, int], workspace: Workspace) -> None:
        (name, start, count), tensor = task, tensors[task[0]]
        with workspace.scratch(count, tensor.dtype.carrier) as values:
            tensor.read_into(start, values, workspace)
            if not all_finite(values, tensor.dtype):
                suspects.add(name)
        with lock:
            if advance:
                advance(values.nbytes)

    tasks = ((name, *block) for name, tensor in tensors.items() for block in blocks(tensor))
    run_verified(tasks, check, spans_of=lambda task: tensors[task[0]].spans(*task[1:]))
    return [
        n for n, t in tensors.items() if n in suspects and holds_non_finite(t, allow_infinity=may_be_infinite(n, t))
    ]
