"""How a training is watched, as the user asked."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import UsageError


@dataclass(frozen=True)
class Supervision:
    """The options of `run` and `resume`. `reshard` writes a checkpoint for a rank count, and returns warnings."""

    auto: bool
    max_attempts: int
    grace_seconds: float
    quick: bool
    stdout_to_stderr: bool
    say: Callable[[str], None]
    alert: Callable[[str], None]
    reshard: Callable[[Path, Path, int], list[str]]
    in_place: bool = False
    on_event: str | None = None

    def __post_init__(self) -> None:
        if self.max_attempts < 1:
            raise UsageError(f"`--max-attempts` is {self.max_attempts}.", "Give 1 or more.")
        if not 0 <= self.grace_seconds < math.inf:
            raise UsageError(f"`--grace` is {self.grace_seconds}.", "Give a number of seconds, 0 or more.")

    @property
    def stdout(self) -> int | None:
        """The descriptor for the training's standard output, or None for ckpt's own."""
        return 2 if self.stdout_to_stderr else None
