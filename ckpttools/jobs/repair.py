"""`ckpt repair`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import CkptError, DamagedError, UnsupportedError
from ckpttools.health.advice import rescue_advice
from ckpttools.health.repair import plan_file_repair, plan_folder_repair
from ckpttools.health.report import errors_in
from ckpttools.health.run import TRAINING_FAULTS, examine_run
from ckpttools.health.salvage import TensorOutcome
from ckpttools.jobs.commit import Commit, write_plan
from ckpttools.layouts.destination import require_new_output
from ckpttools.layouts.model_folder import entry_file
from ckpttools.layouts.model_plan import ModelPlan
from ckpttools.layouts.zero.locate import Located
from ckpttools.layouts.zero.read import read_zero
from ckpttools.storage.hub import StrPath, existing_path, local_path
from ckpttools.storage.source import list_folder, logging_retries
from ckpttools.storage.staging import clear_stale_staging, require_space
from ckpttools.tensors.stream import Progress
from ckpttools.wording import listed


@dataclass(frozen=True)
class RepairResult:
    output: Path
    source: Path
    complete: bool
    """Whether nothing was lost or left unmended. Reduced precision is not a loss."""
    actions: list[str]
    tensors: list[TensorOutcome]
    lost_files: list[Path]
    dry_run: bool
    warnings: list[str]


def repair(
    path: StrPath, output: StrPath, *, tag: str | None = None, dry_run: bool = False, progress: Progress | None = None
) -> RepairResult:
    """Write a mended copy of a file, a model folder or a checkpoint to `output`, which must be new.

    Values are never invented: what cannot be recovered is left out of the copy and reported as lost.
    """
    source, target = existing_path(path), local_path(output)
    warnings = [] if dry_run else clear_stale_staging(target)
    require_new_output(target, source, is_folder=source.is_dir())
    with logging_retries() as retries:
        if source.is_dir():
            plan, whole_tag = plan_folder_repair(source, tag)
        else:
            plan, whole_tag = plan_file_repair(source, target.name), None
        lost = [outcome for outcome in plan.tensors if outcome.status == "lost"]
        if (lost or plan.lost_files) and len(lost) == len(plan.tensors):
            message = " ".join([f"No tensor of {source} can be recovered.", *plan.warnings])
            raise DamagedError("unrecoverable", message, "Copy it again, or use an earlier checkpoint.", source)

        unmended: list[str] = []

        def require_consistent(staged: Path) -> None:
            if whole_tag is not None:
                _require_readable(staged / whole_tag, source / whole_tag, source)
            unmended.extend(_remaining_errors(staged if source.is_dir() else staged / target.name, target))

        files = ModelPlan(plan.files, plan.small_files)
        require_space(target, sum(files.sizes.values()))
        commit = Commit(
            target,
            is_one_file=not source.is_dir(),
            allow_non_finite=True,
            progress=progress,
            before_commit=require_consistent,
        )
        if not dry_run and (non_finite := write_plan(files, commit)):
            warnings.append(f"NaN or infinite values were copied as they are, in {listed(non_finite)}.")
    complete = not (lost or plan.lost_files or unmended)
    warnings += list(dict.fromkeys(plan.warnings)) + unmended + retries.warnings()
    return RepairResult(target, source, complete, plan.actions, plan.tensors, plan.lost_files, dry_run, warnings)


def _remaining_errors(staged: Path, target: Path) -> list[str]:
    """What the doctor still finds in the copy's structure. A diverged loss is not damage."""
    report = examine_run(staged, quick=True)
    findings = errors_in([*report.findings, *(f for checkpoint in report.checkpoints for f in checkpoint.findings)])
    damage = [finding for finding in findings if finding.code not in (*TRAINING_FAULTS, "lost_in_repair")]
    return [f"Not mended: {finding.message.replace(str(staged), str(target))}" for finding in damage]


def _require_readable(copy: Path, original: Path, source: Path) -> None:
    """Shards that cannot be mended must not pass for mended."""
    try:
        read_zero(Located(copy, copy))
    except UnsupportedError:
        return
    except CkptError as error:
        message = f"{error.message.replace(str(copy), str(original))} The shards cannot be mended from each other."
        beside = entry_file([path.name for path in list_folder(source)])
        module = rescue_advice(error.path and original / error.path.name, source)
        survivor = f"{source / beside} is a copy of the weights." if beside else None
        fix = " ".join(filter(None, (error.fix, survivor or (None if "ckpt repair" in str(module) else module))))
        raise DamagedError("unrecoverable", message, fix, original) from error
