"""Telling from the command and the environment that this ckpt is one of several, and where they all meet."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import UsageError
from ckpttools.resuming.command import output_named_by
from ckpttools.resuming.hook.flags import flags_and_values
from ckpttools.resuming.record import OWN_FOLDER
from ckpttools.resuming.sameness import digest, on_any_node, scheduler_job

_REACHES_OTHER_NODES = ("srun", "mpirun", "mpiexec", "ssh", "pdsh", "aprun", "jsrun")
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


@dataclass(frozen=True)
class Place:
    """`rank` is None where the launcher's rendezvous numbers the nodes."""

    count: int
    rank: int | None


def place_among_nodes(words: Sequence[str]) -> Place | None:
    """Return None if this ckpt is the training's only one. Raises if it is one of several on its node."""
    environment = os.environ
    tasks, nodes = (_number(environment.get(f"SLURM_STEP_NUM_{name}")) or 1 for name in ("TASKS", "NODES"))
    ranks = _number(environment.get("WORLD_SIZE")) or 1
    if tasks > nodes or ("LOCAL_RANK" in environment and ranks > 1):
        raise UsageError(
            f"ckpt was started as one of {max(tasks, ranks)} tasks, and it needs to be the only one on its node.",
            "Put the launcher after it: `ckpt run --auto -- srun torchrun ...`, or start one task on each node.",
        )
    if tasks > 1:
        return Place(tasks, _number(environment.get("SLURM_PROCID")))
    names = {Path(word).name for word in words}
    if names.intersection(_REACHES_OTHER_NODES):
        return None
    flags = {flag.lstrip("-").replace("-", "_").upper(): value for flag, value in flags_and_values(words)}
    count = _first(flags, "NNODES", "NUM_NODES", "NUM_MACHINES") or _first(environment, "PET_NNODES")
    rank = _number(_first(flags, "NODE_RANK", "MACHINE_RANK") or _first(environment, "PET_NODE_RANK", "NODE_RANK"))
    if not names.intersection(_TORCHRUN):
        if count is None and rank is not None:
            count = environment.get("NNODES")
        elif count is None and "RANK" in environment:
            count, rank = str(ranks), _number(environment["RANK"])
        if rank is None:  # Such a launcher reaches the other nodes by itself.
            return None
    fewest, _, most = (count or "1").partition(":")
    number = _number(fewest) if most in ("", fewest) else None
    return Place(number, rank) if number and number > 1 else None


def meeting_folder(words: Sequence[str], cwd: Path) -> Path:
    """Return a folder that all nodes of this job, and no other job, come up with."""
    rendezvous = [os.environ.get(name) for name in ("MASTER_PORT", "PET_RDZV_ID", "PET_RDZV_ENDPOINT")]
    name = f".ckpt-nodes-v1-{digest(on_any_node(words), scheduler_job(), rendezvous)}"
    output = output_named_by(words, cwd)
    if output is None:
        return cwd / name
    # Beside the run where that is on its file system, since some scripts refuse a folder that is not empty.
    is_beside = not os.path.ismount(output) and (os.access(output.parent, os.W_OK) or not output.parent.exists())
    return (output.parent if is_beside else output / OWN_FOLDER) / name


def _first(values: dict[str, str] | os._Environ[str], *names: str) -> str | None:
    return next((values[name] for name in names if name in values), None)


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else None
