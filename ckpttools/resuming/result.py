"""What `run` and `resume` return."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ckpttools.resuming.changes import Changes


@dataclass(frozen=True)
class Attempt:
    """One launch. `step` and `checkpoint` are where it began, and are None for a training from scratch.

    `outcome` is finished, handed_over, interrupted, crashed, hung, node_lost, out_of_memory, loss_scale, nan_loss,
    diverged, refused, or planned in a dry run.
    """

    command: tuple[str, ...]
    step: int | None
    checkpoint: Path | None
    reason: str | None
    changes: Changes
    outcome: str
    detail: str
    exit_status: int | None = None
    last_step: int | None = None
    skipped_steps: tuple[int, ...] = ()
    """Steps whose update was left out, since their batch gave a NaN twice."""


@dataclass(frozen=True)
class TrainingResult:
    """`outcome` is the last attempt's. `exit_status` is the training's, or 1 where `auto` gave up on a status of 0.

    `output` is the folder with the newest checkpoints, and `advice` says what to do if the training did not finish.
    """

    outcome: str
    exit_status: int
    output: Path | None
    cwd: Path
    attempts: tuple[Attempt, ...]
    advice: str | None
    warnings: tuple[str, ...]
    dry_run: bool = False
