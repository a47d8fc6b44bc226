"""torch.distributed.checkpoint, as FSDP saves it: `.metadata` says where each chunk of each tensor lies."""

from __future__ import annotations

import os
import re
import threading
from functools import cache
from pathlib import Path
from typing import Any

from ckpttools.errors import NotFoundError, UnsupportedError, damaged
from ckpttools.formats.torch_pickle import TorchUnpickler
from ckpttools.formats.torch_read import read_zip
from ckpttools.formats.tree import SavedTensor, attributes_of, mapping_of
from ckpttools.formats.unpickle import MAX_PICKLE_BYTES, PickleError
from ckpttools.formats.zip_read import LOCAL_SIGNATURE
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.storage.placeholders import refuse_placeholder
from ckpttools.storage.source import FileSection, SourceFile, list_folder
from ckpttools.storage.text import child_named
from ckpttools.tensors.dtypes import BY_NAME, Array, DType
from ckpttools.tensors.lazy import LazyTensor, Shape, TensorMap, Workspace
from ckpttools.tensors.mosaic import from_tiles
from ckpttools.wording import counted, format_size, listed

METADATA = ".metadata"
EVERYTHING = "."
"""As a key, all tensors under their full names."""

_MODEL_CONTAINER = re.compile(r"(model|module|net|network)?_?(state|state_dict)?", re.IGNORECASE)
_NOT_THE_MODEL = re.compile(r"optim|sched|rng|random|loader|scaler|train_state|^opt$|^ema", re.IGNORECASE)
_opening = threading.Lock()

Container = tuple[str, ...]


class _Chunk(LazyTensor):
    """A whole torch file inside a `.distcp` file. It is opened on first use: there may be millions."""

    __slots__ = ("_name", "_saved", "_section")

    def __init__(self, section: FileSection, name: str, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self._section = section
        self._name = name
        self._saved: SavedTensor | None = None

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        if self._saved is None:
            saved = self.open()
            with _opening:
                self._saved = self._saved or saved
        self._saved.read_into(start, out, workspace)

    def open(self) -> SavedTensor:
        is_zip = self._section.head(len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE
        saved = read_zip(self._section).tree if is_zip else None
        if not isinstance(saved, SavedTensor) or (saved.dtype, saved.shape) != (self.dtype, self.shape):
            problem = (
                f"does not hold a part of {self._name!r} at byte {self._section.start:,}, where {METADATA} puts it"
            )
            raise damaged(self._section.path, f"{problem}: it is damaged, or from another save")
        return saved


def is_dcp_folder(folder: Path) -> bool:
    try:
        return any(name.endswith(".distcp") for name in os.listdir(folder)) or (folder / METADATA).is_file()
    except OSError:
        return False


def dcp_folders(folder: Path) -> list[Path]:
    """The folder itself, or those inside it: Trainer and Accelerate save model and optimizer apart."""
    if is_dcp_folder(folder):
        return [folder]
    named = (child for child in list_folder(folder) if re.search("model|optim", child.name))
    return [child for child in named if not child.name.startswith(".") and is_dcp_folder(child)]


def model_dcp_folder(folder: Path) -> Path | None:
    found = [child for child in dcp_folders(folder) if child == folder or "optim" not in child.name]
    if len(found) > 1:
        raise NotFoundError("ambiguous", f"{folder} holds {len(found)} models.", f"Name one: {listed(found)}.", folder)
    return found[0] if found else None


def read_dcp(folder: Path, key: str | None = None) -> Checkpoint:
    """The model's weights without the name of their container, or whatever lies under the dotted `key`."""
    index = folder / METADATA
    metadata = _read_metadata(index)
    try:
        entries = {
            n: attributes_of(e) for n, e in metadata["state_dict_metadata"].items() if "size" in attributes_of(e)
        }
        nesting = mapping_of(metadata.get("planner_data"))
        paths = {name: tuple(map(_part_text, nesting.get(name, (name,)))) for name in entries}
        container = _choose_container(list(paths.values()), key, folder)
        chosen = {name: path for name, path in paths.items() if path[: len(container)] == container}
        if key is None and not container:  # The model lies at the top, beside the containers of everything else.
            chosen = {name: path for name, path in chosen.items() if len(path) == 1}
        tensors, files = _tensors({name: entries[name] for name in chosen}, metadata["storage_data"], index)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise damaged(index, f"does not describe a whole checkpoint ({error})") from error
    renamed = {".".join(path[len(container) :]): tensors[name] for name, path in chosen.items()}
    if len(renamed) != len(chosen):
        raise damaged(index, "gives two tensors the same name")
    ranks = {match[1] for path in files if (match := re.match(r"__(\d+)_", path.name))}
    around = folder.parent if folder.name.startswith("pytorch_model_fsdp") else folder
    details: dict[str, object] = {"container": ".".join(container) or None, "world_size": len(ranks)}
    checkpoint = Checkpoint("dcp", folder, renamed, [index, *files], around, details=details)
    if others := [path for name, path in paths.items() if name not in chosen]:
        names = listed(dict.fromkeys(path[0] for path in others))
        checkpoint.notes.append(f"Left out {counted(len(others), 'tensor')} under {names}; `--key .` takes everything.")
    return checkpoint


def _read_metadata(index: Path) -> dict[str, Any]:
    if not os.path.lexists(index):
        message = f"{index} is missing. It is written last, and `cp *` passes over it because it is hidden."
        raise NotFoundError("missing_file", message, "Copy it too, or use an earlier checkpoint.", index)
    file = SourceFile(index)
    refuse_placeholder(file)
    if file.size > MAX_PICKLE_BYTES:
        message = f"{index} is larger than the limit of {format_size(MAX_PICKLE_BYTES)}."
        raise UnsupportedError("limit", message, "Use torch's `dcp_to_torch_save`.", index)

    def no_storages(key: str, nbytes: int) -> Any:
        raise ValueError("it holds a tensor")

    try:
        return attributes_of(TorchUnpickler(no_storages).load(file.head(file.size))[0])
    except PickleError as error:
        raise damaged(index, f"cannot be read ({error})") from error


def _part_text(part: object) -> str:
    if not isinstance(part, str | int):
        raise TypeError("a name is not text")
    return str(part)


def _choose_container(paths: list[Container], key: str | None, folder: Path) -> Container:
    containers = list(dict.fromkeys(path[:-1] for path in paths))
    if key == EVERYTHING:
        return ()
    if key is not None:
        prefixes = (container[:length] for container in containers for length in range(1, len(container) + 1))
        candidates = list(dict.fromkeys(prefix for prefix in prefixes if ".".join(prefix) == key))
    else:
        plausible = [container for container in containers if not any(map(_NOT_THE_MODEL.search, container))]
        candidates = [c for c in plausible if c and _MODEL_CONTAINER.fullmatch(c[-1])] or plausible
        candidates = [c for c in candidates if not any(c != other == c[: len(other)] != () for other in candidates)]
    if len(candidates) == 1:
        return candidates[0]
    problem = f"has nothing under {key!r}" if key else "does not show which of its parts is the model"
    choices = listed(dict.fromkeys(".".join(container[:2]) or EVERYTHING for container in candidates or containers), 10)
    raise NotFoundError("ambiguous", f"{folder} {problem}.", f"Choose with `--key`: {choices}.", folder)


def _tensors(entries: dict[str, dict[str, Any]], storage_data: Any, index: Path) -> tuple[TensorMap, list[Path]]:
    places = {}
    for key, place in storage_data.items():
        which = attributes_of(key)
        places[which["fqn"], tuple(which.get("offset") or ())] = attributes_of(place)
    names = sorted({place["relative_path"] for place in places.values()})
    paths = {name: child_named(index.parent, name, index) for name in names}
    open_file = cache(lambda name: _open_rank_file(paths[name], paths))
    tensors: TensorMap = {}
    for name, entry in entries.items():
        dtype, size, tiles = _dtype(entry["properties"], name, index), _sizes(entry["size"]), []
        for chunk in map(attributes_of, entry["chunks"]):
            corner, shape = _sizes(chunk["offsets"]), _sizes(chunk["sizes"])
            # An empty chunk can share its corner with another. An empty tensor is checked now, as it is never read.
            if 0 not in shape or (0 in size and (name, corner) in places and len(entry["chunks"]) == 1):
                place = places[name, corner]
                part = _Chunk(_section(open_file(place["relative_path"]), place, name), name, dtype, shape)
                tiles.append((corner, part if part.numel else part.open()))
        try:
            tensors[name] = from_tiles(dtype, size, tiles)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return tensors, list(paths.values())


def _sizes(values: Any) -> Shape:
    if not isinstance(values, tuple | list) or not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("a size is not a whole number")
    return tuple(values)


def _dtype(properties: Any, name: str, index: Path) -> DType:
    spelled = (properties.state["dtype"] if isinstance(properties.state, dict) else properties.state[0]).name
    if spelled not in BY_NAME:
        message = f"{index} lists {name!r} as {spelled}, a dtype that ckpt does not read."
        raise UnsupportedError("unsupported", message, "Use torch's `dcp_to_torch_save`.", index)
    return BY_NAME[spelled]


def _open_rank_file(path: Path, paths: dict[str, Path]) -> SourceFile:
    if not os.path.lexists(path):
        missing = [other.name for other in paths.values() if not os.path.lexists(other)]
        message = f"{path.parent} lacks {len(missing)} of its {len(paths)} files: {listed(missing)}."
        raise NotFoundError("missing_rank", message, "Gather every node's files, or use an earlier checkpoint.", path)
    file = SourceFile(path)
    refuse_placeholder(file)
    return file


def _section(file: SourceFile, place: dict[str, Any], name: str) -> FileSection:
    if place.get("transform_descriptors"):
        message = f"{file.path} is compressed or encoded by an extension of torch.distributed.checkpoint."
        raise UnsupportedError("unsupported", message, "Load it with that extension and save it without.", file.path)
    offset, nbytes = _sizes((place["offset"], place["length"]))
    file.require_range(offset, nbytes, repr(name))
    return FileSection(file, offset, nbytes)
