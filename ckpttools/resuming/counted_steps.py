"""How many updates lie behind a save. The watch and the hook count these, and a name such as `epoch_3` does not."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.health.report import CheckpointReport
from ckpttools.health.watched import read_watched
from ckpttools.log import Log
from ckpttools.runs.file_saves import entries_of, optimizer_in, step_of
from ckpttools.runs.framework import step_in
from ckpttools.runs.frameworks.accelerate import ACCELERATE
from ckpttools.runs.frameworks.plain import PLAIN
from ckpttools.storage.catalog import Folder
from ckpttools.storage.stores import disk_catalog

_TORCH_SUFFIXES = (".pt", ".pth", ".tar", ".bin", ".ckpt")


def counted_step_of(save: CheckpointReport) -> int:
    """Return the step at which the watch saw the save made, or else the best that the save itself tells."""
    if save.framework not in (ACCELERATE.name, PLAIN.name):  # The others keep the count themselves.
        return save.step
    if save.watched_step is not None:
        return save.watched_step
    if step_in(save.path.name) is None and save.tag_folder is None:
        with suppress(CkptError):
            place = disk_catalog(Log()).open(save.path)
            return (_step_of_optimizer(place) if isinstance(place, Folder) else None) or save.step
    return save.step


def watched_steps(run: Path, saves: Mapping[Path, int]) -> dict[Path, int]:
    """Return the saves with the steps that the watch has on record, in place of those that they have."""
    disk = disk_catalog(Log())
    with suppress(CkptError):  # Doctor names a record that cannot be used.
        watched = read_watched(disk, run)
        seen = {path: watched.recognise(disk, path, is_folder=path.is_dir()) for path in saves}
        return {path: known.step if (known := seen[path]) else step for path, step in saves.items()}
    return dict(saves)


def _step_of_optimizer(save: Folder) -> int | None:
    for name in sorted(save.file_names, key=lambda name: "optim" not in name):
        entries = entries_of(save, name) if name.endswith(_TORCH_SUFFIXES) else None
        if entries and "param_groups" in entries:
            return step_of({"optimizer": entries})
        if entries and optimizer_in(entries):
            return step_of(entries)
    return None
