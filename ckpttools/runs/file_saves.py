"""Saves that are one file each, and the earlier ones that the resume hook kept when a script overwrote them."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckpttools.errors import DamagedError, NotFoundError, UnsupportedError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.scalars import scalar
from ckpttools.formats.tree import SavedTensor, attributes_of, mapping_of
from ckpttools.storage.catalog import Folder
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import read_text
from ckpttools.wording import natural_order

KEPT = ("_ckpt", "kept-v1")
"""Beside a save, this holds `N/NAME` for each earlier file of that name. N counts up."""
COUNTED_STEPS = Path("_ckpt", "steps-v1")
"""Beside saves that record no step, this holds those that the hook counted, by a digest of each file's end."""
_END_BYTES = 65536
STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iter_num", "iteration", "iter")


def kept_folders(folder: Folder) -> list[Folder]:
    """Return the folders that each hold one kept file, oldest first."""
    for name in KEPT:
        if not folder.has_folder(name):
            return []
        folder = folder.child(name)
    return sorted(folder.subfolders, key=lambda child: natural_order(child.name))


def place_of(save: Path) -> Path:
    """Return where the script wrote a save, which is not where a kept one lies."""
    return save.parents[3] / save.name if save.parts[-4:-2] == KEPT else save


def entries_of(folder: Folder, name: str) -> dict[Any, Any] | None:
    """Return the top level of a torch file, or None if it cannot be read. Doctor says why."""
    with suppress(DamagedError, NotFoundError, UnsupportedError):
        return mapping_of(read_torch_file(folder.file(name)).tree)
    return None


def optimizer_in(entries: dict[Any, Any]) -> dict[Any, Any] | None:
    values = (item for value in entries.values() for item in (value if isinstance(value, list) else [value]))
    return next((state for state in map(mapping_of, values) if "state" in state and "param_groups" in state), None)


def has_weights_in(value: object, depth: int = 12) -> bool:
    """Return whether there is a float tensor, other than a scalar, outside the optimizer's state."""
    if isinstance(value, SavedTensor):
        return bool(value.shape) and value.dtype.is_float
    entries = mapping_of(value) or attributes_of(value)
    items = value if isinstance(value, list | tuple) else [] if "param_groups" in entries else entries.values()
    return depth > 0 and any(has_weights_in(item, depth - 1) for item in items)


def step_of(entries: dict[Any, Any]) -> int | None:
    """Return the step that a script recorded, or else the one that its optimizer has counted."""
    if (step := next((entries[key] for key in STEP_KEYS if type(entries.get(key)) is int), None)) is not None:
        return int(step)
    states = list(mapping_of((optimizer_in(entries) or {}).get("state")).values())[:4]
    with suppress(DamagedError):
        counts = (scalar(mapping_of(state).get("step")) for state in states)
        return max((int(count) for count in counts if count and count < 1 << 60), default=None)
    return None


def counted_step(run: Folder, file: SourceFile) -> int | None:
    """Return the step at which the hook saw this file written, under whatever name."""
    if not run.holds(run.path / COUNTED_STEPS):
        return None
    length = min(file.size, _END_BYTES)
    digest = hashlib.sha256(file.read(file.size - length, length)).hexdigest()[:16]
    with suppress(DamagedError):
        steps = re.findall(rf"{digest} ([0-9]{{1,18}})\r?\n", read_text(run.catalog.file(run.path / COUNTED_STEPS)))
        return int(steps[-1]) if steps else None
    return None


def epoch_of(entries: dict[Any, Any]) -> int | None:
    return epoch if type(epoch := entries.get("epoch")) is int else None


def series_of(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)
