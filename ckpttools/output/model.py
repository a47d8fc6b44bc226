"""A model as an output: its weights in the dtype and format that were asked for, and side files that fit them."""

from __future__ import annotations

import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools.errors import NotFoundError
from ckpttools.fixes import UseOption
from ckpttools.layouts import plan_weights, weight_files
from ckpttools.log import Log
from ckpttools.models.config import Config, text_config, without_tied_head
from ckpttools.models.config_fitting import adopt_vocab_size, fit_to_weights, with_spare_rows
from ckpttools.models.families.precision import kept_in_fp32
from ckpttools.models.file_roles import LOSS_RECORD
from ckpttools.models.gather import config_of, loaded_files
from ckpttools.models.loss_record import Losses
from ckpttools.models.model import Model, Role
from ckpttools.models.parts import all_tensors, flattened, with_each_part
from ckpttools.models.quantised.signs import quantised_modules, quantised_names, stated_settings
from ckpttools.models.side_files import ADAPTER_CONFIG, CONFIG, Content, SideFiles, is_tokenizer_file
from ckpttools.models.tokenizer import set_eos_token
from ckpttools.output.commit import Commit, Destination
from ckpttools.output.destination import plan_folder_changes, require_free_file
from ckpttools.output.parts import families_of, plan_parts, without_replaced_parts
from ckpttools.output.settings import DEFAULT_SHARD_BYTES, OutputSettings
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.finite import may_be_infinite
from ckpttools.tensors.lazy import Tensors, cast_floats
from ckpttools.wording import listed


@dataclass(frozen=True)
class Written:
    sizes: dict[str, int]
    tensors: Tensors
    removed: list[str]
    """The older weights that the output folder no longer has."""


def write_model(
    model: Model,
    output: Destination,
    settings: OutputSettings,
    log: Log,
    before_commit: Callable[[Folder], None] | None = None,
) -> Written:
    """Write the model as one file or as a folder. `before_commit` gets the new files, and may stop the commit."""
    if not (model.tensors or model.parts):
        raise NotFoundError("no_weights", f"{model.path} has no tensors to write.", "Check the path.", model.path)
    tensors = _in_output_dtype(model, settings, log)
    model = replace(model, parts=without_replaced_parts(model))
    model = with_each_part(model, lambda part: replace(part, tensors=_in_output_dtype(part, settings, log)))
    if not settings.is_safetensors(output.path) and (dropped := model.metadata.keys() - {"format"}):
        log.warn(
            f"A torch file has no place for the safetensors metadata {listed(sorted(dropped))}, which is left out."
        )
    plan = _plan_file if settings.is_one_file(output.path) else _plan_folder
    commit, tensors = plan(model, tensors, output, settings, log)
    buffers = model.names_with(Role.BUFFER)
    in_files = {name: tensor for part in model.parts.values() for name, tensor in part.tensors.items()} | {**tensors}
    commit = replace(
        commit,
        allow_non_finite=settings.allow_non_finite,
        may_be_infinite=lambda name: (
            name in in_files and may_be_infinite(name, in_files[name], is_buffer=name in buffers)
        ),
        progress=settings.progress,
        before_commit=before_commit,
        checks_on_disk=True,
        source=(output.catalog.real_path(model.path), model.origin.details, [p.name for p in model.origin.files]),
    )
    if non_finite := output.commit(commit):
        log.warn(f"NaN or infinite values were written in {listed(non_finite)}.")
    if (idle := output.ranks.size - len(commit.files)) > 0:
        message = f"{idle} of {output.ranks.size} ranks had no file to write."
        log.warn(message, UseOption("A smaller {} uses them.", "max_shard_size"))
    return Written(commit.sizes, tensors, [name for name in commit.replacing if name not in commit.sizes])


def _plan_file(
    model: Model, tensors: Tensors, output: Destination, settings: OutputSettings, log: Log
) -> tuple[Commit, Tensors]:
    path = output.path
    require_free_file(output, flattened(model).origin.files, log, overwrite=settings.overwrite)
    if model.parts:
        tensors = all_tensors(replace(model, tensors=tensors))
        message = f"In {path}, the keys of {listed(model.parts)} start with those names, and no library loads them so."
        log.warn(message, "Write a folder, or convert one subfolder.")
    if settings.max_shard_bytes not in (None, DEFAULT_SHARD_BYTES):
        log.warn(f"{path} is one file,", UseOption("so {} does not apply.", "max_shard_size"))
    files = plan_weights(tensors, path.name, None, safetensors=settings.is_safetensors(path), metadata=model.metadata)
    return Commit(files), tensors


def _plan_folder(
    model: Model, tensors: Tensors, output: Destination, settings: OutputSettings, log: Log
) -> tuple[Commit, Tensors]:
    safetensors = settings.is_safetensors(output.path)
    parts = plan_parts(model, output.folder, settings.max_shard_bytes, log, safetensors=safetensors)
    model = replace(model, side_files=parts.side_files)
    tensors = tensors if model.is_adapter else with_spare_rows(config_of(model), tensors, log)
    config, side_files = _settle_side_files(model, tensors, output, settings.eos_token, log)
    families = families_of(model, config)
    tensors = without_tied_head(config, tensors) if safetensors else tensors
    limit = None if model.is_adapter else settings.max_shard_bytes  # PEFT reads no index.
    name = families[0 if safetensors else 1]
    files = plan_weights(tensors, name, limit, safetensors=safetensors, metadata=model.metadata) if tensors else {}
    index = dict([files.popitem()] if len(files) > 1 else [])
    missing = tuple(name for name in model.missing if name not in tensors)
    # The record of an older model in that folder would condemn this one.
    side_files[LOSS_RECORD] = Losses(missing).to_bytes() if missing else None
    sources = [*flattened(model).origin.files, *(file.path for file in model.side_files.origins.values())]
    replacing, extras = plan_folder_changes(
        output, families, side_files, sources, log, overwrite=settings.overwrite, inner_weights=parts.replacing
    )
    return Commit(
        files | parts.files,
        extras | parts.indexes | index,
        replacing=replacing,
        is_rival=lambda n: bool(weight_files([n], families)),
    ), all_tensors(replace(model, tensors=tensors))


def _in_output_dtype(model: Model, settings: OutputSettings, log: Log) -> Tensors:
    if (dtype := settings.dtype or model.origin.dtype) is None:
        return model.tensors
    config = config_of(model)
    # A job that wants plain weights has dequantised them by now. What is still quantised stays as it is.
    kept = {*quantised_names(model.tensors, config), *kept_in_fp32(model.tensors, config, dtype, log)}
    return cast_floats(model.tensors, dtype) | {name: model.tensors[name] for name in kept}


def _settle_side_files(
    model: Model, tensors: Tensors, output: Destination, eos_token: str | None, log: Log
) -> tuple[Config, dict[str, Content | None]]:
    """Return the config that the output will have, and the side files to write or, where None, to retire."""
    # transformers takes a folder with an adapter config for an adapter, and one with a config for a model.
    files, folder = model.side_files.without(CONFIG if model.is_adapter else ADAPTER_CONFIG), output.folder
    if unwanted := model.side_files.keys() - files.keys():
        kind = "an adapter" if model.is_adapter else "a whole model"
        log.note(f"{model.side_files.path(unwanted.pop())} is not copied, since the output is {kind}.")
    resident = loaded_files(folder) if folder else SideFiles()
    if not model.is_adapter and ADAPTER_CONFIG in resident:
        log.warn(f"transformers will load {output.path} as an adapter until its {ADAPTER_CONFIG} is moved away.")
    # Files that the user keeps in the output, or that are the source's own, stay as they are.
    real_path, here = output.catalog.real_path, output.catalog.real_path(output.path)
    in_place = {n for n, f in files.origins.items() if folder and real_path(f.path.parent) == (here / n).parent}
    kept = {name for name in resident if name not in files} | in_place
    foreign = {name for name in kept - in_place if files.has_tokenizer and is_tokenizer_file(name)}
    if eos_token is not None:
        files = set_eos_token(files.filled_from(resident), eos_token)
        kept &= {ADAPTER_CONFIG, CONFIG} if model.is_adapter else {ADAPTER_CONFIG}
    config = resident.json(CONFIG) if CONFIG in kept else files.json(CONFIG)
    if CONFIG in kept and not model.is_adapter:
        _warn_of_misfits(config, tensors, output.path / CONFIG, log)
    elif CONFIG in files:
        fit_to_weights(config, tensors, log)
        files = files.with_json(CONFIG, config)
    return config, {**files.without(*kept), **dict.fromkeys(foreign)}


def _warn_of_misfits(config: Config, tensors: Tensors, path: Path, log: Log) -> None:
    """Name what would have been corrected in a config that has to stay as it is."""
    fitted = deepcopy(config)
    adopt_vocab_size(fitted, tensors, Log())
    fit_to_weights(fitted, tensors, Log())
    keys = ("dtype", "torch_dtype", "vocab_size", "tie_word_embeddings", "transformers_weights")
    old, new = (whole | text_config(whole) for whole in (config, fitted))
    if wrong := [f"{k} should be {json.dumps(new.get(k))}" for k in keys if old.get(k) not in (None, new.get(k))]:
        log.warn(f"{path} is left as it is, but does not fit the weights: {listed(wrong)}.")
    if stated_settings(config) and not quantised_modules(tensors):
        log.warn(f"{path} is left as it is, but the weights are not quantised: remove its quantization_config.")
