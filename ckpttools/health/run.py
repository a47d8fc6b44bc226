"""A verdict on each checkpoint of a run, and the last good step."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import filter as matching
from pathlib import Path

from ckpttools.errors import CkptError, NotFoundError
from ckpttools.health.folder_findings import examine_folder, latest_findings, tensor_files
from ckpttools.health.loss import find_divergence, logged_losses
from ckpttools.health.loss_scale import ScaleHistory
from ckpttools.health.report import CheckpointReport, Finding, RunReport, errors_in
from ckpttools.health.saves import Save, find_saves
from ckpttools.health.scan import Advance
from ckpttools.layouts.dcp import dcp_folders
from ckpttools.layouts.model_folder import ADAPTER_FILES, MODEL_FILES, weight_files
from ckpttools.layouts.run_names import TRAINER_STATE, random_states
from ckpttools.layouts.zero.locate import tags_in
from ckpttools.storage.source import list_folder
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.stream import Progress
from ckpttools.wording import command, listed

_REASONS = {
    "crc_mismatch": "damaged data",
    "loss_scale": "loss scale collapsed",
    "loss_spike": "loss diverged",
    "nan_loss": "loss is NaN",
    "non_finite": "NaN or infinity",
    "missing_tag": "named by `latest` but gone",
    "placeholders": "weights only in the shards",
    "lost_in_repair": "incomplete repair",
    "wrong_latest": "wrong `latest`",
}
TRAINING_FAULTS = ("loss_scale", "loss_spike", "nan_loss", "non_finite")


def examine_run(path: Path, *, quick: bool = False, progress: Progress | None = None) -> RunReport:
    """`path` is a run, a checkpoint, a model folder or a file. Each checkpoint is judged by itself."""
    saves = find_saves(path)
    is_one_save = [save.path for save in saves] == [path]
    loose = [] if is_one_save or any(save.path.parent == path and save.path.is_file() for save in saves) else [path]
    places = [(save.path, save.tag_folder) for save in saves] + [(folder, None) for folder in loose]
    files = [file for place in places for file in tensor_files(*place)]
    files += [
        file for folder, _ in places if folder.is_dir() for dcp in dcp_folders(folder) for file in list_folder(dcp)
    ]
    if not saves and not files:
        message = f"{path} holds no checkpoints and no weights."
        raise NotFoundError(
            "no_weights",
            message,
            "Pass the folder that the training saved into; under Lightning, lightning_logs/version_N.",
            path,
        )
    advance = _counting(files, progress)
    history = ScaleHistory()
    reports = [_examine_save(save, history, saves, quick, advance) for save in saves]
    findings = [f for folder in loose for f in examine_folder(folder, None, quick=quick, advance=advance).findings]
    good = [report for report in reports if report.status == "good"]
    last_good = good[-1] if good else None
    if any(save.tag_folder == save.path and save.path.parent == path for save in saves):
        # With no good tag, any that exists is as right as another.
        tags = [report.path.name for report in good] or tags_in(path)
        findings += latest_findings(path, tags, tags[-1] if tags else None)
    reports = [replace(r, findings=[_with_way_back(f, r, path, good) for f in r.findings]) for r in reports]
    losses = next(filter(None, (_losses(folder) for folder in [*(s.path for s in reversed(saves)), path])), [])
    plotted = [(step, loss if math.isfinite(loss) else None) for step, loss in losses]
    return RunReport(path, reports, last_good, findings, plotted)


def _counting(files: list[Path], progress: Progress | None) -> Advance | None:
    if progress is None:
        return None
    total, done = sum(os.path.getsize(file) for file in files if os.path.exists(file)), 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        progress(done, total)

    return advance


def _examine_save(
    save: Save, history: ScaleHistory, siblings: list[Save], quick: bool, advance: Advance | None
) -> CheckpointReport:
    if not os.path.lexists(save.path):
        message = f"{save.path.parent / 'latest'} names {save.path.name}, but there is no such folder."
        gone = Finding("missing_tag", "error", save.path, message, "Restore that folder, if it was moved.")
        return _report(save, [gone])
    state = examine_folder(save.path, save.tag_folder, quick=quick, advance=advance)
    names = [path.name for path in list_folder(save.path)] if save.path.is_dir() else []
    is_model_only = _is_model_only(save) and all(map(_is_model_only, siblings))
    findings = [*state.findings, *_missing_files(save, names, is_model_only)]
    losses = _losses(save.path)
    scale = state.loss_scale
    if scale is not None and history.has_collapsed(scale):
        before = f" from {history.reference:g}" if history.reference else ""
        message = f"At step {save.step} the fp16 loss scale had fallen{before} to {scale.scale:g}: updates are skipped."
        findings.append(Finding("loss_scale", "error", save.path, message, "Go back to an earlier checkpoint."))
    findings += _loss_findings(save, losses)
    recent_overflow = scale is not None and history.fell_recently(scale)
    if scale is not None and not errors_in(findings):
        history.accept(scale)
    ranks = len(random_states(names, save.framework))
    return replace(
        _report(save, findings),
        world_size=state.world_size or ranks or None,
        loss=losses[-1][1] if losses and math.isfinite(losses[-1][1]) else None,
        loss_scale=scale.scale if scale is not None and math.isfinite(scale.scale) else None,
        resumable=not is_model_only and not errors_in(findings),
        recent_overflow=recent_overflow,
    )


def _report(save: Save, findings: list[Finding]) -> CheckpointReport:
    errors = errors_in(findings)
    codes = dict.fromkeys(finding.code for finding in errors or findings)
    reason = ", ".join(_REASONS.get(code, code.replace("_", " ")) for code in codes)
    return CheckpointReport(
        step=save.step,
        path=save.path,
        status="bad" if errors else "good",
        reason=reason,
        findings=findings,
        framework=save.framework,
        tag_folder=save.tag_folder,
        world_size=None,
        loss=None,
        loss_scale=None,
        resumable=False,
        recent_overflow=False,
    )


def _is_model_only(save: Save) -> bool:
    """Trainer's `save_only_model`. Its state file is written last, so this is no save that was cut short."""
    if save.framework != "trainer" or save.tag_folder is not None:
        return False
    names = [path.name for path in list_folder(save.path)]
    return TRAINER_STATE in names and not any(name.startswith(("optimizer", "scheduler", "rng_")) for name in names)


def _missing_files(save: Save, names: list[str], is_model_only: bool) -> Iterator[Finding]:
    is_sharded = save.tag_folder is not None
    has_weights = weight_files(names, MODEL_FILES + ADAPTER_FILES) or matching(names, "pytorch_model_fsdp*")
    missing = [] if is_sharded or has_weights or save.framework in ("lightning", "dcp") else ["its weights"]
    has_optimizer = is_sharded or bool(matching(names, "optimizer*"))
    if save.framework == "trainer":
        missing += [] if TRAINER_STATE in names else [TRAINER_STATE]
        missing += [] if has_optimizer or is_model_only else ["optimizer.pt"]
        # Without it Trainer skips the optimizer's state too. DeepSpeed may keep the scheduler in its own files.
        missing += [] if "scheduler.pt" in names or is_sharded or is_model_only else ["scheduler.pt"]
    elif save.framework == "accelerate":
        missing += [] if has_optimizer else ["optimizer.bin"]
        missing += [] if random_states(names, save.framework) else ["random_states_0.pkl"]
    ranks = random_states(names, save.framework)
    expects_one = save.framework == "trainer" and not (missing or is_model_only)
    if absent := sorted(set(range(max(ranks, default=int(expects_one)))) - ranks.keys()):
        message = f"{save.path} has no random state for rank {listed(absent)}, so a resume will not replay exactly."
        yield Finding("missing_file", "warning", save.path, message, "Copy those files from their nodes.")
    if missing:
        message = f"{save.path} lacks {listed(missing)}: the save did not finish, or files were deleted."
        yield Finding("missing_file", "error", save.path, message, "Restore them, or use an earlier checkpoint.")


def _losses(folder: Path) -> list[tuple[int, float]]:
    with suppress(CkptError):
        return logged_losses(read_json_object(folder / TRAINER_STATE).get("log_history"))
    return []


def _loss_findings(save: Save, losses: list[tuple[int, float]]) -> Iterator[Finding]:
    values, file, fix = [loss for _, loss in losses], save.path / TRAINER_STATE, "Go back to an earlier checkpoint."
    # One NaN is an ordinary skipped fp16 step.
    if len(values) >= 2 and not any(map(math.isfinite, values[-2:])):
        message = f"By step {save.step} the loss was NaN, which Trainer logs as 0.0."
        yield Finding("nan_loss", "error", file, message, fix)
    elif divergence := find_divergence(values):
        best = f"{divergence.best:.3g} at step {losses[divergence.best_index][0]}"
        message = f"By step {save.step} the loss had risen to {divergence.level:.3g}, from {best}."
        yield Finding("loss_spike", "error", file, message, fix)


def _with_way_back(finding: Finding, report: CheckpointReport, run: Path, good: list[CheckpointReport]) -> Finding:
    earlier = [other for other in good if other.step < report.step and other.resumable]
    if not earlier or finding.severity != "error" or "`ckpt " in finding.fix:
        return finding
    step, is_fp16 = earlier[-1].step, finding.code == "loss_scale" or report.loss_scale is not None
    changes = [*(["--fp32"] if is_fp16 else []), "--lr-scale", "0.5"] if finding.code in TRAINING_FAULTS else []
    resume = f"Resume from step {step}: {command('ckpt', 'resume', run, '--step', step, *changes)}"
    resume += ", then ` -- ` and your launch command unless `ckpt run` recorded it."
    return replace(finding, fix=resume if changes else f"{finding.fix} {resume}")
