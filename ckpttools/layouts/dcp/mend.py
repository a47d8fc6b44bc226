"""Mending a DCP folder. It holds each piece once, so what is lost can come only from a model file beside it."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttools.errors import DamagedError, NotFoundError, UnsupportedError
from ckpttools.formats.distributed import Box
from ckpttools.formats.pickle_write import pickle_tree
from ckpttools.formats.plan import CrcField, FilePlan, Placement, plan_bytes, plan_copy
from ckpttools.formats.safetensors import plan_safetensors, read_safetensors_header
from ckpttools.formats.salvage import TensorOutcome
from ckpttools.formats.survey import Survey, survey_file
from ckpttools.formats.torch_pickle import TorchUnpickler
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.formats.tree import attributes_of, mapping_of
from ckpttools.formats.zip_directory import LOCAL_SIGNATURE
from ckpttools.layouts.dcp.index import METADATA, Index
from ckpttools.layouts.dcp.index_pickle import shape_in
from ckpttools.layouts.dcp.read import model_names
from ckpttools.layouts.dcp.safetensors_chunks import sharding_metadata
from ckpttools.layouts.layout import Mending, Weights
from ckpttools.layouts.second_copy import SecondCopy
from ckpttools.storage.records import Record
from ckpttools.storage.source import FileSection, SourceFile
from ckpttools.tensors.dtypes import UINT8, DType
from ckpttools.tensors.lazy import LazyTensor, Stored, Window
from ckpttools.tensors.strided import zeros

_ALIGNMENT = 64


@dataclass
class _Chunk:
    """One entry of `storage_data`."""

    name: str
    place: dict[str, Any]
    """The attributes of its `_StorageInfo`, which are written back."""
    box: Box | None
    """None for an entry that is no tensor."""
    dtype: DType
    is_sound: bool = False
    tensor: LazyTensor | None = None

    @property
    def is_safetensors(self) -> bool:
        return self.box is not None and self.place["length"] == math.prod(self.box.sizes) * self.dtype.itemsize


def mend_dcp(weights: Weights, index: Index, mending: Mending) -> None:
    """Plan the folder with each damaged file rewritten. An entry that cannot be made whole leaves `.metadata`."""
    folder, plan = weights.folder, mending.plan
    metadata = folder.file(METADATA)
    tree, _ = TorchUnpickler(_no_record, metadata).load(metadata.head(metadata.size))
    by_file = _chunks(attributes_of(tree), index, weights)
    files = {path: folder.catalog.file(path) for path in by_file if folder.holds(path)}
    for path, file in files.items():
        _examine(file, by_file[path])
    chunks = [chunk for group in by_file.values() for chunk in group]
    shown = model_names(index) if weights.is_model else {}
    copy = SecondCopy([weights.home] if weights.home and shown else [], mending)
    copy.vouch((shown[c.name], c.box, c.tensor) for c in chunks if c.name in shown and c.box and c.tensor)
    outcomes: dict[str, TensorOutcome] = {}
    for path, group in by_file.items():
        for chunk in (chunk for chunk in group if not chunk.is_sound):
            outcome = _refill(chunk, shown.get(chunk.name), copy, path)
            if outcome and (chunk.name not in outcomes or outcomes[chunk.name].status != "lost"):
                outcomes[chunk.name] = outcome
    lost = {name for name, outcome in outcomes.items() if outcome.status == "lost"}
    for path, group in by_file.items():
        if all(chunk.is_sound for chunk in group) and not _has_stray_bytes(files[path], group):
            plan.files[mending.root.name_of(path)] = plan_copy(files[path])
        elif kept := [chunk for chunk in group if chunk.is_sound or chunk.name not in lost]:
            plan.files[mending.root.name_of(path)] = _rewritten(files.get(path), kept)
            plan.actions.append(f"Rebuilt {path} with {len(kept):,} of its {len(group):,} pieces.")
    _forget(attributes_of(tree), lost)
    plan.files[mending.root.name_of(index.path)] = plan_bytes(pickle_tree(tree, keep_views=True)[0])
    sizes = {c.name: math.prod(c.box.whole) * c.dtype.itemsize for c in chunks if c.box and c.name not in outcomes}
    plan.tensors += [TensorOutcome(folder.path, shown.get(name, name), "exact", "", n) for name, n in sizes.items()]
    plan.tensors += outcomes.values()


def _no_record(key: str, nbytes: int) -> Record:
    raise ValueError("it holds a tensor")


def _chunks(metadata: dict[str, Any], index: Index, weights: Weights) -> dict[Path, list[_Chunk]]:
    boxes = {}
    for name, entry in metadata["state_dict_metadata"].items():
        for chunk in map(attributes_of, attributes_of(entry).get("chunks", ())):
            box = Box(shape_in(attributes_of(entry)["size"]), shape_in(chunk["offsets"]), shape_in(chunk["sizes"]))
            boxes[name, box.corner] = box
    by_file = defaultdict(list)
    for key, stored in metadata["storage_data"].items():
        name, corner, place = attributes_of(key)["fqn"], attributes_of(key).get("offset"), attributes_of(stored)
        own = None if corner is None else boxes.get((name, shape_in(corner)))
        path = weights.folder.path_named(place["relative_path"], index.path)
        by_file[path].append(_Chunk(name, place, own, index.dtype_of(name) if own else UINT8))
    return by_file


def _examine(file: SourceFile, chunks: list[_Chunk]) -> None:
    """Find out which of a file's chunks are sound."""
    surveys: dict[int, Survey | None] = {}
    for chunk in chunks:
        start = chunk.place["offset"]
        nbytes = file.size - start if chunk.is_safetensors else chunk.place["length"]
        if start not in surveys:
            surveys = {start: None}
            if nbytes > 0 and start + nbytes <= file.size:
                with suppress(DamagedError, NotFoundError, UnsupportedError):
                    section = FileSection(file, start, nbytes)
                    is_known = chunk.is_safetensors or section.head(len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE
                    surveys[start] = survey_file(section) if is_known else None
        if (survey := surveys[start]) is None or not (survey.is_sound or chunk.is_safetensors):
            continue
        tensor = survey.tensors.get(chunk.name if chunk.is_safetensors else "tensor")
        if chunk.box is None:
            chunk.is_sound = True
        elif tensor and (tensor.dtype, tensor.shape) == (chunk.dtype, chunk.box.sizes) and not survey.why_lost(tensor):
            chunk.is_sound, chunk.tensor = True, tensor


def _has_stray_bytes(file: SourceFile, chunks: list[_Chunk]) -> bool:
    start: int | None = next((chunk.place["offset"] for chunk in chunks if chunk.is_safetensors), None)
    if start is None:
        return False
    return start + read_safetensors_header(FileSection(file, start, file.size - start)).end != file.size


def _refill(chunk: _Chunk, shown: str | None, copy: SecondCopy, path: Path) -> TensorOutcome | None:
    if chunk.box is not None and 0 in chunk.box.sizes:
        chunk.tensor = Window(zeros(chunk.dtype, 0), 0, chunk.box.sizes)
        return None
    if chunk.box is not None and shown is not None and (found := copy.refill(shown, chunk.box, chunk.dtype, path)):
        chunk.tensor = found[0]
        return found[1]
    return TensorOutcome(path, shown or chunk.name, "lost", "a piece of it is damaged, and has no second copy")


def _rewritten(file: SourceFile | None, chunks: list[_Chunk]) -> FilePlan:
    """Lay the chunks out anew, and note in each where it now lies."""
    together = [chunk for chunk in chunks if chunk.is_safetensors]
    parts: list[tuple[int, FilePlan]] = []
    end = 0
    for chunk in (chunk for chunk in chunks if not chunk.is_safetensors):
        if chunk.is_sound and file is not None:
            record = Record(file, chunk.name, chunk.place["offset"], chunk.place["length"])
            part = FilePlan(record.nbytes, [Placement(chunk.name, Stored(record, UINT8, (record.nbytes,)), 0)])
        else:
            part = plan_torch_file(chunk.tensor)
        parts.append((start := end + -end % _ALIGNMENT, part))
        chunk.place |= {"offset": start, "length": part.nbytes}
        end = start + part.nbytes
    if together:
        tensors = {chunk.name: chunk.tensor for chunk in together if chunk.tensor}
        corners = {chunk.name: chunk.box.corner for chunk in together if chunk.box}
        parts.append((start := end + -end % _ALIGNMENT, plan_safetensors(tensors, sharding_metadata(corners))))
        for chunk in together:
            chunk.place["offset"] = start
    return _one_file(parts)


def _one_file(parts: list[tuple[int, FilePlan]]) -> FilePlan:
    placements: list[Placement] = []
    frames, crc_fields = [], []
    for start, part in parts:
        crc_fields += [CrcField(start + field.offset, len(placements) + field.placement) for field in part.crc_fields]
        placements += [replace(placement, offset=start + placement.offset) for placement in part.placements]
        frames += [replace(frame, offset=start + frame.offset) for frame in part.frames]
    return FilePlan(parts[-1][0] + parts[-1][1].nbytes, placements, frames, crc_fields)


def _forget(metadata: dict[str, Any], lost: set[str]) -> None:
    for name in lost:
        metadata["state_dict_metadata"].pop(name, None)
        mapping_of(metadata.get("planner_data")).pop(name, None)
    places = metadata["storage_data"].items()
    metadata["storage_data"] = {key: place for key, place in places if attributes_of(key)["fqn"] not in lost}
