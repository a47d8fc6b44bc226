"""The small torch files that lie back to back in a `.distcp` file, one for each chunk of a tensor."""

from __future__ import annotations

import math
import threading
import weakref
from dataclasses import dataclass

from ckpttools.errors import DamagedError, damaged
from ckpttools.formats.torch_read import TorchFile, read_zip
from ckpttools.formats.tree import SavedTensor
from ckpttools.formats.zip_directory import LOCAL_SIGNATURE
from ckpttools.formats.zip_read import ZipRecord
from ckpttools.layouts.dcp.safetensors_chunks import read_pieces
from ckpttools.layouts.pieces import Pieces, PieceTable
from ckpttools.storage.source import FileSection, SourceFile
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import LazyTensor, Shape, Stored

LONGEST_FRAME_BYTES = 1 << 12
_MOST_FRAMES = 4096
_CRC_BYTES = 4


class Archives:
    """Opens chunks, and keeps none that is plain: there may be millions. Safe to use from many threads."""

    def __init__(self) -> None:
        self._frames: dict[tuple[DType, Shape, int], _Frame] = {}
        # A record must be one object for as long as a ledger sums its CRC.
        self._records: weakref.WeakValueDictionary[tuple[SourceFile, int, int], ZipRecord] = (
            weakref.WeakValueDictionary()
        )
        self._parsed: dict[tuple[SourceFile, int, int], SavedTensor] = {}
        self._lock = threading.Lock()
        self._table = PieceTable()
        self._safetensors: dict[tuple[SourceFile, int], Pieces] = {}

    def open(self, file: SourceFile, start: int, nbytes: int, dtype: DType, shape: Shape, name: str) -> LazyTensor:
        """Return the tensor that is saved in those bytes of the file. `name` is that of the whole tensor."""
        if nbytes == math.prod(shape) * dtype.itemsize:  # A torch file would be longer.
            return self._in_safetensors(file, start, dtype, shape, name)
        place, kind = (file, start, nbytes), (dtype, shape, nbytes)
        if (parsed := self._parsed.get(place)) is not None and (parsed.dtype, parsed.shape) == (dtype, shape):
            return parsed
        section, frame = FileSection(file, start, nbytes), self._frames.get(kind)
        if frame is not None and (record := self._records.get(place) or frame.record_in(section)) is not None:
            with self._lock:
                record = self._records.setdefault(place, record)
            if record.nbytes == frame.data_bytes:
                return Stored(record, dtype, shape)
        saved = read_zip(section) if section.head(len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE else None
        if saved is None or not isinstance(saved.tree, SavedTensor) or (saved.tree.dtype, saved.tree.shape) != kind[:2]:
            raise _misplaced(file, start, name)
        if frame is None and len(self._frames) < _MOST_FRAMES and (frame := _frame_of(saved)) is not None:
            self._frames[kind] = frame
            return self.open(file, start, nbytes, dtype, shape, name)
        return self._parsed.setdefault(place, saved.tree)

    def safetensors_at(self, file: SourceFile, start: int) -> Pieces:
        """Return the chunks of the one safetensors file that follows whatever is no tensor."""
        if (file, start) not in self._safetensors:
            self._safetensors[file, start] = read_pieces(FileSection(file, start, file.size - start), self._table)
        return self._safetensors[file, start]

    def _in_safetensors(self, file: SourceFile, start: int, dtype: DType, shape: Shape, name: str) -> LazyTensor:
        form = (pieces := self.safetensors_at(file, start)).form(name)
        if form is None or (form.dtype, form.box.sizes) != (dtype, shape):
            raise _misplaced(file, start, name)
        return pieces.tensor(name)


def _misplaced(file: SourceFile, start: int, name: str) -> DamagedError:
    problem = f"does not hold a part of {name!r} at byte {start:,}, where .metadata puts it"
    return damaged(file.path, f"{problem}: it is damaged, or from another save")


@dataclass(frozen=True)
class _Frame:
    """The bytes around the data of a chunk that has been parsed. Other chunks of its dtype and shape repeat them."""

    head: bytes
    data_bytes: int
    tail: int
    """The bytes after the data, as one number, with zeros where chunks differ."""
    mask: int
    crc_places: tuple[int, ...]
    record_name: str
    header_offset: int

    def record_in(self, section: FileSection) -> ZipRecord | None:
        """Return the data's record, or None unless the section has this frame."""
        if section.read(0, len(self.head)) != self.head:
            return None
        end = len(self.head) + self.data_bytes
        tail = bytes(section.read(end, section.size - end))
        crcs = {tail[place : place + _CRC_BYTES] for place in self.crc_places}
        if int.from_bytes(tail, "little") & self.mask != self.tail or len(crcs) > 1:
            return None
        crc = int.from_bytes(crcs.pop(), "little")
        return ZipRecord(section, self.record_name, self.header_offset, self.data_bytes, crc, len(self.head))


def _frame_of(saved: TorchFile) -> _Frame | None:
    tensor, section = saved.tree, saved.file
    record = tensor.storage.record
    is_plain = type(record) is ZipRecord and tensor.is_contiguous and tensor.nbytes == record.nbytes
    if not is_plain or not record.crc or section.size - record.nbytes > LONGEST_FRAME_BYTES:
        return None
    end = record.data_offset() + record.nbytes
    if end > section.size:
        return None
    tail = bytes(section.read(end, section.size - end))
    mask = bytearray(b"\xff" * len(tail))
    # The CRC follows the data and stands in the directory. The id is made from all CRCs, and has one of its own.
    crc_places = _blank(mask, tail, record.crc.to_bytes(_CRC_BYTES, "little"))
    for other in saved.records:
        if other.name.endswith("/serialization_id") and other.crc:
            _blank(mask, tail, bytes(section.read(other.data_offset(), other.nbytes)))
            _blank(mask, tail, other.crc.to_bytes(_CRC_BYTES, "little"))
    if len(crc_places) != 2:
        return None
    kept = int.from_bytes(mask, "little")
    head = bytes(section.read(0, record.data_offset()))
    return _Frame(
        head, record.nbytes, int.from_bytes(tail, "little") & kept, kept, crc_places, record.name, record.offset
    )


def _blank(mask: bytearray, tail: bytes, value: bytes) -> tuple[int, ...]:
    """Clear the mask wherever the tail holds `value`, and return those places."""
    places = tuple(place for place in range(len(tail)) if tail.startswith(value, place))
    for place in places:
        mask[place : place + len(value)] = bytes(len(value))
    return places
