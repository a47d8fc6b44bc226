"""What the arguments of `ckpt resume` ask for."""

from __future__ import annotations

import math
import os
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Literal

from ckpttools.errors import UsageError
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.sameness import digest, in_any_job
from ckpttools.storage.address import Url


@dataclass(frozen=True)
class Request:
    run: Path | None = None
    command: tuple[str, ...] = ()
    lr_scale: float | None = None
    precision: Literal["fp32", "bf16", "script"] | None = None
    fp32_steps: int | None = None
    split_batch: int | None = None
    gradient_checkpointing: bool | None = None
    step: int | None = None
    trained_on: int | None = None
    output: Path | None = None
    in_place: bool = False

    def __post_init__(self) -> None:
        if self.lr_scale is not None and not 0 < self.lr_scale < math.inf:
            raise UsageError(f"`--lr-scale` is {self.lr_scale}.", "Give a number above 0, such as 0.5.")
        if self.precision not in (None, "fp32", "bf16", "script"):
            raise UsageError(f"{self.precision!r} is not a precision.", "Give fp32, bf16 or script.")
        if self.fp32_steps is not None and self.precision not in (None, "fp32"):
            raise UsageError("`--fp32-steps` asks for fp32, and another precision was given too.", "Leave one out.")
        counts = {"--fp32-steps": self.fp32_steps, "--split-batch": self.split_batch, "--trained-on": self.trained_on}
        for flag, count in counts.items():
            if count is not None and count < 1:
                raise UsageError(f"`{flag}` is {count}.", "Give 1 or more.")
        if isinstance(self.output, Url):
            raise UsageError(f"A training cannot save into {self.output}.", "Pass `--output` a folder on a disk.")
        if self.in_place and self.output is not None:
            raise UsageError("`--in-place` stays in the run folder, and `--output` names another.", "Leave one out.")
        if self.in_place and isinstance(self.run, Url):
            raise UsageError(f"A training cannot save into {self.run}.", "Leave out `--in-place`.")

    @property
    def is_only_a_command(self) -> bool:
        return bool(self.command) and self == Request(command=self.command, in_place=self.in_place)

    @property
    def digest(self) -> str:
        """The same for the same line in a requeued job."""
        places = [
            path if path is None or isinstance(path, Url) else os.path.realpath(path)
            for path in (self.run, self.output)
        ]
        rest = astuple(replace(self, run=None, output=None, command=tuple(in_any_job(self.command))))
        return digest(places, rest)

    def applied_to(self, inherited: Changes) -> Changes:
        changes = inherited
        if self.precision or self.fp32_steps:
            forced = None if self.precision == "script" else self.precision or "fp32"
            changes = replace(changes, precision=forced, precision_until_step=None)
        if self.gradient_checkpointing is not None:
            changes = replace(changes, gradient_checkpointing=self.gradient_checkpointing)
        return replace(
            changes, lr_scale=self.lr_scale or changes.lr_scale, split_batch=self.split_batch or changes.split_batch
        )
