"""Trained state that lies outside PEFT's one file. It is merged where its place is certain, and otherwise named."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from ckpttools.adapters.adapter import Adapter, model_name, saved_key, sort_tensors
from ckpttools.adapters.from_training import PEFT_PREFIX, adapter_names, extract_adapter, is_running_statistic
from ckpttools.adapters.names import BaseNames
from ckpttools.errors import CkptError, StorageError
from ckpttools.fixes import Fix, RunCommand, UseOption
from ckpttools.layouts import ADAPTER_FILES, ReadOptions, find_weights, single_file_weights, weight_files
from ckpttools.log import Log
from ckpttools.models.config import EMBEDDING, HEAD, HEAD_BIAS
from ckpttools.models.config_changes import changed_settings, describe_changes, with_settings_of
from ckpttools.models.families.family import Family
from ckpttools.models.file_roles import TENSOR_SUFFIXES, FileRole, file_role, is_ordinary, is_tensor_file
from ckpttools.models.model import Model, Role
from ckpttools.models.side_files import ADAPTER_CONFIG, CONFIG, SideFiles
from ckpttools.runs.framework import step_in
from ckpttools.runs.open import choose_weights
from ckpttools.storage.catalog import Folder
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import LazyTensor, TensorMap, Tensors, cast
from ckpttools.tensors.stream import peek
from ckpttools.wording import counted, listed

# LLaVA, Qwen-VL-Finetune and LongLoRA save here the parameters that they train in full.
_TRAINED_IN_FULL = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "trainable_params.bin")
_SAMPLE_ELEMENTS = 4096
_ROUNDING = 2.0**-7


def with_outside_weights(adapter: Adapter, base: Model, log: Log) -> Adapter:
    """Add to the adapter what other files in its folder, and the shards beside it, hold of trained weights."""
    for path in _other_weight_files(adapter, base):
        try:
            tensors = single_file_weights(adapter.folder.catalog.file(path)).read(ReadOptions(), Log()).tensors
        except CkptError as error:
            if isinstance(error, StorageError) or path.name in _TRAINED_IN_FULL:
                raise
            adapter = _unmerged(
                adapter, path, f"{path} lies beside the adapter, and is not merged. {error.message}", log
            )
            continue
        adapter = _take(adapter, _new_in(tensors, adapter), path, base, log, is_trained=path.name in _TRAINED_IN_FULL)
    if adapter.model.is_adapter and not adapter.model.origin.shards:
        adapter = _with_neighbours_named(adapter, base, log)
    return _with_weights_of_shards(adapter, base, log) if adapter.shards else adapter


def with_training_config(adapter: Adapter, base: Model, borrowed: SideFiles | None, log: Log) -> tuple[Adapter, Model]:
    """Deal with a config.json beside the adapter that changes the computation. It is used if the user names it."""
    files, config = adapter.model.side_files, base.side_files.json(CONFIG)
    if CONFIG not in files or not (changes := changed_settings(config, files.json(CONFIG))):
        return adapter, base
    path, described = files.path(CONFIG), describe_changes(changes)
    if borrowed is None or borrowed.json(CONFIG) != files.json(CONFIG):
        fix = UseOption("If the training used those settings, pass {}.", "config_from", adapter.folder.path)
        message = f"{path} differs from the base's config, which is used: {described}."
        return _unmerged(adapter, path, message, log, fix), base
    log.note(f"The settings of {path} replace the base's: {described}.")
    side_files = base.side_files.with_json(CONFIG, with_settings_of(config, files.json(CONFIG)))
    return replace(adapter, outside=(*adapter.outside, str(path))), replace(base, side_files=side_files)


def with_unknown_settings_named(adapter: Adapter, known_elsewhere: set[str], log: Log) -> Adapter:
    path, unknown = adapter.config.path, adapter.config.unknown_settings(known_elsewhere)
    if unset := [name for name, value in unknown.items() if not value]:
        log.note(f"{path} has settings that ckpt does not know, all of them off or empty: {listed(unset)}.")
    if not (active := [f"{name}={value!r}" for name, value in unknown.items() if value]):
        return adapter
    message = f"{path} has settings that ckpt does not know, and the merge ignores them: {listed(active)}."
    fix = "If they change what the adapter computes, merge with the library that trained it."
    return _unmerged(adapter, f"the settings {listed(name for name, v in unknown.items() if v)}", message, log, fix)


def _other_weight_files(adapter: Adapter, base: Model) -> list[Path]:
    folder, catalog = adapter.folder, adapter.folder.catalog
    if adapter.model.origin.shards or not adapter.model.is_adapter:
        return [folder.path / name for name in _TRAINED_IN_FULL if name in folder]
    known = {*weight_files(folder.file_names, ADAPTER_FILES), *adapter.model.side_files}
    names = [n for n in folder.file_names if n not in known and file_role(n) in (FileRole.WEIGHTS, FileRole.SIDE)]
    statuses = {name: status for name in names if (status := catalog.status(folder.path / name)) and status.is_file}
    read = (*base.origin.files, *adapter.model.origin.files) if statuses else ()
    used = {status.identity for status in map(catalog.status, read) if status}
    return [folder.path / n for n, s in statuses.items() if s.identity not in used and is_tensor_file(folder.file(n))]


def _with_neighbours_named(adapter: Adapter, base: Model, log: Log) -> Adapter:
    """Warn of trained weights in a subfolder, and of those that the run saved only at its end."""
    folder, fix = adapter.folder, "If the training changed those, the output lacks that."
    for child in (child for child in folder.subfolders if _holds_a_trained_part(child, adapter, base)):
        adapter = _unmerged(adapter, child.path, f"{child.path} holds weights that the merge leaves out.", log, fix)
    if step_in(folder.name) is not None and not adapter.shards:
        finals = (folder.parent.path / name for name in _TRAINED_IN_FULL if name not in folder)
        for path in filter(folder.catalog.exists, finals):
            message = f"The run also trained the weights in {path}, and {folder.path} has no such file of its step."
            command = RunCommand(
                "The output lacks them; {} merges the final ones.", "merge-lora", ("--adapter", path.parent)
            )
            adapter = _unmerged(adapter, path, message, log, command)
    return adapter


def _holds_a_trained_part(folder: Folder, adapter: Adapter, base: Model) -> bool:
    """Return True for weights that are no save, no other adapter, no whole model and not carried to the output."""
    if not is_ordinary(folder) or step_in(folder.name) is not None:
        return False
    try:
        names = [name for name in folder.file_names if name.endswith(TENSOR_SUFFIXES)]
        names = [
            n
            for n in names
            if file_role(n) is FileRole.WEIGHTS and f"{folder.name}/{n}" not in adapter.model.side_files
        ]
        if not names or ADAPTER_CONFIG in folder or any(w.layout.is_training_state for w in find_weights(folder)):
            return False
        kind = read_json_object(folder.file(CONFIG)).get("model_type") if CONFIG in folder else None
    except CkptError:  # Gathering the side files has reported this folder, unless the user excluded it.
        return False
    return kind is None or kind != base.side_files.json(CONFIG).get("model_type")


def _with_weights_of_shards(adapter: Adapter, base: Model, log: Log) -> Adapter:
    """Look in the shards for parameters that were unfrozen by hand, which PEFT does not save."""
    assert adapter.shards is not None
    title, quiet = adapter.shards.layout.title, Log()
    try:
        weights = choose_weights(adapter.folder, quiet, None, adapter.shards.layout)
        state = weights.read(ReadOptions(exclude_frozen=True, adapter_only=True), quiet)
        state = replace(
            state,
            tensors={saved_key(key): tensor for key, tensor in state.tensors.items()},
            roles={saved_key(k): r for k, r in state.roles.items()},
        )
        if len(adapter_names(state.tensors)) == 1:
            state = extract_adapter(state, quiet, is_for_merge=True)
    except CkptError as error:
        if isinstance(error, StorageError):
            raise
        message = f"The {title} shards may hold trained weights that the adapter file lacks, and cannot be read."
        return _unmerged(adapter, adapter.shards.path, f"{message} {error.message}", log)
    for entry in (entry for entry in quiet.entries if entry.code == "unmerged"):
        adapter = _unmerged(adapter, weights.path, entry.message, log)
    new, own = _new_in(state.tensors, adapter, compare=False), adapter.model.tensors
    # A head that is tied to a weight which the adapter has is no more than that weight.
    tied = {tensor for key, tensor in state.tensors.items() if key not in new}
    new = {key: tensor for key, tensor in new.items() if tensor not in tied and not adapter_names([key])}
    if state.roles:
        new = {k: t for k, t in new.items() if state.roles.get(k) is Role.TRAINED or is_running_statistic(k)}
        is_same_save = (
            all(_is_close(t, state.tensors[k]) for k, t in list(own.items())[:8] if k in state.tensors) if new else True
        )
        return _take(adapter, new, weights.path, base, log, is_trained=is_same_save)
    names = BaseNames(base.tensors, Family(base.side_files.json(CONFIG)))
    pairs = ((key, tensor, names.find(model_name(key))) for key, tensor in new.items() if ".base_layer.w" not in key)
    moved = {
        k: t
        for k, t, name in pairs
        if name and t.shape == base.tensors[name].shape and not _is_close(t, base.tensors[name])
    }
    return _take(adapter, moved, weights.path, base, log, is_trained=False)


def _new_in(tensors: Tensors, adapter: Adapter, *, compare: bool = True) -> TensorMap:
    """Return the tensors that the adapter lacks or, with `compare`, has with other values."""
    own, copies = adapter.model.tensors, sort_tensors(adapter).copies

    def is_known(key: str, tensor: LazyTensor) -> bool:
        whole = copies.get(model_name(key))
        copy = own.get(saved_key(key)) or (whole.in_use if whole else None)
        return ".original_module." in key or (copy is not None and (not compare or _is_close(copy, tensor)))

    return {key: tensor for key, tensor in tensors.items() if not is_known(key, tensor)}


def _take(adapter: Adapter, tensors: Tensors, source: Path, base: Model, log: Log, *, is_trained: bool) -> Adapter:
    """Add the tensors whose place is certain, and name the rest. `is_trained` says that they belong to this adapter."""
    names, copies = BaseNames(base.tensors, Family(base.side_files.json(CONFIG))), sort_tensors(adapter).copies

    def has_place(key: str, tensor: LazyTensor) -> bool:
        if (name := names.find(model_name(key))) is None or model_name(key) in copies or not tensor.numel:
            return False
        first = 1 if any(pattern.fullmatch(name) for pattern in (EMBEDDING, HEAD, HEAD_BIAS)) else 0
        return tensor.shape[first:] == base.tensors[name].shape[first:]

    placed = {key: tensor for key, tensor in tensors.items() if is_trained and has_place(key, tensor)}
    if placed:
        log.note(
            f"Merged {counted(len(placed), 'trained weight')} from {source}: {listed(map(model_name, placed), 3)}."
        )
        added = {PEFT_PREFIX + saved_key(key).removeprefix(PEFT_PREFIX): tensor for key, tensor in placed.items()}
        model = replace(adapter.model, tensors={**adapter.model.tensors, **added})
        model = model.with_origin(files=(*model.origin.files, source))
        adapter = replace(adapter, model=model, outside=(*adapter.outside, str(source)))
    if rest := [key for key in tensors if key not in placed]:
        message = f"{source} holds {counted(len(rest), 'tensor')} that the merge leaves out: {listed(rest, 3)}."
        return _unmerged(adapter, source, message, log, "If the training changed those, the output lacks that.")
    return adapter


def _unmerged(adapter: Adapter, what: object, message: str, log: Log, fix: Fix = ()) -> Adapter:
    log.warn(message, fix, code="unmerged")
    return replace(adapter, outside=(*adapter.outside, str(what)))


@np.errstate(all="ignore")
def _is_close(first: LazyTensor, second: LazyTensor) -> bool:
    """Return True if the first values of two tensors differ by no more than rounding to bf16 explains."""
    if first.shape != second.shape or not (first.dtype.is_float and second.dtype.is_float):
        return first.shape == second.shape
    one, other = (peek(cast(t, FLOAT32), 0, min(t.numel, _SAMPLE_ELEMENTS)) for t in (first, second))
    return bool(np.allclose(one, other, rtol=_ROUNDING, atol=1e-6, equal_nan=True))
