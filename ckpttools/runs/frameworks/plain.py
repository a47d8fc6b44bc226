"""A loop of the user's own, which saves one file with its optimizer, or files of any name in numbered folders."""

from __future__ import annotations

from ckpttools.layouts import Weights
from ckpttools.models.file_roles import FileRole, file_role, holds_weights
from ckpttools.runs.framework import Framework, ResumeSupport, has_weights
from ckpttools.storage.catalog import Folder


class _Plain(Framework):
    name = "plain"
    title = "a loop of the script's own"
    resume = ResumeSupport(controls_batch=False, may_save_on_one_rank=True)

    def is_model_only(self, folder: Folder, weights: list[Weights]) -> bool:
        # A file of any other name may hold the optimizer too.
        listed = {path.name for found in weights if not found.layout.is_training_state for path in found.files}
        others = (name for name in folder.file_names if name not in listed)
        return bool(listed) and not any(file_role(name) in (FileRole.WEIGHTS, FileRole.STATE) for name in others)

    def required(self, folder: Folder, weights: list[Weights], *, is_model_only: bool) -> list[str]:
        return [] if has_weights(folder, weights) or any(map(holds_weights, folder.subfolders)) else ["its weights"]


PLAIN = _Plain()
