"""Shards and their index as one model."""

from __future__ import annotations

import re
from pathlib import Path

from ckpttools.errors import MismatchError, NotFoundError
from ckpttools.layouts.hf.files import read_weight_map
from ckpttools.layouts.single_file import read_single_file
from ckpttools.log import Log
from ckpttools.models.model import Model, Origin
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.lazy import TensorMap
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import listed

_TWO_SAVES = "The index and the shards are from different saves. Copy them again."


def read_index(index: Path, folder: Folder, log: Log) -> Model:
    """Read the shards that the index names. The origin's kind is their format."""
    weight_map = read_weight_map(folder.catalog.file(index))
    paths = {name: folder.path_named(name, index) for name in sorted(set(weight_map.values()))}
    if missing := [path for path in paths.values() if not folder.holds(path)]:
        message = f"{folder.path} lacks {len(missing)} of its {len(paths)} shards: {listed(p.name for p in missing)}."
        raise NotFoundError("missing_shard", message, "Copy or download them again.", missing[0])
    tensors: TensorMap = {}
    metadata: dict[str, str] = {}
    kind, conflicts = "safetensors", set()
    shards = read_each(list(paths.values()), lambda path: read_single_file(folder.catalog.file(path), log))
    for (file_name, path), shard in zip(paths.items(), shards, strict=True):
        if strays := [name for name in shard.tensors if weight_map.get(name) != file_name]:
            message = f"{path} holds {listed(strays, 3)}, which {index.name} does not place there."
            raise MismatchError("bad_index", message, _TWO_SAVES, index)
        kind = shard.origin.kind
        tensors |= shard.tensors
        conflicts |= {key for key, value in shard.metadata.items() if metadata.setdefault(key, value) != value}
    if conflicts:
        log.warn(f"The shards of {index} differ in the metadata {listed(sorted(conflicts))}; the first one's is used.")
    _require_all_shards_listed(index, folder, weight_map)
    if absent := [name for name in weight_map if name not in tensors]:
        raise MismatchError("bad_index", f"{index} lists {listed(absent, 3)}, which no shard holds.", _TWO_SAVES, index)
    return Model(tensors, Origin(kind, folder.path, (index, *paths.values())), metadata=metadata)


def _require_all_shards_listed(index: Path, folder: Folder, weight_map: dict[str, str]) -> None:
    def set_of(name: str) -> str:
        return re.sub(r"-\d+-of-", "-of-", name)

    indexed = set(weight_map.values())
    sets = set(map(set_of, indexed))
    for name in folder.file_names:
        is_unlisted = name not in indexed and "-of-" in name and set_of(name) in sets
        if is_unlisted and read_single_file(folder.file(name), Log()).tensors.keys() - weight_map.keys():
            raise MismatchError("bad_index", f"{index} leaves out the tensors of {name}.", _TWO_SAVES, index)
