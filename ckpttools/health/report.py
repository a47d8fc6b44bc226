"""What a diagnosis consists of."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ckpttools.errors import CkptError
from ckpttools.fixes import worded
from ckpttools.log import Entry, Log

TRAINING_FAULTS = ("loss_scale", "loss_spike", "nan_loss", "non_finite")
"""The codes of findings about the training, as against damage to its files."""


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, or that could not be checked. Only an error makes a checkpoint bad."""

    code: str
    """A stable word for programs."""
    severity: Literal["error", "warning"]
    file: Path | None
    message: str
    fix: str

    @classmethod
    def of(cls, error: CkptError) -> Finding:
        """Return the finding that doctor reports for this error."""
        return finding_from(Entry.of(error), Log())


def finding_from(entry: Entry, log: Log) -> Finding:
    severity: Literal["error", "warning"] = "error" if entry.level == "error" else "warning"
    return Finding(entry.code, severity, entry.path, entry.message, worded(entry.fix, log.options))


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def has_error(entries: Iterable[Entry]) -> bool:
    return any(entry.level == "error" for entry in entries)


@dataclass(frozen=True)
class CheckpointReport:
    """The verdict on one save."""

    step: int
    path: Path
    status: Literal["good", "bad"]
    reason: str
    """A few words for a table; empty when there is nothing to say."""
    findings: list[Finding]
    framework: str
    """trainer, accelerate, deepspeed, lightning, dcp or plain."""
    tag_folder: Path | None
    """Set under DeepSpeed."""
    world_size: int | None
    loss: float | None
    """The last one logged, if it is finite."""
    loss_scale: float | None
    resumable: bool
    """False for a sound checkpoint that was saved without its optimizer."""
    recent_overflow: bool
    """True if the fp16 loss scale fell shortly before this save."""
    watched_step: int | None = None
    """The step at which the watch saw it saved. `step` comes from its name, which may count epochs or saves."""


@dataclass(frozen=True)
class RunReport:
    """What `doctor` found."""

    path: Path
    checkpoints: list[CheckpointReport]
    """Oldest first; empty for a lone file or a model folder."""
    last_good: CheckpointReport | None
    findings: list[Finding]
    """About the run as a whole, or about the lone file or model."""
    losses: list[tuple[int, float | None]] = field(default_factory=list)
    """Each step with its loss as Trainer logged it, or else as the watch saw it; None where that was not finite."""
    warnings: list[str] = field(default_factory=list)
    loss_scales: list[tuple[int, float | None]] = field(default_factory=list)
    """Each step with its fp16 loss scale as the watch saw it, or else as the checkpoints hold it."""
    onset: int | None = None
    """The step from which the training went wrong, if it ended badly."""

    @property
    def healthy(self) -> bool:
        """True if no finding is an error."""
        return not errors_in(self.findings) and all(report.status == "good" for report in self.checkpoints)
