"""What is wrong with a torch.distributed.checkpoint folder."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.health.file_findings import may_be_infinite, non_finite_finding, truly_non_finite
from ckpttools.health.report import Finding
from ckpttools.health.scan import Advance
from ckpttools.layouts.dcp import EVERYTHING, read_dcp
from ckpttools.tensors.dtypes import all_finite
from ckpttools.tensors.lazy import TensorMap, Workspace
from ckpttools.tensors.stream import blocks, run_verified


def dcp_findings(folder: Path, *, quick: bool, advance: Advance | None) -> Iterator[Finding]:
    try:
        tensors = read_dcp(folder, EVERYTHING).tensors
        suspects = set() if quick else _read_all(tensors, advance)
        names = [n for n, t in tensors.items() if n in suspects and truly_non_finite(t, may_be_infinite(n, t))]
    except CkptError as error:
        yield Finding.of(error)
        return
    if names:
        yield non_finite_finding(folder, names)


def _read_all(tensors: TensorMap, advance: Advance | None) -> set[str]:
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

    run_verified(((name, *block) for name, tensor in tensors.items() for block in blocks(tensor)), check)
    return suspects
