"""Finding an adapter: in its file, on the Hub, or in the shards of the run that trained it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckpttools.adapters.adapter import Adapter, saved_key
from ckpttools.adapters.config import AdapterConfig
from ckpttools.adapters.deepspeed_chat import DEFAULT_ALPHA, from_deepspeed_chat, is_deepspeed_chat
from ckpttools.adapters.from_training import adapter_names, extract_adapter, settle_adapter_config
from ckpttools.errors import DamagedError, NotFoundError, UsageError
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.dcp import dcp_folders
from ckpttools.layouts.model_folder import ADAPTER_FILES, entry_file, read_model_folder, weight_files
from ckpttools.layouts.open import open_checkpoint
from ckpttools.layouts.side_files import (
    ADAPTER_CONFIG,
    SideFiles,
    read_config_source,
    read_side_files,
    side_files_to_fetch,
)
from ckpttools.layouts.zero.files import is_tag_folder
from ckpttools.layouts.zero.locate import tags_in
from ckpttools.storage.hub import HubOptions, StrPath, local_path, locate
from ckpttools.storage.source import list_folder
from ckpttools.tensors.lazy import TensorMap
from ckpttools.wording import command, counted, listed


def open_adapter(
    source: StrPath,
    hub: HubOptions,
    *,
    tag: str | None = None,
    name: str | None = None,
    lora_alpha: float | None = None,
    config_from: StrPath | None = None,
) -> Adapter:
    path = locate(source, _files_to_fetch, hub)
    # PEFT saves any adapter but the default one in a folder of its name.
    if name is not None and (path / name / ADAPTER_CONFIG).is_file():
        path, name = path / name, None
    checkpoint = _read(path, hub, tag)
    checkpoint.folder = checkpoint.folder or checkpoint.path.parent
    checkpoint = replace(
        checkpoint,
        tensors={saved_key(key): tensor for key, tensor in checkpoint.tensors.items()},
        frozen=frozenset(map(saved_key, checkpoint.frozen)),
        buffers=frozenset(map(saved_key, checkpoint.buffers)),
    )
    files = read_side_files(checkpoint.folder)
    frozen: TensorMap = {}
    if is_deepspeed_chat(checkpoint.tensors):
        checkpoint, frozen = from_deepspeed_chat(checkpoint, files, DEFAULT_ALPHA if lora_alpha is None else lora_alpha)
    else:
        if adapter_names(key for key in checkpoint.tensors if ".modules_to_save." not in key):
            checkpoint.tensors, _ = extract_adapter(checkpoint, name, keep_embeddings=True)
        elif name is not None:
            raise UsageError(f"{path} has no adapter called {name!r}.", "Leave out `--adapter-name`.")
        elif checkpoint.kind != "adapter" and not any(key.startswith("base_model.") for key in checkpoint.tensors):
            raise _not_an_adapter(checkpoint)
        if ADAPTER_CONFIG not in files and config_from is not None:
            _borrow_config(files, read_config_source(config_from, hub))
        settle_adapter_config(checkpoint, files, lora_alpha)
    _require_values(checkpoint)
    config = AdapterConfig(files.json(ADAPTER_CONFIG), files.origins.get(ADAPTER_CONFIG, checkpoint.path))
    checkpoint.files += files.origins.values()
    files.remove(ADAPTER_CONFIG)
    return Adapter(checkpoint, config, files, frozen)


def named_base(adapter: Adapter) -> StrPath:
    """The path or Hub id in the adapter's config. A relative path may count from a folder above the adapter."""
    name, revision = adapter.config.fields.get("base_model_name_or_path"), adapter.config.fields.get("revision")
    fix = "Pass `--base` the folder or Hub id of the model that it was trained on."
    if not isinstance(name, str) or not name.strip():
        raise NotFoundError("no_base", f"{adapter.config.path} names no base model.", fix, adapter.config.path)
    own = adapter.checkpoint.folder or adapter.checkpoint.path
    for folder in (Path(), *(Path(os.path.normpath(own / up)) for up in ("..", "../.."))):
        if (folder / local_path(name)).is_dir():
            return folder / local_path(name)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or "\\" in name:
        message = f"{adapter.config.path} names {name} as its base, and there is no such folder here."
        raise NotFoundError("no_base", message, fix, adapter.config.path)
    return f"{name}@{revision}" if revision else name


def _files_to_fetch(names: Sequence[str]) -> list[str]:
    entry = entry_file(names, ADAPTER_FILES)
    return (
        [*weight_files(names, [f for f in ADAPTER_FILES if entry.startswith(f)]), *side_files_to_fetch(names)]
        if entry
        else []
    )


def _read(path: Path, hub: HubOptions, tag: str | None) -> Checkpoint:
    if path.name == ADAPTER_CONFIG:
        path = path.parent
    folder = path if path.is_dir() else path.parent
    names = [child.name for child in list_folder(folder)] if path == folder else [path.name]
    shards = "FSDP" if dcp_folders(folder) else "ZeRO" if is_tag_folder(folder) or tags_in(folder) else None
    entry = entry_file(names, ADAPTER_FILES)
    if entry is None and ADAPTER_CONFIG in names and not shards and not any("model" in name for name in names):
        fix = "Copy it again, or pass the ZeRO or FSDP checkpoint of the run as `--adapter`."
        raise NotFoundError("no_weights", f"{folder} has {ADAPTER_CONFIG} but no {ADAPTER_FILES[0]}.", fix, folder)
    if entry is None or tag is not None:
        checkpoint = _open_training_state(path, hub, tag)
        if entry is None and tag is None and checkpoint.kind in ("zero", "dcp") and checkpoint.path != path:
            kind = "ZeRO" if checkpoint.kind == "zero" else "FSDP"
            checkpoint.notes.append(f"There is no adapter file, so the adapter is read from the {kind} shards.")
        return checkpoint
    try:
        checkpoint = read_model_folder(folder, [whole for whole in ADAPTER_FILES if entry.startswith(whole)])
        if not shards or (checkpoint.tensors and not _placeholders(checkpoint.tensors)):
            return checkpoint
        problem = f"holds {'ZeRO-3' if shards == 'ZeRO' else shards} placeholders" if checkpoint.tensors else "is empty"
    except DamagedError as error:
        if not shards:
            raise
        problem = "is empty" if error.code == "empty" else "is damaged"
    checkpoint = _open_training_state(folder, hub, None)
    checkpoint.files.append(folder / entry)
    checkpoint.warnings.append(
        f"{folder / entry} {problem}, so the adapter is read from the {shards} shards beside it."
    )
    return checkpoint


def _open_training_state(path: Path, hub: HubOptions, tag: str | None) -> Checkpoint:
    checkpoint = open_checkpoint(path, hub, tag=tag)
    if checkpoint.kind == "dcp" and (path / ADAPTER_CONFIG).is_file():
        checkpoint.folder = path
    # The readers point to a flag that this command does not have.
    checkpoint.notes = [note for note in checkpoint.notes if "`--key" not in note]
    return checkpoint


def _placeholders(tensors: TensorMap) -> list[str]:
    return [key for key, tensor in tensors.items() if tensor.shape == (0,)]


def _require_values(checkpoint: Checkpoint) -> None:
    empty = _placeholders(checkpoint.tensors)
    if empty or not checkpoint.tensors:
        found = f"{counted(len(empty), 'empty tensor')} ({listed(empty, 2)})" if empty else "no tensors: it is empty"
        raise DamagedError(
            "empty_adapter",
            f"The adapter in {checkpoint.path} has {found}. ZeRO-3 and FSDP save that unless weights are gathered.",
            "Pass the run's checkpoint, the folder with global_step* or pytorch_model_fsdp_0, as `--adapter`.",
            checkpoint.path,
        )


def _borrow_config(files: SideFiles, other: SideFiles) -> None:
    if ADAPTER_CONFIG in other:
        files.contents[ADAPTER_CONFIG] = other.contents[ADAPTER_CONFIG]
        files.origins[ADAPTER_CONFIG] = other.origins[ADAPTER_CONFIG]


def _not_an_adapter(checkpoint: Checkpoint) -> NotFoundError:
    return NotFoundError(
        "not_peft",
        f"{checkpoint.path} holds no adapter: its keys look like {listed(checkpoint.tensors, 2) or 'nothing'}.",
        f"Check the order of `--base` and `--adapter`. For a whole model, use {command('ckpt', 'convert')}.",
        checkpoint.path,
    )
