"""What is wrong with a model whose files are sound: how its tensors fit its config, tokenizer and shards."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ckpttools.adapters.from_training import as_saved_beside
from ckpttools.fixes import Fix, RunCommand
from ckpttools.health.quantised_findings import quantised_findings
from ckpttools.layouts import Examination, advise_repair, disagreeing
from ckpttools.log import Entry
from ckpttools.models.config import embedding_name
from ckpttools.models.fit import Misfit, misfits
from ckpttools.models.gather import loaded_files
from ckpttools.models.model import Model, placeholder_names
from ckpttools.models.side_files import ADAPTER_CONFIG, CONFIG, SideFiles
from ckpttools.models.tokenizer import token_count, token_ids
from ckpttools.storage.catalog import Folder
from ckpttools.storage.stores.hub import advised_output
from ckpttools.tensors.lazy import Tensors
from ckpttools.wording import counted, listed

_ONLY_IN_SHARDS = "The weights are only in the run's shards. Run `ckpt doctor` on the run folder to find them."


def model_findings(model: Model, shards: Model | None, exam: Examination, *, is_in_save: bool) -> Iterator[Entry]:
    """Judge a model folder's weights. `shards` is the training state beside them, if that is sound."""
    folder, file = exam.folder, model.origin.files[0]
    if hollow := _hollow(model.tensors, file):
        if exam.spare is None:
            yield Entry("error", "placeholders", hollow, _ONLY_IN_SHARDS, file)
        else:  # Training resumes from the shards, so the checkpoint stays good.
            fix = advise_repair("The weights are in the shards: {} refills the file.", folder)
            yield Entry("warning", "placeholders", hollow, fix, file)
    masters = as_saved_beside(shards, is_adapter=model.is_adapter) if shards and not exam.quick else {}
    if wrong := disagreeing(model.tensors, masters):
        message = f"{file} is damaged or from another save: the shards beside it disagree on {listed(wrong, 3)}."
        yield Entry("error", "stale_weights", message, advise_repair("{} refills it.", folder), file)
    side_files = SideFiles() if model.is_adapter else loaded_files(folder)
    if model.is_adapter and ADAPTER_CONFIG not in folder:
        message = f"{folder.path} has no {ADAPTER_CONFIG}, without which PEFT cannot load the adapter."
        yield Entry("warning", "missing_file", message, "Copy it from the training's output.", folder.path)
    config = side_files.json(CONFIG)
    is_model = bool(config) or not is_in_save
    for misfit in () if hollow else misfits(model.tensors, config, is_adapter=model.is_adapter, is_model=is_model):
        # A training resumes into the very wrapper that saved it, and from its shards if it has any.
        stops_resume = misfit.code == "flat_slices" and exam.spare is None and "pytorch_model_fsdp.bin" not in folder
        is_error = misfit.is_certain and (stops_resume or not is_in_save)
        yield _entry(misfit, folder.path, folder.path / CONFIG if misfit.code == "config_mismatch" else file, is_error)
    yield from () if hollow else quantised_findings(model, quick=exam.quick)
    yield from _tokenizer_findings(model, side_files, folder)


def lone_file_findings(tensors: Tensors, path: Path, *, is_loaded: bool) -> Iterator[Entry]:
    """Judge a file of weights by itself. `is_loaded` says that it has a name which transformers or PEFT looks for."""
    if (hollow := _hollow(tensors, path)) and (tensors or is_loaded):
        yield Entry("error", "placeholders", hollow, _ONLY_IN_SHARDS, path)
        return
    for misfit in misfits(tensors, {}, is_adapter=is_loaded and path.name.startswith("adapter"), is_model=is_loaded):
        yield _entry(misfit, path, path, misfit.is_certain and is_loaded)


def _hollow(tensors: Tensors, path: Path) -> str | None:
    if names := placeholder_names(tensors):
        return (
            f"{path} holds {counted(len(names), 'empty ZeRO-3 placeholder')} ({listed(names, 2)}) instead of weights."
        )
    return None if tensors else f"{path} holds no tensors instead of weights."


def _entry(misfit: Misfit, model: Path, file: Path, is_error: bool) -> Entry:
    fix: Fix = misfit.fix
    if misfit.prefix is not None:
        output = advised_output(model, "unwrapped") if model.name not in ("", "..") else model / "unwrapped"
        fix = RunCommand("{} takes that off.", "convert", (model, output, "--strip-prefix", misfit.prefix))
    return Entry("error" if is_error else "warning", misfit.code, f"{model} {misfit.problem}.", fix, file)


def _tokenizer_findings(model: Model, side_files: SideFiles, folder: Folder) -> Iterator[Entry]:
    embedding = embedding_name(model.tensors)
    if embedding is None or not model.tensors[embedding].dtype.is_float:
        return
    rows, tokens, path = model.tensors[embedding].shape[0], token_count(token_ids(side_files)), folder.path
    if tokens > rows:
        message = f"The tokenizer in {path} has {tokens:,} tokens, but {embedding} has only {rows:,} rows."
        output = advised_output(folder.named_path, "resized")
        fix = RunCommand("Run {}.", "resize-embeddings", (path, "--tokenizer", path, "--output", output))
        yield Entry("error", "tokenizer_too_large", message, fix, path)
