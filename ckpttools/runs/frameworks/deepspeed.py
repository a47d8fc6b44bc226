"""A loop that calls DeepSpeed's `save_checkpoint` itself."""

from __future__ import annotations

from ckpttools.layouts import Weights
from ckpttools.runs.framework import Framework, ResumeSupport, tags_among
from ckpttools.storage.catalog import Folder


class _DeepSpeed(Framework):
    name = "deepspeed"
    title = "DeepSpeed"
    resume = ResumeSupport()

    def wrote(self, folder: Folder, weights: list[Weights]) -> bool:
        return bool(tags_among(weights))


DEEPSPEED = _DeepSpeed()
