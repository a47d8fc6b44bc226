"""What to tell a user who turns a training's state dict into a model."""

from __future__ import annotations

import shlex
from pathlib import Path

from ckpttools.adapters.from_training import adapter_names
from ckpttools.jobs.options import names_one_file
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.key_names import wrapper_prefix
from ckpttools.layouts.side_files import CONFIG, SideFiles


def advise(model: Checkpoint, side_files: SideFiles, output: Path, *, is_stripped: bool) -> None:
    if adapter_names(model.tensors):
        adapter = (
            "`ckpt zero-to-fp32 --as-adapter` writes a folder that PEFT loads, and " if model.kind == "zero" else ""
        )
        model.warnings.append(f"This is a PEFT run: {adapter}`ckpt merge-lora` merges it into its base.")
        return
    if not is_stripped and (prefix := wrapper_prefix(list(model.tensors))):
        model.warnings.append(
            f"Every key starts with {prefix!r}. If a wrapper added that, pass `--strip-prefix {shlex.quote(prefix)}`."
        )
    if not (names_one_file(output) or CONFIG in side_files or (output / CONFIG).exists()):
        model.notes.append("The checkpoint has no config.json. For `from_pretrained`, add `--config-from MODEL`.")
