"""The state of one file, tensor by tensor. Doctor reports it, and repair acts on it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ckpttools.errors import DamagedError, UnsupportedError
from ckpttools.formats.detect import Format, detect_format
from ckpttools.formats.flatten import add_under_free_name, flatten, tensors_within
from ckpttools.formats.safetensors import read_safetensors_header
from ckpttools.formats.scan import Advance, scan
from ckpttools.formats.torch_read import TorchFile, read_legacy_layout, read_zip, with_counts_fetched
from ckpttools.formats.tree import SavedTensor
from ckpttools.formats.wrappers import META, PLAIN_VALUE_KINDS
from ckpttools.formats.zeroed import Hole, find_hole, is_never_all_zeros
from ckpttools.formats.zip_directory import is_sound
from ckpttools.formats.zip_salvage import walk_zip
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.dtypes import UINT8
from ckpttools.tensors.lazy import LazyTensor, Stored, TensorMap
from ckpttools.tensors.strided import span
from ckpttools.wording import listed

_KNOWN_RECORDS = re.compile(
    r"data\.pkl|byteorder|\.format_version|\.storage_alignment|(\.data/)?(version|serialization_id)"
)


@dataclass
class Survey:
    file: SourceFile
    format: Format
    tree: Any
    """For safetensors, the tensors again."""
    tensors: TensorMap
    """Every dense tensor in the file, those inside a DTensor or another wrapper included."""
    contents: list[Stored]
    """Every record's data."""
    metadata: dict[str, str] = field(default_factory=dict)
    lost_directory: bool = False
    trailing_bytes: int = 0
    absent: set[Record] = field(default_factory=set)
    corrupt: set[Record] = field(default_factory=set)
    non_finite: set[Record] = field(default_factory=set)
    holes: dict[LazyTensor, Hole] = field(default_factory=dict)
    blank: list[str] = field(default_factory=list)
    """Weight matrices that are all zeros, which is odd but no proof."""
    orphans: set[LazyTensor] = field(default_factory=set)
    """An optimizer fails on half of a parameter's state, but starts afresh on none, so these go too."""
    wrappers: dict[str, TensorMap] = field(default_factory=dict)
    """For each tensor that is no plain array, the entries of `tensors` that it is made of."""
    stranded: set[LazyTensor] = field(default_factory=set)
    """Sound parts of a wrapper that has lost another part."""
    unchecked: list[str] = field(default_factory=list)
    """Sentences that name the file, about what in it could not be interpreted."""
    saved: TorchFile | None = None

    @property
    def is_cut(self) -> bool:
        return bool(self.absent) or any(not self.is_whole(stored.record) for stored in self.contents)

    @property
    def is_sound(self) -> bool:
        has_hole = any(hole.is_certain for hole in self.holes.values())
        return not (self.lost_directory or self.trailing_bytes or self.is_cut or self.corrupt or has_hole)

    def is_whole(self, record: Record) -> bool:
        return not record.nbytes or record.crc is not None or record.offset + record.nbytes <= self.file.size

    def has_lost_checksum(self, tensor: LazyTensor) -> bool:
        """A zip's record is followed by its CRC, so a cut can take that and leave all the data."""
        return self.lost_directory and extent_of(tensor)[0].crc is None

    def why_lost(self, tensor: LazyTensor) -> str | None:
        record, _, end = extent_of(tensor)
        if not tensor.numel:
            return None
        if record in self.absent or (not self.is_whole(record) and record.offset + end > self.file.size):
            return "cut off"
        if record in self.corrupt:
            return "its checksum is wrong"
        if tensor in self.orphans:
            return "the rest of its parameter's optimizer state is lost"
        if tensor in self.stranded:
            return "another part of the same tensor is lost"
        return "zeroed" if tensor in self.holes and self.holes[tensor].is_certain else None

    def lost_names(self) -> list[str]:
        return [name for name, tensor in self.tensors.items() if self.why_lost(tensor)]


def extent_of(tensor: LazyTensor) -> tuple[Record, int, int]:
    """The record of a tensor from a file, and the first and last-plus-one byte that the tensor uses of it."""
    if isinstance(tensor, SavedTensor):
        first = tensor.offset * tensor.dtype.itemsize
        return tensor.storage.record, first, first + span(tensor.shape, tensor.strides) * tensor.dtype.itemsize
    if isinstance(tensor, Stored):
        return tensor.record, 0, tensor.nbytes
    raise TypeError(f"{tensor!r} is not from a file")


def survey_file(file: SourceFile, *, quick: bool = False, advance: Advance | None = None) -> Survey:
    """Examine a file, with `quick` not its data. Raises when not even the names of the tensors can be had."""
    kind = detect_format(file)
    survey = {"safetensors": _safetensors, "torch-zip": _zip, "torch-legacy": _legacy}[kind](file, quick)
    if not quick:
        _read_data(survey, advance)
    if not survey.is_sound:
        incomplete = [parts.values() for parts in survey.wrappers.values() if any(map(survey.why_lost, parts.values()))]
        survey.stranded = {part for parts in incomplete for part in parts if not survey.why_lost(part)}
        broken = {owner for name in survey.lost_names() if (owner := _optimizer_entry(name))}
        survey.orphans = {tensor for name, tensor in survey.tensors.items() if _optimizer_entry(name) in broken}
    return survey


def _optimizer_entry(name: str) -> str | None:
    match = re.fullmatch(r"((?:.*[._])?state\.\d+)\.\w+(\._local_tensor)?", name)
    return match[1] if match else None


def _safetensors(file: SourceFile, quick: bool) -> Survey:
    saved = read_safetensors_header(file)
    tensors: TensorMap = dict(saved.tensors)
    survey = Survey(file, "safetensors", tensors, tensors, list(saved.tensors.values()), saved.metadata)
    return replace(survey, trailing_bytes=max(0, file.size - saved.end))


def _from_torch(saved: TorchFile, kind: Format) -> Survey:
    in_storages = {storage.record for storage in saved.storages}
    others = [Stored(record, UINT8, (record.nbytes,)) for record in saved.records if record not in in_storages]
    survey = Survey(saved.file, kind, saved.tree, {}, [*saved.storages, *others], saved=saved)
    _name_tensors(survey)
    names = [stored.record.name.partition("/")[2] for stored in others]
    if unknown := [name for name in names if not _KNOWN_RECORDS.fullmatch(name)]:
        survey.unchecked.append(f"{saved.file.path} has records that no tensor uses: {listed(unknown, 3)}.")
    return survey


def _name_tensors(survey: Survey) -> None:
    path = survey.file.path
    try:
        found = flatten(survey.tree, path)
    except UnsupportedError as error:
        for name, tensor in tensors_within(survey.tree, ""):
            add_under_free_name(survey.tensors, name, tensor)
        survey.unchecked.append(f"{error.message} Its tensors were checked, but their names may not be torch's.")
        return
    survey.tensors, survey.wrappers = found.tensors, found.parts
    for inner in (*found.parts.values(), found.attached):
        for name, tensor in inner.items():
            add_under_free_name(survey.tensors, name, tensor)
    for kind in sorted(set(found.unreadable.values()) - PLAIN_VALUE_KINDS):
        names = listed((name for name, its_kind in found.unreadable.items() if its_kind == kind), 3)
        problem = "which have a shape but no data" if kind == META else "whose values ckpt cannot work out"
        survey.unchecked.append(f"{path} holds {kind} tensors, {problem}: {names}.")
    if found.arrays:
        survey.unchecked.append(f"{path} holds numpy arrays that were not searched for NaN: {listed(found.arrays, 3)}.")


def _zip(file: SourceFile, quick: bool) -> Survey:
    try:
        saved = read_zip(file)
        survey = _from_torch(saved, "torch-zip")
    except DamagedError as error:
        try:
            walked = walk_zip(file)
        except DamagedError as hopeless:
            raise DamagedError(error.code, hopeless.message, hopeless.fix, file.path) from error
        return replace(_from_torch(walked.saved, "torch-zip"), lost_directory=True, absent=walked.absent)
    if (directory := saved.directory) is not None:
        survey.trailing_bytes = max(0, file.size - directory.end)
        survey.lost_directory = not is_sound(directory, quick=quick)
    return survey


def _legacy(file: SourceFile, quick: bool) -> Survey:
    saved = read_legacy_layout(file)
    survey = _from_torch(saved, "torch-legacy")
    for storage in with_counts_fetched(saved.stored[-1:] if quick and file.is_remote else saved.stored):
        start = storage.record.offset
        if start <= file.size and int.from_bytes(file.read(start - 8, 8), "little") != storage.numel:
            survey.corrupt.add(storage.record)
    return survey


def _read_data(survey: Survey, advance: Advance | None) -> None:
    present = (_present_part(survey, stored) for stored in survey.contents if stored.record not in survey.absent)
    result = scan(present, advance)
    survey.corrupt |= result.corrupt
    survey.non_finite = result.non_finite - result.corrupt
    without_crc = {
        name: tensor
        for name, tensor in survey.tensors.items()
        if extent_of(tensor)[0].crc is None and tensor.numel and not survey.why_lost(tensor)
    }
    holes = set()
    for name, tensor in without_crc.items():
        record, first, end = extent_of(tensor)
        runs = result.zero_runs.get(record, []) if end - first == tensor.nbytes else []
        if hole := find_hole(name, tensor, record, first, runs):
            holes.add(_whole_run(survey.file, hole))
    blank = [name for name, tensor in without_crc.items() if extent_of(tensor)[0] not in result.has_data]
    survey.blank = [name for name in blank if is_never_all_zeros(name, without_crc[name])]
    if len(blank) == len(survey.tensors) and len(survey.blank) > 1:
        holes = {Hole(min(extent_of(t)[0].data_offset() for t in without_crc.values()), survey.file.size, True)}
    for hole in sorted(holes, key=lambda hole: hole.is_certain):
        inside = [name for name, tensor in without_crc.items() if _overlaps(tensor, hole)]
        # No training zeroes part of one matrix and all of its neighbour.
        verdict = replace(hole, is_certain=hole.is_certain or bool(set(inside) & set(survey.blank)))
        survey.holes |= {without_crc[name]: verdict for name in inside}
    survey.blank = [name for name in survey.blank if without_crc[name] not in survey.holes]


def _present_part(survey: Survey, stored: Stored) -> Stored:
    if survey.is_whole(stored.record):
        return stored
    count = max(0, survey.file.size - stored.record.offset) // stored.dtype.itemsize
    return Stored(stored.record, stored.dtype, (count,))


def _overlaps(tensor: LazyTensor, hole: Hole) -> bool:
    """By more than the zero bytes that a neighbouring value can have of its own."""
    record, first, end = extent_of(tensor)
    return record.data_offset() + first < hole.end - 4 and hole.start + 4 < record.data_offset() + end


def _whole_run(file: SourceFile, hole: Hole) -> Hole:
    start, end, step = hole.start, hole.end, 1 << 20
    while start:
        before = file.read(max(0, start - step), min(start, step))
        start -= len(before) - len(kept := before.rstrip(b"\0"))
        if kept:
            break
    while end < file.size:
        after = file.read(end, min(file.size - end, step))
        end += len(after) - len(kept := after.lstrip(b"\0"))
        if kept:
            break
    return Hole(start, end, hole.is_certain)
