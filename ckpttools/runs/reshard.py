"""A whole save for another number of ranks: its layout's files, each rank's random state, and all the rest."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ckpttools.fixes import UseOption
from ckpttools.formats.plan import plan_copy
from ckpttools.layouts import ReadOptions, Resharded, Weights, find_weights
from ckpttools.log import Log
from ckpttools.runs.companions import companions
from ckpttools.runs.framework import step_in, tags_among
from ckpttools.runs.frameworks import FRAMEWORKS


def reshard_save(weights: Weights, world_size: int, options: ReadOptions, log: Log) -> Resharded:
    """Plan the save. New ranks take the random state of the old ones in turn."""
    new, home = weights.layout.reshard(weights, world_size, options, log), weights.home or weights.folder
    tag, copies = home.catalog.real_path(weights.path).name, _other_files(weights, log)
    copies = {(f"{tag}/{name}" if home.path == weights.path else name): path for name, path in copies.items()}
    for framework in FRAMEWORKS:
        by_rank = framework.random_states(list(copies))
        old = [copies.pop(name) for name in by_rank.values()]
        if old and max(by_rank) >= len(old):
            log.warn(f"{home.path} lacks the random state of some ranks; the others' is used in its place.")
        copies |= {framework.random_state_name(r, world_size): old[r % len(old)] for r in range(world_size) if old}
    if "scheduler.bin" in copies and new.old_world_size != world_size:
        log.warn(
            "Accelerate steps a prepared scheduler once for each process, so its position in scheduler.bin is in "
            f"units of {new.old_world_size} processes. Check the learning rate after resuming."
        )
    _advise_on_batch(new.global_batch, world_size // new.model_ranks, log)
    return replace(new, files={name: plan_copy(home.catalog.file(path)) for name, path in copies.items()} | new.files)


def _other_files(weights: Weights, log: Log) -> dict[str, Path]:
    home = weights.home or weights.folder
    name = home.catalog.real_path(weights.path).name
    tag = home.path if home.path == weights.path else home.path / name
    for other in tags_among(find_weights(home)):
        if other.path != tag and step_in(other.path.name) is None:
            fix = UseOption("Reshard it too, with {}.", "tag", other.path.name)
            log.warn(f"{other.path} may be another model of this run.", fix)
    paths = companions(home, {tag / path.name for path in weights.files}, log)
    statuses = ((path, home.catalog.status(path)) for path in paths)
    files = {}
    for path, status in statuses:
        if status is None or not status.is_file:
            log.warn(f"{path} is not a file that can be copied, and is left out.")
        else:
            files[home.name_of(path)] = path
    return files


def _advise_on_batch(batch: int | None, data_ranks: int, log: Log) -> None:
    if batch is not None and batch % data_ranks:
        log.note(f"The global batch was {batch}, which {data_ranks} ranks cannot share evenly, so it will change.")
    elif batch is not None:
        log.note(
            f"To keep the global batch of {batch}, make micro-batch times accumulation steps {batch // data_ranks}."
        )
