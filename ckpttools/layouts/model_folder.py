"""The weights of a Hugging Face model folder or adapter folder."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from ckpttools.errors import MismatchError, NotFoundError, damaged
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.single_file import read_single_file
from ckpttools.storage.source import list_folder
from ckpttools.storage.text import child_named, read_json_object
from ckpttools.wording import listed

INDEX_SUFFIX = ".index.json"
# In the order that transformers and PEFT try them.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def entry_file(names: Collection[str], families: Iterable[str] = MODEL_FILES + ADAPTER_FILES) -> str | None:
    """The one file that a loader would open first: all the weights, or their index."""
    return next((name for whole in families for name in (whole, whole + INDEX_SUFFIX) if name in names), None)


def weight_files(names: Iterable[str], families: Iterable[str]) -> list[str]:
    """Those of `names` that are a whole file, a shard or an index of one of the families."""
    stems = [os.path.splitext(whole) for whole in families]
    pattern = "|".join(rf"{stem}(-\d+-of-\d+)?\{suffix}(\.index\.json)?" for stem, suffix in stems)
    return [name for name in names if re.fullmatch(pattern, name)]


def weights_to_fetch(names: Collection[str]) -> list[str]:
    """Of a Hub repository's files, the weights in one format."""
    entry = entry_file(names)
    if entry is None or not entry.endswith(INDEX_SUFFIX):
        return [entry] if entry else []
    stem, suffix = os.path.splitext(entry.removesuffix(INDEX_SUFFIX))
    return [entry, *(name for name in names if re.fullmatch(rf"{stem}[^/]*-of-\d+\{suffix}", name))]


def read_model_folder(folder: Path, families: Iterable[str] = MODEL_FILES + ADAPTER_FILES) -> Checkpoint:
    names = [path.name for path in list_folder(folder)]
    families = tuple(families)
    entry = entry_file(names, families)
    if entry is None:
        shards = weight_files(names, families)
        problem = f"has shards ({shards[0]}) but no index" if shards else f"has no {' or '.join(families[:2])}"
        raise NotFoundError("no_weights", f"{folder} {problem}.", "Copy the missing file, or check the path.", folder)
    checkpoint = read_index(folder / entry) if entry.endswith(INDEX_SUFFIX) else read_single_file(folder / entry)
    checkpoint.details = {"format": checkpoint.details.get("format", checkpoint.kind)}
    checkpoint.kind = "adapter" if entry.startswith("adapter") else "model"
    checkpoint.path = checkpoint.folder = folder
    if entry + INDEX_SUFFIX in names:
        checkpoint.warnings.append(f"{folder / entry} hides the shards beside it; transformers would load it too.")
    return checkpoint


def read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise damaged(index, "has no weight_map from tensor names to files", "bad_index")
    return weight_map


def read_index(index: Path) -> Checkpoint:
    weight_map = read_weight_map(index)
    paths = {name: child_named(index.parent, name, index) for name in sorted(set(weight_map.values()))}
    if missing := [path for path in paths.values() if not os.path.lexists(path)]:
        message = f"{index.parent} lacks {len(missing)} of its {len(paths)} shards: {listed(p.name for p in missing)}."
        raise NotFoundError("missing_shard", message, "Copy or download them again.", missing[0])
    checkpoint = Checkpoint("model", index.parent, {}, [index, *paths.values()], index.parent)
    fix = "The index and the shards are from different saves. Copy them again."
    for file_name, path in paths.items():
        shard = read_single_file(path)
        checkpoint.details["format"] = shard.kind
        checkpoint.warnings += shard.warnings
        if strays := [name for name in shard.tensors if weight_map.get(name) != file_name]:
            message = f"{path} holds {listed(strays, 3)}, which {index.name} does not place there."
            raise MismatchError("bad_index", message, fix, index)
        checkpoint.tensors |= shard.tensors
    sets = {re.sub(r"-\d+-of-", "-of-", name) for name in paths}
    unlisted = (path for path in list_folder(index.parent) if path.name not in paths and "-of-" in path.name)
    for path in (path for path in unlisted if re.sub(r"-\d+-of-", "-of-", path.name) in sets):
        if read_single_file(path).tensors.keys() - weight_map.keys():
            raise MismatchError("bad_index", f"{index} leaves out the tensors of {path.name}.", fix, index)
    if absent := [name for name in weight_map if name not in checkpoint.tensors]:
        raise MismatchError("bad_index", f"{index} lists {listed(absent, 3)}, which no shard holds.", fix, index)
    return checkpoint
