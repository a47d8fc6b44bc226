"""PyTorch Lightning: a save is one `.ckpt` file, or under DeepSpeed and sharded FSDP a folder of that name."""

from __future__ import annotations

from ckpttools.layouts import LIGHTNING_STATE, Weights, lightning_step
from ckpttools.runs.framework import Framework, ResumeSupport, tags_among
from ckpttools.storage.catalog import Folder


class _Lightning(Framework):
    name = "lightning"
    title = "Lightning"
    resume = ResumeSupport(controls_batch=False, saves_on_request=True, may_save_on_one_rank=True)

    def wrote(self, folder: Folder, weights: list[Weights]) -> bool:
        is_named = self.wrote_file(folder.catalog.real_path(folder.path).name)
        is_sharded = any(w.layout.is_training_state and w.path == folder.path for w in weights)
        return (is_named and bool(tags_among(weights))) or (is_sharded and (is_named or LIGHTNING_STATE in folder))

    def recorded_step(self, folder: Folder) -> int | None:
        return lightning_step(folder)

    def required(self, folder: Folder, weights: list[Weights], *, is_model_only: bool) -> list[str]:
        if not weights:
            return ["its weights"]
        return [] if tags_among(weights) or LIGHTNING_STATE in folder else [LIGHTNING_STATE]

    def wrote_file(self, name: str) -> bool:
        return name.endswith(".ckpt")


LIGHTNING = _Lightning()
