"""What is wrong with one save: its files, what it lacks, and the state of the training when it was made."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ckpttools.errors import CkptError
from ckpttools.health.course import GO_BACK, SaveCourse
from ckpttools.health.folder_findings import FolderState
from ckpttools.health.loss_scale import ScaleHistory
from ckpttools.health.report import has_error
from ckpttools.log import Entry
from ckpttools.runs.find import Save
from ckpttools.runs.framework import History
from ckpttools.runs.latest import latest_findings
from ckpttools.storage.catalog import Folder
from ckpttools.wording import listed


@dataclass(frozen=True)
class Verdict:
    save: Save
    findings: list[Entry] = field(default_factory=list)
    world_size: int | None = None
    loss: float | None = None
    loss_scale: float | None = None
    is_model_only: bool = False
    recent_overflow: bool = False
    watched_step: int | None = None

    @property
    def is_good(self) -> bool:
        return not has_error(self.findings)

    @property
    def is_resumable(self) -> bool:
        return self.is_good and not self.is_model_only


def read_history(save: Save) -> tuple[History, list[Entry]]:
    try:
        return save.framework.history(save.folder) if save.folder else History(), []
    except CkptError as error:
        return History(), [Entry.of(error)]


def judge_save(
    save: Save, state: FolderState, history: History, scales: ScaleHistory, *, is_model_only: bool
) -> Verdict:
    """Add to the findings about a save's files. A run's saves must come in order, since `scales` learns from each."""
    findings, scale, ranks = list(state.findings), state.loss_scale, 0
    if (folder := save.folder) is not None:
        names = [name for name in folder.names if folder.path / name not in save.leftovers]
        ranks = len(states := save.framework.random_states(names))
        findings += _missing_files(save, folder, states, is_model_only)
        findings += save.framework.doubts(folder, save.step, history, state.optimizer_steps)
        if save.tag_folder not in (None, save.path):
            findings += latest_findings(folder, [save.tag_folder] if save.tag_folder else [])
    if scale is not None and scales.has_collapsed(scale):
        before = f" from {scales.reference:g}" if scales.reference else ""
        message = f"At step {save.step} the fp16 loss scale had fallen{before} to {scale.scale:g}: updates are skipped."
        findings = [entry for entry in findings if entry.code != "stale_optimizer"]  # Those skips explain it.
        findings.append(Entry("error", "loss_scale", message, GO_BACK, save.path))
    recent_overflow = scale is not None and scales.fell_recently(scale)
    if scale is not None and not has_error(findings):
        scales.accept(scale)
    return Verdict(
        save,
        findings,
        state.world_size or ranks or None,
        if_finite(history.losses[-1][1] if history.losses else None),
        if_finite(scale.scale if scale else None),
        is_model_only,
        recent_overflow,
    )


def with_course(verdict: Verdict, course: SaveCourse) -> Verdict:
    """Add what the log and the watch say. A fault that the save's own files show is not told twice."""
    codes, last = {entry.code for entry in verdict.findings}, course.last
    if "loss_scale" in codes and verdict.loss is not None:  # The NaN came later, and of that.
        codes.add("nan_loss")
    return replace(
        verdict,
        findings=[*verdict.findings, *(entry for entry in course.findings if entry.code not in codes)],
        loss=if_finite(last.loss) if verdict.loss is None and last else verdict.loss,
        loss_scale=if_finite(last.scale) if verdict.loss_scale is None and last else verdict.loss_scale,
        watched_step=course.seen.step if course.seen else None,
    )


def if_finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _missing_files(save: Save, folder: Folder, ranks: dict[int, str], is_model_only: bool) -> Iterator[Entry]:
    if absent := sorted(set(range(max(ranks, default=0))) - ranks.keys()):
        message = f"{save.path} has no random state for rank {listed(absent)}, so a resume will not replay exactly."
        yield Entry("warning", "missing_file", message, "Copy those files from their nodes.", save.path)
    if missing := save.framework.required(folder, save.weights, is_model_only=is_model_only):
        message = f"{save.path} lacks {listed(missing)}: the save did not finish, or files were deleted."
        yield Entry("error", "missing_file", message, "Restore them, or use an earlier checkpoint.", save.path)
