"""The layout of one output file, as data for the writer.

No byte of a file depends on a later one, so it can be written from front to back, each byte once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.dtypes import UINT8
from ckpttools.tensors.lazy import LazyTensor, Stored

CRC_BYTES = 4


@dataclass(frozen=True, slots=True)
class Placement:
    """A tensor's place in the file."""

    name: str
    tensor: LazyTensor
    offset: int
    """A multiple of the element size."""

    @property
    def end(self) -> int:
        return self.offset + self.tensor.nbytes


@dataclass(frozen=True, slots=True)
class Frame:
    """Bytes that are known before any tensor is read, such as a header."""

    offset: int
    data: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


@dataclass(frozen=True, slots=True)
class CrcField:
    """Four bytes of a frame that take the little-endian CRC-32 of a placement earlier in the file."""

    offset: int
    placement: int
    """An index into the plan's placements."""

    @property
    def end(self) -> int:
        return self.offset + CRC_BYTES


@dataclass(frozen=True)
class FilePlan:
    """What a file holds. Each sequence is in order of offset, and bytes in no placement and no frame are zero."""

    nbytes: int
    placements: Sequence[Placement]
    frames: Sequence[Frame] = ()
    crc_fields: Sequence[CrcField] = ()

    def __post_init__(self) -> None:
        if any(field.offset < self.placements[field.placement].end for field in self.crc_fields):
            raise ValueError("a CRC must follow the data that it sums")


def plan_copy(file: SourceFile) -> FilePlan:
    whole = Stored(Record(file, file.path.name, 0, file.size), UINT8, (file.size,))
    return FilePlan(file.size, [Placement(file.path.name, whole, 0)])


def plan_bytes(data: bytes) -> FilePlan:
    return FilePlan(len(data), [], [Frame(0, data)])
