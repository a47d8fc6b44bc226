"""Finding an adapter: in its file, or in the shards of the run that trained it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools.adapters.adapter import Adapter, saved_key
from ckpttools.adapters.config import AdapterConfig
from ckpttools.adapters.deepspeed_chat import DEFAULT_ALPHA, from_deepspeed_chat, is_deepspeed_chat
from ckpttools.adapters.foreign.files import foreign_file_in
from ckpttools.adapters.foreign.mlx import is_mlx, mlx_config, without_other_steps
from ckpttools.adapters.from_training import (
    adapter_names,
    extract_adapter,
    with_adapter_config,
    without_peft_card,
)
from ckpttools.adapters.verl import adapter_folder_in, with_frozen_base, with_recorded_config
from ckpttools.errors import DamagedError, NotFoundError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.layouts import (
    ADAPTER_FILES,
    ReadOptions,
    Weights,
    entry_file,
    find_weights,
    single_file_weights,
    weight_files,
)
from ckpttools.log import Log
from ckpttools.models.gather import loaded_files, with_side_files
from ckpttools.models.keys import renamed, without_keys
from ckpttools.models.model import Model, placeholder_names
from ckpttools.models.parts import all_tensors
from ckpttools.models.side_files import ADAPTER_CONFIG, SideFiles
from ckpttools.runs.open import choose_weights, locate, read_model
from ckpttools.storage.address import HUB_SCHEME, StrPath, Url, path_of
from ckpttools.storage.catalog import Folder, Place, folder_of
from ckpttools.storage.stores.hub import hub_id_of, is_hub_id
from ckpttools.tensors.lazy import TensorMap
from ckpttools.wording import counted, listed

_READING = ReadOptions(adapter_only=True)
_FOLDER_WORDS = re.compile(
    r"(\w+[-_])?(model|out|output|checkpoint|ckpt|run|save|saved|result|weight|base|merged|export|pretrained|cache"
    r"|data|tmp|experiment|exp|dir)s?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class AdapterSource:
    """Where an adapter is going to be read from."""

    weights: Weights
    folder: Folder
    """The folder with its config."""
    name: str | None
    """Which adapter of a training state is meant."""
    is_file: bool
    """True for the file that PEFT saved."""


def find_adapter(place: Place, log: Log, tag: str | None, name: str | None) -> AdapterSource:
    """Choose between an adapter file and the shards beside it. The file wins unless a tag is asked for."""
    place = folder_of(place) if place.path.name == ADAPTER_CONFIG else place
    if not isinstance(place, Folder):
        is_file = bool(weight_files([place.path.name], ADAPTER_FILES))
        is_shards = is_file and tag is not None
        return AdapterSource(
            choose_weights(folder_of(place) if is_shards else place, log, tag),
            folder_of(place),
            name,
            is_file and not is_shards,
        )
    # PEFT saves any adapter but the default one in a folder of its name.
    if name is not None and place.has_folder(name) and ADAPTER_CONFIG in place.child(name):
        place, name = place.child(name), None
    if ADAPTER_CONFIG not in place and not any(w.layout.is_training_state for w in find_weights(place)):
        place = adapter_folder_in(place) or place
    if tag is None and not entry_file(place.file_names, ADAPTER_FILES) and (file := foreign_file_in(place)):
        return AdapterSource(single_file_weights(file), place, name, False)
    try:
        folder, found = locate(place, log, tag, None)
    except NotFoundError as error:
        if error.code != "no_weights" or ADAPTER_CONFIG not in place or any("model" in name for name in place.names):
            raise
        fix = UseOption("Copy it again, or pass the ZeRO or FSDP checkpoint of the run as {}.", "adapter")
        message = f"{place.path} has {ADAPTER_CONFIG} but no {ADAPTER_FILES[0]}."
        raise NotFoundError("no_weights", message, fix, place.path) from error
    if tag is None and (own := next((weights for weights in found if weights.layout.is_adapter), None)):
        return AdapterSource(own, folder, name, True)
    weights = choose_weights(folder, log, tag)
    if tag is None and weights.layout.is_training_state and weights.path != folder.path:
        log.note(f"There is no adapter file, so the adapter is read from the {weights.layout.title} shards.")
    return AdapterSource(weights, folder if ADAPTER_CONFIG in folder else weights.home or folder, name, False)


def read_adapter(
    source: AdapterSource,
    output: Path,
    log: Log,
    *,
    exclude: Sequence[str] = (),
    exclude_files: Sequence[str] = (),
    lora_alpha: float | None = None,
    borrowed: SideFiles | None = None,
) -> Adapter:
    """Read an adapter under the keys that PEFT saves, with its config and its side files."""
    model, shards = _read(source, log)
    model = renamed(without_keys(model, exclude, log), saved_key).with_origin(home=source.folder)
    model = without_other_steps(model, source.folder, log)
    # The folder around a file of any other name may hold anything.
    if source.weights.home or ADAPTER_CONFIG in source.folder:
        model = with_side_files(without_peft_card(model, source.folder, log), output, exclude_files, log)
    else:
        model = replace(model, side_files=loaded_files(source.folder))
    frozen: TensorMap = {}
    foreign = mlx_config(model, lora_alpha) if is_mlx(model) else None
    if foreign is not None:
        _refuse_name(source)
    elif is_deepspeed_chat(model.tensors):
        model, frozen = from_deepspeed_chat(model, DEFAULT_ALPHA if lora_alpha is None else lora_alpha, log)
    else:
        state = model = with_frozen_base(model) if source.weights.layout.holds_base_of_adapter else model
        if adapter_names(key for key in model.tensors if ".modules_to_save." not in key):
            model = extract_adapter(model, log, source.name, keep_embeddings=True, is_for_merge=True)
        elif source.name is not None:
            _refuse_name(source)
        elif not model.is_adapter and not any(key.startswith("base_model.") for key in model.tensors):
            raise _not_an_adapter(model)
        if borrowed is not None and ADAPTER_CONFIG not in model.side_files:
            model = replace(model, side_files=model.side_files | borrowed.only([ADAPTER_CONFIG]))
        if source.weights.layout.holds_base_of_adapter:
            model = with_recorded_config(model, state, source.weights.folder, lora_alpha, log)
        model = with_adapter_config(model, lora_alpha, log)
    require_values(model)
    files = model.side_files
    config = foreign or AdapterConfig(
        files.json(ADAPTER_CONFIG), files.path(ADAPTER_CONFIG) if ADAPTER_CONFIG in files.origins else model.path
    )
    model = model.with_origin(files=(*model.origin.files, *(file.path for file in files.origins.values())))
    return Adapter(replace(model, side_files=files.without(ADAPTER_CONFIG)), config, source.folder, frozen, shards)


def named_base(adapter: Adapter, asked_revision: str | None, log: Log) -> StrPath:
    """Return the path, URL or Hub id in the adapter's config. The user's revision wins over the config's."""
    fields, where = adapter.config.fields, adapter.config.path
    name, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    fix = UseOption("Pass {} the folder or Hub id of the model that it was trained on.", "base")
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise NotFoundError("no_base", f"{where} names no base model.", fix, where)
    try:
        path = path_of(name)
    except UsageError as error:
        raise NotFoundError("no_base", f"{where} names a base that is of no use. {error.message}", fix, where) from None
    if isinstance(path, Url) and path.scheme == HUB_SCHEME:
        hub_id = str(path)
    elif found := next((place for place in _places_meant(path, adapter) if _may_be_base(place, adapter.folder)), None):
        return found
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1 or "\\" in name or isinstance(path, Url):
        raise NotFoundError(
            "no_base", f"{where} names {name} as its base, and there is no such model here.", fix, where
        )
    else:
        hub_id = f"hf://{name}" if adapter.folder.catalog.exists(path) else name
    if not revision or "@" in hub_id or hub_id.removeprefix("hf://").count("/") > 1:
        return hub_id
    if asked_revision and asked_revision != revision:
        log.warn(f"{where} names the revision {revision!r} of {name}, and {asked_revision!r} is used, as asked.")
    return hub_id if asked_revision else f"{hub_id}@{revision}"


def named_hub_id(adapter: Adapter, base: Path) -> str | None:
    """Return the Hub id in the adapter's config, unless it may be a relative path, which looks the same."""
    name, catalog = adapter.config.fields.get("base_model_name_or_path"), adapter.folder.catalog
    if not isinstance(name, str):
        return None
    if not (is_hub_id(name) and "/" in name):
        return hub_id_of(Path(name))
    owner = Path(name).parent
    is_path = (
        _FOLDER_WORDS.fullmatch(owner.name)
        or catalog.real_path(base).parts[-2:] == Path(name).parts
        or any(catalog.exists(place) for place in _places_meant(owner, adapter) if not isinstance(place, Url))
    )
    return None if is_path else name


def _places_meant(path: Path, adapter: Adapter) -> list[Path]:
    """Return where a path in the config may lead. A relative one may count from a folder above the adapter."""
    folder = adapter.folder.path
    if isinstance(path, Url) or path.is_absolute():
        return [path]
    if not isinstance(folder, Url):
        return [path, *(Path(os.path.normpath(folder / up)) / path for up in ("..", "../.."))]
    above = () if folder.scheme == HUB_SCHEME else folder.parents[:2]
    keys = (os.path.normpath(Path(place.key) / path) for place in above)
    return [path, *(Url(*folder.parts[:2], key) for key in keys if ".." not in Path(key).parts)]


def _may_be_base(path: Path, adapter: Folder) -> bool:
    """Return True for a folder, unless it is the adapter's own run, which is often named after the base."""
    catalog = adapter.catalog
    if (status := catalog.status(path)) is None or not status.is_folder:
        return False
    models = (w for w in find_weights(catalog.folder(path)) if not (w.layout.is_adapter or w.layout.is_training_state))
    return not catalog.real_path(adapter.path).is_relative_to(catalog.real_path(path)) or any(models)


def _read(source: AdapterSource, log: Log) -> tuple[Model, Weights | None]:
    """Return the adapter file if it is sound, with the shards that were passed over, or else those shards."""
    if not source.is_file:
        return read_model(source.weights, _READING, log), None
    shards = next((w for w in find_weights(source.folder) if w.layout.is_training_state and w.is_model), None)
    try:
        model = replace(read_model(source.weights, _READING, log), is_adapter=True)
        if shards is None or (model.tensors and not placeholder_names(model.tensors)):
            return model.with_origin(path=source.folder.path), shards
        problem = "holds FSDP or ZeRO-3 placeholders" if model.tensors else "is empty"
    except DamagedError as error:
        if shards is None:
            raise
        problem = "is empty" if error.code == "empty" else "is damaged"
    file = source.weights.files[0]
    log.warn(f"{file} {problem}, so the adapter is read from the {shards.layout.title} shards beside it.")
    model = read_model(choose_weights(source.folder, log, None, shards.layout), _READING, log)
    return model.with_origin(files=(*model.origin.files, file)), None


def _refuse_name(source: AdapterSource) -> None:
    if source.name is not None:
        fix = UseOption("Leave out {}.", "adapter_name")
        raise UsageError(f"{source.folder.path} has no adapter called {source.name!r}.", fix)


def require_values(model: Model) -> None:
    empty = placeholder_names(model.tensors)
    if empty or not model.tensors:
        found = f"{counted(len(empty), 'empty tensor')} ({listed(empty, 2)})" if empty else "no tensors: it is empty"
        raise DamagedError(
            "empty_adapter",
            f"The adapter in {model.path} has {found}. ZeRO-3 and FSDP save that unless weights are gathered.",
            UseOption(
                "Pass the run's checkpoint, the folder with global_step* or pytorch_model_fsdp_0, as {}.", "adapter"
            ),
            model.path,
        )


def _not_an_adapter(model: Model) -> NotFoundError:
    return NotFoundError(
        "not_peft",
        f"{model.path} holds no adapter: its keys look like {listed(all_tensors(model), 2) or 'nothing'}.",
        (
            UseOption("Check the order of {}", "base"),
            UseOption("and {}.", "adapter"),
            "For a whole model, use `ckpt convert`.",
        ),
        model.path,
    )
