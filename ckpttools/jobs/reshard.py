"""`ckpt reshard`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import UsageError
from ckpttools.fixes import UseOption
from ckpttools.jobs.job import running
from ckpttools.layouts import ZERO, ReadOptions
from ckpttools.output.commit import Commit, claimed
from ckpttools.output.destination import require_apart, require_new
from ckpttools.runs.open import choose_shards
from ckpttools.runs.reshard import reshard_save
from ckpttools.storage.address import StrPath, path_of
from ckpttools.tensors.stream import Progress


@dataclass(frozen=True)
class ReshardResult:
    """What a reshard wrote, or in a dry run would write."""

    output: Path
    source: Path
    stage: int
    old_world_size: int
    world_size: int
    global_batch: int | None
    """Samples a step, which the new launch should keep."""
    files: dict[str, int]
    """The size of each in bytes, by path within the output."""
    dry_run: bool
    notes: list[str]
    warnings: list[str]


def reshard(
    checkpoint: StrPath,
    output: StrPath,
    *,
    world_size: int,
    tag: str | None = None,
    trust_shards: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ReshardResult:
    """Write a ZeRO checkpoint, optimizer state and side files included, that resumes on `world_size` processes.

    Tensor and pipeline parallelism stay as they are; the data-parallel ranks change.

    Args:
        checkpoint: A checkpoint folder, a tag folder, or a run folder, of which the newest checkpoint is read.
        output: The folder to write. It must be new.
        world_size: The number of processes to resume on.
        tag: Which save to read, in place of the one that `latest` names.
        trust_shards: Skip the check that all shards are from one save.
        dry_run: Plan and check everything, and write nothing.
        progress: Called with the bytes written and the bytes in all.

    Raises:
        CkptError: Also for optimizer state whose layout is not known. Then there is no output.
    """
    if world_size < 1:
        fix = UseOption("Give {} the new number of GPUs.", "world_size")
        raise UsageError(f"{world_size} is not a number of ranks.", fix)
    with running(reshard) as job:
        target, log = path_of(output), job.log
        weights = choose_shards(job.open_path(checkpoint), log, tag, ZERO)
        require_apart(target, (weights.home or weights.folder).path, job.disk)
        with claimed(target, job.disk, dry_run=dry_run) as destination:
            require_new(destination, is_folder=True)
            new = reshard_save(weights, world_size, ReadOptions(trust_shards=trust_shards), log)
            commit = Commit(new.files, allow_non_finite=True, progress=progress)
            if destination.commit(commit):
                log.warn("The checkpoint holds NaN or infinite values; `ckpt doctor` says where.")
    return ReshardResult(
        target,
        weights.path,
        new.stage,
        new.old_world_size,
        world_size,
        new.global_batch,
        commit.sizes,
        dry_run,
        log.notes,
        log.warnings,
    )
