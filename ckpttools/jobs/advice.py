"""What to tell a user who turns a state dict into a model."""

from __future__ import annotations

from contextlib import suppress
from copy import deepcopy
from pathlib import Path

from ckpttools.adapters.from_training import adapter_names
from ckpttools.errors import MismatchError, StorageError
from ckpttools.fixes import Fix, RunCommand, UseOption
from ckpttools.log import Log
from ckpttools.models.config_fitting import adopt_vocab_size
from ckpttools.models.file_roles import is_ordinary
from ckpttools.models.fit import Misfit, misfits
from ckpttools.models.gather import loaded_files
from ckpttools.models.keys import wrapper_prefix
from ckpttools.models.model import Model
from ckpttools.models.side_files import ADAPTER_CONFIG, CONFIG
from ckpttools.output.commit import Destination
from ckpttools.output.settings import names_one_file
from ckpttools.runs.framework import step_in


def advise(model: Model, output: Destination, log: Log, *, is_stripped: bool) -> None:
    if adapter_names(model.tensors):
        extract = UseOption("{} writes a folder that PEFT loads.", "as_adapter")
        log.warn(
            "This is a PEFT run.", (extract, "`ckpt merge-lora` merges it into its base."), code="unmerged_adapter"
        )
        return
    if not is_stripped and (prefix := wrapper_prefix(list(model.tensors))):
        fix = UseOption("If a wrapper added that, pass {}.", "strip_prefix", prefix)
        log.warn(f"Every key starts with {prefix!r}.", fix, code="wrapped_names")
    if not (names_one_file(output.path) or CONFIG in model.side_files or CONFIG in (output.folder or ())):
        log.note(
            "The checkpoint has no config.json.", UseOption("For `from_pretrained`, add {}.", "config_from", "MODEL")
        )


def warn_of_adapters_inside(model: Model, log: Log) -> None:
    """Name each adapter in a subfolder, which is where verl leaves the training, beside the unchanged base."""
    home = model.origin.home
    if home is None or model.is_adapter:
        return
    for child in (child for child in home.subfolders if is_ordinary(child) and step_in(child.name) is None):
        with suppress(StorageError):  # Gathering the side files has reported it, unless the user excluded it.
            if ADAPTER_CONFIG in child:
                arguments = ("--adapter", child.path, "--base", home.path)
                fix = RunCommand("If these weights are its base, {} merges it.", "merge-lora", arguments)
                log.warn(f"{child.path} holds an adapter, which is not applied.", fix, code="adapter_beside")


def warn_of_misfits(model: Model, output: Destination, log: Log) -> None:
    """Say what doctor would say of the names and shapes in an output folder, unless the job has said it.

    Raises instead if the model's layout demands a fit. Custom code may be built in any way, so doubts stay warnings.
    """
    files = model.side_files if CONFIG in model.side_files or output.folder is None else loaded_files(output.folder)
    config = {} if model.is_adapter else deepcopy(files.json(CONFIG))
    if model.origin.must_fit and config:
        for misfit in misfits(model.tensors, config, is_adapter=False):
            if misfit.is_certain or "auto_map" not in config:
                raise _misfit_error(model, misfit, files.path(CONFIG))
    if model.origin.is_one_part and config:
        message = f"{model.path} holds one rank's part, so no model folder is written from it."
        raise MismatchError("missing_weights", message, "Pass the checkpoint's folder.", model.path)
    adopt_vocab_size(config, model.tensors, Log())  # Writing the config reports that.
    told = {entry.code for entry in log.entries}
    if model.missing or told & {"missing", "base_has_more", "unmerged_adapter"}:
        told.add("missing_weights")
    for misfit in misfits(model.tensors, config, is_adapter=model.is_adapter):
        if misfit.code not in told:
            strip = UseOption("{} takes that off.", "strip_prefix", misfit.prefix, otherwise=misfit.fix)
            log.warn(f"The output {misfit.problem}.", strip if misfit.prefix else misfit.fix, code=misfit.code)


def _misfit_error(model: Model, misfit: Misfit, config: Path) -> MismatchError:
    message = f"{model.path} does not fit {config}, so nothing is written: it {misfit.problem}."
    if misfit.prefix:
        fix: Fix = UseOption("{} takes that off.", "strip_prefix", misfit.prefix, otherwise=misfit.fix)
    else:
        fix = (
            "Check that no rank's file is missing, and that this is the config of the model that was trained.",
            "An output named like one file, such as model.safetensors, takes the tensors as they are.",
        )
    return MismatchError(misfit.code, message, fix, model.path)
