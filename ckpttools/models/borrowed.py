"""A config or a tokenizer that the user names, from another folder than the weights."""

from __future__ import annotations

from dataclasses import replace

from ckpttools.errors import NotFoundError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import Config, embedding_name, hidden_size, text_config
from ckpttools.models.config_changes import changed_settings, describe_changes
from ckpttools.models.config_fitting import adopt_vocab_size
from ckpttools.models.gather import loaded_files
from ckpttools.models.model import Model
from ckpttools.models.quantised.signs import quantised_modules, remove_settings, stated_settings
from ckpttools.models.side_files import CONFIG, SideFiles, is_tokenizer_file
from ckpttools.models.tokenizer import has_vocabulary
from ckpttools.storage.catalog import Folder, Place, folder_of


def config_files(place: Place) -> SideFiles:
    """Return the config and the tokenizer of a folder. A JSON file of another name stands for its config."""
    files = loaded_files(folder_of(place))
    if not isinstance(place, Folder) and place.path.suffix == ".json" and place.path.name not in files:
        files |= SideFiles.of({CONFIG: place})
    if not files:
        fix = UseOption("Pass {} the model that the training began with.", "config_from")
        raise NotFoundError("not_found", f"{place.path} has no config.json and no tokenizer.", fix, place.path)
    return files


def tokenizer_files(place: Place) -> SideFiles:
    """Return the tokenizer in a folder, or beside a file."""
    files = loaded_files(folder_of(place))
    if not has_vocabulary(files):
        fix = UseOption("Pass {} the folder that `tokenizer.save_pretrained` wrote.", "tokenizer")
        raise NotFoundError("no_tokenizer", f"{place.path} has no tokenizer.json or other vocabulary.", fix, place.path)
    return files.only(name for name in files if is_tokenizer_file(name) or name.endswith(".py"))


def borrowing_from(model: Model, borrowed: SideFiles, log: Log) -> Model:
    """Give the model those of the borrowed files that it lacks."""
    own, files, config = model.side_files, model.side_files.filled_from(borrowed), borrowed.json(CONFIG)
    if CONFIG in own and CONFIG in borrowed:
        changes = changed_settings(own.json(CONFIG), config)
        message = f"{own.path(CONFIG)} wins over {borrowed.path(CONFIG)}"
        if changes:
            log.warn(f"{message}, in which {describe_changes(changes)}.")
        else:
            log.note(f"{message}, since it came with the weights.")
    elif (
        CONFIG in borrowed and model.native is None
    ):  # A trainer's tensors are held against it when they are published.
        if stated_settings(config) and _is_plain(model):
            log.note(f"The weights are not quantised, so quantization_config of {borrowed.path(CONFIG)} is left out.")
            remove_settings(config)
            files = files.with_json(CONFIG, config)
        width = hidden_size(config)
        if width and not any(width in tensor.shape for tensor in model.tensors.values()):
            folder = borrowed.path(CONFIG).parent
            log.warn(f"{folder} seems to be another model: its hidden size is {width}, and no tensor is that wide.")
        elif not (model.origin.must_fit and _lacks_rows(model, config)):
            adopt_vocab_size(config, model.tensors, log)
            files = files.with_json(CONFIG, config)
    return replace(model, side_files=files)


def _lacks_rows(model: Model, config: Config) -> bool:
    """Return True for an embedding that is shorter than the config says, as it is when a rank's part is lost."""
    embedding, stated = embedding_name(model.tensors), text_config(config).get("vocab_size")
    return embedding is not None and type(stated) is int and model.tensors[embedding].shape[0] < stated


def _is_plain(model: Model) -> bool:
    """Return True if no tensor can hold codes, not even those of a scheme that ckpt does not know."""
    matrices = (tensor.dtype for tensor in model.tensors.values() if len(tensor.shape) > 1)
    return all(d.is_float or d.name in ("bool", "int64") for d in matrices) and not quantised_modules(model.tensors)
