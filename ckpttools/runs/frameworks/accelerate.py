"""A loop that calls Accelerate's `save_state`."""

from __future__ import annotations

import re

from ckpttools.layouts import Weights
from ckpttools.runs.framework import (
    Framework,
    ResumeSupport,
    has_optimizer,
    has_portable_fsdp_state,
    has_weights,
    model_subfolders,
)
from ckpttools.runs.frameworks.trainer import SIGNS_OF_TRAINER
from ckpttools.storage.catalog import Folder


class _Accelerate(Framework):
    name = "accelerate"
    title = "Accelerate"
    resume = ResumeSupport(controls_batch=False, may_save_on_one_rank=True)
    random_state = re.compile(r"random_states_(\d{1,6})\.pkl")

    def wrote(self, folder: Folder, weights: list[Weights]) -> bool:
        # Under FSDP, Trainer saves its optimizer through Accelerate.
        has_own_optimizer = "optimizer.bin" in folder and not any(name in folder for name in SIGNS_OF_TRAINER)
        return has_own_optimizer or bool(self.random_states(folder.names))

    def required(self, folder: Folder, weights: list[Weights], *, is_model_only: bool) -> list[str]:
        present = {
            "its weights": has_weights(folder, weights) or bool(model_subfolders(folder)),
            "optimizer.bin": has_optimizer(folder, weights),
            self.random_state_name(0, 1): bool(self.random_states(folder.names)),
        }
        return [name for name, is_there in present.items() if not is_there]

    def fits_any_rank_count(self, folder: Folder) -> bool:
        return has_portable_fsdp_state(folder)

    def random_state_name(self, rank: int, world_size: int) -> str:
        return f"random_states_{rank}.pkl"


ACCELERATE = _Accelerate()
