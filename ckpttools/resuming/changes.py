"""How a resumed run differs from the user's script. Each change is relative to the script, never to the last resume."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "bf16"]


@dataclass(frozen=True)
class Changes:
    """What a resume changes. The defaults change nothing."""

    lr_scale: float = 1.0
    """The factor on the script's own learning rate."""
    precision: Precision | None = None
    precision_until_step: int | None = None
    """The step at which the script's own precision returns."""
    split_batch: int = 1
    """The number of parts that each micro-batch is split in."""
    gradient_checkpointing: bool = False
    global_batch: int | None = None
    """Set once the rank count has changed, since the script's own settings then give another one."""

    def __str__(self) -> str:
        until = "" if self.precision_until_step is None else f" until step {self.precision_until_step}"
        parts = (
            self.lr_scale != 1 and f"learning rate x {self.lr_scale:g}",
            self.precision and f"{self.precision}{until}",
            self.split_batch > 1 and f"micro-batch split in {self.split_batch}",
            self.gradient_checkpointing and "gradient checkpointing",
            self.global_batch and f"global batch held at {self.global_batch}",
        )
        return ", ".join(part for part in parts if isinstance(part, str)) or "no changes"

    def flags(self, step: int) -> list[str]:
        """Return the arguments of `ckpt resume` that ask for these changes from `step`."""
        flags = []
        if self.precision_until_step is not None:
            flags += ["--fp32-steps", str(self.precision_until_step - step)]
        elif self.precision:
            flags += [f"--{self.precision}"]
        if self.lr_scale != 1:
            flags += ["--lr-scale", str(self.lr_scale)]
        if self.split_batch > 1:
            flags += ["--split-batch", str(self.split_batch)]
        return flags + ["--gradient-checkpointing"] * self.gradient_checkpointing
