"""`ckpt repair`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import DamagedError
from ckpttools.formats.salvage import TensorOutcome
from ckpttools.health.repair import plan_file_repair, plan_folder_repair, require_readable, unmended
from ckpttools.jobs.job import running
from ckpttools.output.commit import Commit, claimed
from ckpttools.output.destination import require_apart, require_new
from ckpttools.storage.address import StrPath, path_of
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.stream import Progress
from ckpttools.wording import listed


@dataclass(frozen=True)
class RepairResult:
    """What a repair wrote, or in a dry run would write."""

    output: Path
    source: Path
    complete: bool
    """True if nothing was lost or left unmended. Reduced precision is not a loss."""
    actions: list[str]
    """What was mended, and how."""
    tensors: list[TensorOutcome]
    lost_files: list[Path]
    """Those of which nothing could be had."""
    dry_run: bool
    warnings: list[str]
    notes: list[str] = field(default_factory=list)


def repair(
    path: StrPath, output: StrPath, *, tag: str | None = None, dry_run: bool = False, progress: Progress | None = None
) -> RepairResult:
    """Write a mended copy. Values are never invented: what cannot be recovered is left out and reported as lost.

    Args:
        path: A file, a model folder, an adapter or a checkpoint. It is not changed.
        output: Where the copy goes. It must be new.
        tag: Which DeepSpeed save to mend, in place of the last good one.
        dry_run: Say what would be recovered, and write nothing.
        progress: Called with the bytes written and the bytes in all.

    Raises:
        CkptError: If nothing can be recovered. Then there is no output.
    """
    with running(repair) as job:
        source, target, log = job.open_path(path), path_of(output), job.log
        require_apart(target, source.path, job.disk)
        is_one_file = not isinstance(source, Folder)
        with claimed(target, job.disk, dry_run=dry_run, is_one_file=is_one_file) as destination:
            require_new(destination, is_folder=not is_one_file)
            if isinstance(source, Folder):
                plan, whole = plan_folder_repair(source, tag, log)
            else:
                plan, whole = plan_file_repair(source, target.name, log), []
            lost = [outcome for outcome in plan.tensors if outcome.status == "lost"]
            if (lost or plan.lost_files) and len(lost) == len(plan.tensors):
                message = " ".join([f"No tensor of {source.path} can be recovered.", *log.warnings])
                raise DamagedError(
                    "unrecoverable", message, "Copy it again, or use an earlier checkpoint.", source.path
                )

            def check(copy: Folder) -> None:
                for weights in whole:
                    require_readable(weights, job.disk.folder(source.path), copy)
                for message in unmended(copy if isinstance(source, Folder) else copy.file(target.name), target):
                    log.warn(message, code="unmended")

            commit = Commit(plan.files, allow_non_finite=True, progress=progress, before_commit=check)
            if non_finite := destination.commit(commit):
                log.warn(f"NaN or infinite values were copied as they are, in {listed(non_finite)}.")
    complete = not (lost or plan.lost_files or log.has("unmended"))
    return RepairResult(
        target, source.path, complete, plan.actions, plan.tensors, plan.lost_files, dry_run, log.warnings, log.notes
    )
