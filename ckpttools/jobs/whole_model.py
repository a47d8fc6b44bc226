"""The input and the output of the jobs that change a model's config along with its weights."""

from __future__ import annotations

from pathlib import Path

from ckpttools.errors import MismatchError, NotFoundError, UsageError
from ckpttools.jobs.options import OutputSettings, names_one_file
from ckpttools.jobs.write_model import gather_side_files
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.open import model_files_to_fetch, open_checkpoint
from ckpttools.layouts.side_files import CONFIG, SideFiles
from ckpttools.storage.hub import StrPath, locate
from ckpttools.wording import command


def require_folder_output(output: Path) -> Path:
    if names_one_file(output):
        message = f"{output} is named as one file, but the result needs a config and a tokenizer beside it."
        raise UsageError(message, "Give a folder as the output. `ckpt convert` can then make one file of it.")
    return output


def open_whole_model(source: StrPath, output: Path, settings: OutputSettings) -> tuple[Checkpoint, SideFiles]:
    """A model that has a config, and its side files."""
    model = open_checkpoint(locate(source, model_files_to_fetch, settings.hub, bare_ids=True), settings.hub)
    if model.kind == "adapter":
        fix = (
            f"Pass the model that it was trained on, or first run {command('ckpt', 'merge-lora', '--adapter', source)}."
        )
        raise MismatchError("not_a_model", f"{model.path} is an adapter, not a whole model.", fix, model.path)
    model.folder = model.folder or model.path.parent
    files = gather_side_files(model, output, settings)
    if CONFIG not in files:
        fix = "Pass `--config-from` a folder or Hub id that has the model's config."
        raise NotFoundError("no_config", f"{model.folder} has no {CONFIG}.", fix, model.folder)
    # Some of these are replaced by another tokenizer's, and must not be overwritten either.
    model.files += files.origins.values()
    return model, files
