"""LoRA as verl saves it: inside the shards with its base, and after verl's merger in a folder beside that base."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ckpttools.adapters.from_training import PEFT_PREFIX, adapter_names, lora_config
from ckpttools.errors import MismatchError, NotFoundError, UnsupportedError, UsageError
from ckpttools.fixes import RunCommand, UseOption
from ckpttools.log import Log
from ckpttools.models.keys import renamed
from ckpttools.models.model import Model, Role
from ckpttools.models.side_files import ADAPTER_CONFIG
from ckpttools.storage.catalog import Folder
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.lazy import Tensors

ADAPTER_FOLDER = "lora_adapter"
_META = "lora_train_meta.json"
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_BORROW = UseOption("Give {} a folder that has the training's adapter_config.json.", "config_from")


def base_within(state: Model) -> Model | None:
    """Return the frozen model that lies among an adapter's tensors, or None if the save left it out."""
    if not any(".base_layer." in key and not adapter_names([key]) for key in state.tensors):
        return None
    return renamed(state, lambda key: None if adapter_names([key]) else _WRAPPED.sub("", key.removeprefix(PEFT_PREFIX)))


def with_frozen_base(state: Model) -> Model:
    """Mark all that is not the adapter's as frozen, which verl's files do not say."""
    return replace(state, roles={key: Role.FROZEN for key in state.tensors if not adapter_names([key])})


def with_recorded_config(adapter: Model, state: Model, folder: Folder, lora_alpha: float | None, log: Log) -> Model:
    """Give the adapter the config that verl's files in the folder describe. `state` is all that the shards hold."""
    files, inner = adapter.side_files, adapter_folder_in(folder)
    meta = read_json_object(folder.file(_META)) if _META in folder else {}
    stated: dict[Path, Any] = {folder.path / _META: meta.get("lora_alpha")}
    if ADAPTER_CONFIG in files:
        config, source = files.json(ADAPTER_CONFIG), files.path(ADAPTER_CONFIG)
    else:
        source = folder.path / ADAPTER_FOLDER / ADAPTER_CONFIG
        config = read_json_object(inner.file(ADAPTER_CONFIG)) if inner else {}
    alpha = _one_alpha({source: config.get("lora_alpha"), **stated}, lora_alpha, folder)
    if not config:
        config = _worked_out(adapter.tensors, state, meta.get("r"), alpha)
        message = f"The LoRA in {folder.path} is merged with rank {config['r']} and alpha {alpha:g}."
        log.note(f"{message} verl records no use_rslora or alpha_pattern, and sets neither by itself.")
    return replace(adapter, side_files=files.with_json(ADAPTER_CONFIG, config | {"lora_alpha": alpha}))


def adapter_folder_in(folder: Folder) -> Folder | None:
    inner = folder.child(ADAPTER_FOLDER)
    return inner if folder.has_folder(ADAPTER_FOLDER) and ADAPTER_CONFIG in inner else None


def refuse_untrained_base(model: Model, excluded_files: Sequence[str]) -> None:
    """Raise for the output of verl's merger, whose weights are the base's while the training is in a subfolder."""
    home, is_meant = model.origin.home, any(fnmatchcase(ADAPTER_FOLDER, p.rstrip("/")) for p in excluded_files)
    if is_meant or model.origin.shards or model.is_adapter or home is None or not (inner := adapter_folder_in(home)):
        return
    message = f"{home.path} has an adapter in {ADAPTER_FOLDER}/. verl's merger leaves the weights beside it untrained."
    fix = (
        RunCommand("{} gives the trained model.", "merge-lora", ("--adapter", inner.path, "--base", home.path)),
        UseOption("To take the weights as they are, pass {}.", "exclude_files", ADAPTER_FOLDER),
    )
    raise MismatchError("unmerged_adapter", message, fix, home.path)


def _one_alpha(stated: dict[Path, Any], asked: float | None, folder: Folder) -> float:
    # verl writes 0 where it does not know.
    known = {path: alpha for path, alpha in stated.items() if type(alpha) in (int, float) and alpha}
    if not known:
        if asked is None:
            message = f"{folder.path} holds a LoRA, but neither {_META} nor {ADAPTER_FOLDER}/ records its alpha."
            elsewhere = "Use `ckpt merge-lora --lora-alpha`."
            fix = UseOption("Pass {} with the training's `model.lora_alpha`.", "lora_alpha", otherwise=elsewhere)
            raise NotFoundError("no_adapter_config", message, fix, folder.path)
        return asked
    (path, alpha), *rest = known.items()
    # The record of the training is cut to a whole number.
    if rest and rest[0][1] != int(alpha):
        message = f"{path} says that lora_alpha was {alpha}, but {rest[0][0]} says {rest[0][1]}."
        raise MismatchError("bad_adapter_config", message, "Correct the one that is wrong.", path)
    if asked not in (None, alpha):
        raise UsageError(f"{path} says that lora_alpha was {alpha}.", UseOption("Leave out {}.", "lora_alpha"))
    return float(alpha)


def _worked_out(tensors: Tensors, state: Model, rank: object, alpha: float) -> dict[str, Any]:
    """Return the config of a plain LoRA. `rank` is the one that verl recorded, if any."""
    config: dict[str, Any] = lora_config(tensors, alpha) | {"modules_to_save": None, "bias": "none"}
    if fused := _fused_parameters(config["target_modules"], state):
        targets = [name for names in fused.values() for name in names]
        modules = [module for module in config["target_modules"] if _WRAPPED.sub("", f"{module}.") not in fused]
        # PEFT has adapted fused experts since 0.18. Their factors are as many times as wide as there are experts.
        config |= {"target_parameters": targets, "target_modules": modules, "rank_pattern": {}, "peft_version": "0.18"}
    elif type(rank) is int and rank not in (config["r"], *config["rank_pattern"].values()):
        message = f"{state.path / _META} says rank {rank}, but the factors have rank {config['r']}."
        raise MismatchError("bad_adapter_config", message, "Copy that file from this training.", state.path / _META)
    return config | ({"r": rank} if fused and type(rank) is int else {})


def _fused_parameters(modules: list[str], state: Model) -> dict[str, list[str]]:
    """Return the parameters of each adapted module of experts. Keys do not name them, so all must be adapted."""
    base, layers = base_within(state), Counter(_WRAPPED.sub("", f"{module}.") for module in modules)
    held = base.tensors if base else {}
    is_fused = {module: f"{module}weight" not in held if base else count > 1 for module, count in layers.items()}
    fused = {
        module: [name for name, tensor in held.items() if name.startswith(module) and len(tensor.shape) == 3]
        for module in filter(is_fused.__getitem__, layers)
    }
    if unclear := [module[:-1] for module, names in fused.items() if not layers[module] == len(names) > 1]:
        message = f"{state.path} does not show which parameters of {unclear[0]} have a LoRA."
        raise UnsupportedError("unsupported", message, _BORROW, state.path)
    return fused
