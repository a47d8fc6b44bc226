"""What a diagnosis consists of."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ckpttools.errors import RESTORE, CkptError

Framework = Literal["trainer", "accelerate", "deepspeed", "lightning", "dcp"]


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["error", "warning"]
    file: Path | None
    message: str
    fix: str

    @classmethod
    def of(cls, error: CkptError) -> Finding:
        # The usual advice ends by pointing to the doctor, who is speaking.
        return cls(error.code, "error", error.path, error.message, RESTORE if RESTORE in error.fix else error.fix)


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


@dataclass(frozen=True)
class CheckpointReport:
    step: int
    path: Path
    status: Literal["good", "bad"]
    reason: str
    """A few words for a table; empty when there is nothing to say."""
    findings: list[Finding]
    framework: Framework
    tag_folder: Path | None
    """Set under DeepSpeed."""
    world_size: int | None
    loss: float | None
    """The last one logged, if it is finite."""
    loss_scale: float | None
    resumable: bool
    """False for a sound checkpoint that was saved without its optimizer."""
    recent_overflow: bool
    """The fp16 loss scale fell shortly before this save."""


@dataclass(frozen=True)
class RunReport:
    path: Path
    checkpoints: list[CheckpointReport]
    """Oldest first; empty for a lone file or a model folder."""
    last_good: CheckpointReport | None
    findings: list[Finding]
    """About the run as a whole, or about the lone file or model."""
    losses: list[tuple[int, float | None]] = field(default_factory=list)
    """(step, loss) as Trainer logged it; None where it was not finite."""
    warnings: list[str] = field(default_factory=list)

    @property
    def healthy(self) -> bool:
        return not errors_in(self.findings) and all(report.status == "good" for report in self.checkpoints)
