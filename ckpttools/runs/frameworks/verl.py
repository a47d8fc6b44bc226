"""verl: a save is `global_step_N`, with the ranks' files in `actor/` and `critic/`, or for SFT in the folder itself."""

from __future__ import annotations

import re
from pathlib import Path

from ckpttools.layouts import MEGATRON_LAYOUTS, Weights
from ckpttools.layouts import VERL as VERL_FILES
from ckpttools.runs.framework import Framework, step_in
from ckpttools.storage.catalog import Folder

_STEP = re.compile(r"global_step_[0-9]+")
_DATA_POSITION = "data.pt"


class _Verl(Framework):
    name = "verl"
    title = "verl"

    def wrote(self, folder: Folder, weights: list[Weights]) -> bool:
        return any(found.layout is VERL_FILES or _is_megatrons(found) for found in weights)

    def recorded_step(self, folder: Folder) -> int | None:
        return step_in(folder.parent.name) if _STEP.fullmatch(folder.parent.name) else None

    def is_model_only(self, folder: Folder, weights: list[Weights]) -> bool:
        return not any(path.name.startswith("optim") for found in weights for path in found.files)

    def required(self, folder: Folder, weights: list[Weights], *, is_model_only: bool) -> list[str]:
        if not any(found.is_model for found in weights):
            return ["its weights"]
        return ["its optimizer files"] if self.is_model_only(folder, weights) and not is_model_only else []

    def retired(self, run: Folder) -> list[Path]:
        # `max_actor_ckpt_to_keep` removes actor/ from older steps, and leaves the file that is written after it.
        steps = [child for child in run.subfolders if _STEP.fullmatch(child.name)]
        oldest_kept = next((index for index, step in enumerate(steps) if step.has_folder("actor")), 0)
        return [step.path for step in steps[:oldest_kept] if _DATA_POSITION in step]


VERL = _Verl()


def _is_megatrons(weights: Weights) -> bool:
    return weights.layout in MEGATRON_LAYOUTS and weights.path.name == "dist_ckpt"
