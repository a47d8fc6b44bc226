"""Storing what the watch saw in the run folder, and taking it up again."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import CkptError, DamagedError, UnsupportedError
from ckpttools.health.watched import WATCH_FILE, Fault, SeenSave, Watched, read_watched, samples_of
from ckpttools.log import Log
from ckpttools.resuming.watch import Death, Watch
from ckpttools.storage.catalog import Catalog
from ckpttools.storage.stores import disk_catalog

_SAVES_KEPT, _GONE_SAVES_KEPT = 2000, 100
# Other ranks may still have been writing these when they were last sampled.
_UNSETTLED_SAVES = 2
_EARLIER_LAUNCH = "earlier"


def store_watch(
    run: Path, watch: Watch, death: Death | None, save_steps: Mapping[Path, int], began_from: Path | None = None
) -> str | None:
    """Write the record. Never raises: returns a warning if it could not.

    `save_steps` are this launch's saves. `began_from` is the save that it loads, if that does not tell its own step.
    """
    disk, path = disk_catalog(Log()), run / WATCH_FILE
    death = watch.death if death is None or watch.has_outlived(death) else death
    fault = Fault(death.kind, death.onset, death.message) if death else None
    try:
        known = _known_saves(disk, run)
        if began_from and not Watched(saves=known).recognise(disk, began_from, is_folder=began_from.is_dir()):
            known = _with_new_saves(known, disk, run, _EARLIER_LAUNCH, {began_from: watch.began_at})
        # A file that an earlier launch wrote is reported again when it is moved aside.
        own = {saved: step for saved, step in save_steps.items() if step > watch.began_at}
        saves = [_judged(save, watch, fault) for save in _with_new_saves(known, disk, run, watch.launch, own)]
        diverged_at = fault.onset if fault and fault.kind == "diverged" else watch.diverged_at
        saves = _worth_keeping(saves, run)
        record = Watched(watch.points, watch.new_levels, watch.judges_level, saves, fault, diverged_at)
        _replace(path, json.dumps(record.as_json(), separators=(",", ":")))
    except (CkptError, OSError) as error:
        cause = error.message if isinstance(error, CkptError) else f"{error.strerror}."
        return f"What the watch saw could not be stored in {path}: {cause}"
    return None


def load_watch(run: Path) -> Watch:
    """Return the watch as it was last stored, or a new one. Call `rolled_back` on it before it sees more."""
    try:
        record = read_watched(disk_catalog(Log()), run)
    except CkptError:  # The diagnosis names the file.
        return Watch()
    steps = [*(point.step for point in record.points), *(save.shared_until for save in record.saves)]
    return Watch(
        record.points,
        record.new_levels,
        began_at=max(steps, default=0),
        judges_level=record.judges_level,
        diverged_at=record.diverged_at,
    )


def _known_saves(disk: Catalog, run: Path) -> list[SeenSave]:
    """Return the saves on record. A record that cannot be used is put aside, since a newer ckpt may want it."""
    try:
        return read_watched(disk, run).saves
    except (DamagedError, UnsupportedError):
        (run / WATCH_FILE).replace(run / WATCH_FILE.with_suffix(".unusable.json"))
        return []


def _with_new_saves(
    known: list[SeenSave], disk: Catalog, run: Path, launch: str, save_steps: Mapping[Path, int]
) -> list[SeenSave]:
    saves = {(save.launch, save.name, save.step): save for save in known}
    made = sorted(save_steps.items(), key=lambda item: item[1])[-_SAVES_KEPT:]
    for position, (path, step) in enumerate(made):
        name = str(path.relative_to(run)) if path.is_relative_to(run) else path.name
        if (launch, name, step) not in saves or position >= len(made) - _UNSETTLED_SAVES:
            with suppress(CkptError):  # Rotated away, or moved aside.
                if samples := samples_of(disk.open(path)):
                    saves[launch, name, step] = SeenSave(name, step, launch, step, samples)
    return list(saves.values())


def _judged(save: SeenSave, watch: Watch, fault: Fault | None) -> SeenSave:
    """An earlier launch's save keeps its fault, and gains one only if this launch went wrong in their shared past."""
    if save.launch == watch.launch:
        return replace(save, fault=fault if fault and save.step >= fault.onset else None)
    shared = min(save.shared_until, watch.began_at)
    is_late = fault is not None and fault.onset <= shared and fault.onset < watch.began_at
    return replace(save, shared_until=shared, fault=save.fault or (fault if is_late else None))


def _worth_keeping(saves: list[SeenSave], run: Path) -> list[SeenSave]:
    """Drop all but the newest of the saves that are gone. Those may only have been moved."""
    current = {save.name: save for save in saves}
    older = saves[:-_GONE_SAVES_KEPT]
    present = [save for save in older if current[save.name] is save and os.path.exists(run / save.name)]
    return [*present, *saves[-_GONE_SAVES_KEPT:]][-_SAVES_KEPT:]


def _replace(path: Path, text: str) -> None:
    """Write by a rename, so that a kill leaves the old record. The next write reuses what a kill left."""
    path.parent.mkdir(exist_ok=True)
    temporary = path.with_suffix(".tmp")
    temporary.unlink(missing_ok=True)
    try:
        with open(temporary, "x", encoding="ascii") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
