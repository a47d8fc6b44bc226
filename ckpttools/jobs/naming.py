"""Which names the tensors of a converted model get, and what the base has that they lack."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ckpttools.adapters.from_training import adapter_names
from ckpttools.errors import DamagedError, MismatchError, NotFoundError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.jobs.writing import Writing
from ckpttools.layouts import ReadOptions, find_weights, model_files_to_fetch, read_weight_map
from ckpttools.log import Log
from ckpttools.models.families.filling import with_tensors_of_base
from ckpttools.models.families.publish import model_of_names, warn_of_memory_names, with_published_names
from ckpttools.models.gather import config_of, loaded_files, side_files_to_fetch
from ckpttools.models.model import Model
from ckpttools.models.new_tokenizer import readable_by_old_releases
from ckpttools.models.parts import with_each_part
from ckpttools.models.quantised.signs import is_quantised, stated_settings
from ckpttools.models.side_files import CONFIG
from ckpttools.storage.catalog import folder_of
from ckpttools.storage.stores.request import Fetch

Names = Literal["published", "state-dict"]

_INDEX = "model.safetensors.index.json"


def named(model: Model, names: Names, out: Writing, *, warn: bool, fill_from_base: bool) -> Model:
    """Give the model those names. With `warn`, say so if a state dict's are not the published ones."""
    if names not in ("published", "state-dict"):
        raise UsageError(f"{names!r} is not a way of naming.", "Use published or state-dict.")
    if model.is_adapter or adapter_names(model.tensors):
        return model
    if model.native is not None:
        message = f"The tensors keep {model.native.trainer}'s names and order, which transformers does not load."
        fix = UseOption("{} converts them.", "names", "published")
        (out.job.log.warn if warn or out.borrowed_files else out.job.log.note)(message, fix, code="memory_names")
        return model
    log, base, resident = out.job.log, _base(out, is_needed=fill_from_base), out.output.folder
    config = config_of(model) or (loaded_files(resident).json(CONFIG) if resident else {})
    if names == "published":
        model = with_published_names(model, config, base, log)
        model = with_each_part(model, lambda part: with_published_names(part, config_of(part), None, log))
        # A model folder's own tokenizer is copied as it is.
        if model.origin.shards or out.borrowed_files is not None:
            model = replace(model, side_files=readable_by_old_releases(model.side_files))
    elif warn:
        warn_of_memory_names(model, config, log)
    return model if base is None else with_tensors_of_base(model, config, base, log, carry=fill_from_base)


def _with_index(names: Sequence[str], fetch: Fetch) -> list[str]:
    return [*side_files_to_fetch(names, fetch), *(name for name in names if name == _INDEX)]


def _base(out: Writing, *, is_needed: bool) -> Model | None:
    """Return the model that `config_from` names, or just its names. The Hub's weights are fetched only on need."""
    source, base = out.options.get("config_from"), None
    if source is not None:
        folder = folder_of(out.job.open(source, model_files_to_fetch if is_needed else _with_index, bare_ids=True))
        config = loaded_files(folder).json(CONFIG)
        found = [w for w in find_weights(folder) if not (w.layout.is_training_state or w.layout.is_adapter)]
        if found and not stated_settings(config):
            try:
                base = found[0].read(ReadOptions(), Log())
            except (DamagedError, MismatchError, NotFoundError) as error:
                if is_needed:
                    raise
                if _INDEX in folder:
                    base = model_of_names(read_weight_map(folder.file(_INDEX)), config, folder.path)
                else:
                    out.job.log.note(f"Only the config and tokenizer of {folder.path} are used. {error.message}")
    base = None if base and is_quantised(base.tensors, {}) else base
    if base is None and is_needed:
        fix = UseOption("Pass {} the full-precision model that the training began with.", "config_from")
        raise NotFoundError("no_base", "There is no base to copy tensors from.", fix)
    return base
