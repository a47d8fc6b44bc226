"""The note that repair leaves in a copy which lacks something, so that the copy cannot later pass for whole."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.health.report import Finding
from ckpttools.health.salvage import RepairPlan
from ckpttools.storage.text import json_bytes, read_json_object
from ckpttools.wording import listed

LOSS_RECORD = "ckpt-repair.json"
_VERSION = 1


def loss_record(plan: RepairPlan) -> bytes | None:
    lost = [tensor for tensor in plan.tensors if tensor.status == "lost"]
    files = {path.name: path.name.startswith(("rng_state", "random_states")) for path in plan.lost_files}
    record = {
        "lost": [t.name for t in lost if not t.is_optimizer_state] + [n for n, minor in files.items() if not minor],
        "restarted": [t.name for t in lost if t.is_optimizer_state] + [n for n, minor in files.items() if minor],
        "reduced_precision": [tensor.name for tensor in plan.tensors if tensor.status == "reduced_precision"],
    }
    return json_bytes({"version": _VERSION, **record}) if any(record.values()) else None


def recorded_losses(folder: Path) -> Iterator[Finding]:
    path, fix = folder / LOSS_RECORD, f"Delete {folder / LOSS_RECORD} to accept that."
    if not path.exists():
        return
    try:
        record = {key: names for key, names in read_json_object(path).items() if isinstance(names, list)}
    except CkptError as error:
        yield Finding.of(error)
        return
    if lost := record.get("lost"):
        yield Finding(
            "lost_in_repair", "error", path, f"{folder} is a repaired copy that lacks {listed(lost, 3)}.", fix
        )
    elif inexact := record.get("restarted", []) + record.get("reduced_precision", []):
        message = f"{folder} is a repaired copy in which some state is rounded or starts afresh: {listed(inexact, 3)}."
        yield Finding("lost_in_repair", "warning", path, message, fix)
