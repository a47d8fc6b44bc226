"""The layout of a torch zip file: uncompressed records, aligned so that `mmap=True` works, with true CRCs."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckpttools.formats.pickle_write import pickle_tree
from ckpttools.formats.plan import CrcField, FilePlan, Frame, Placement
from ckpttools.formats.zip_directory import LOCAL_HEADER, LOCAL_SIGNATURE
from ckpttools.tensors.lazy import LazyTensor

_ALIGNMENT = 64
_IN_ZIP64 = 0xFFFFFFFF
_ZIP64_VERSION = 45
_FIRST_DOS_DATE = 0x21
_HAS_DESCRIPTOR = 0x8
_DESCRIPTOR = struct.Struct("<4sIQQ")
_CRC_IN_DESCRIPTOR = 4
_CRC_IN_DIRECTORY_ENTRY = 16


@dataclass(frozen=True, slots=True)
class _Entry:
    """One record: a header, the data, and a descriptor that holds the CRC, as torch writes them.

    Every entry has zip64 fields, so that files above 4 GiB take the same path as small ones.
    """

    name: bytes
    header_offset: int
    nbytes: int

    @property
    def data_offset(self) -> int:
        unpadded = self.header_offset + LOCAL_HEADER.size + len(self.name) + 20 + 4
        return unpadded + -unpadded % _ALIGNMENT

    @property
    def descriptor_offset(self) -> int:
        return self.data_offset + self.nbytes

    def local_header(self) -> bytes:
        extra_length = self.data_offset - self.header_offset - LOCAL_HEADER.size - len(self.name)
        extra = struct.pack("<HHQQ2sH", 1, 16, 0, 0, b"FB", extra_length - 24)
        header = LOCAL_HEADER.pack(LOCAL_SIGNATURE, *self._common_fields(0), extra_length)
        return header + self.name + extra.ljust(extra_length, b"Z")

    def descriptor(self, crc: int) -> bytes:
        return _DESCRIPTOR.pack(b"PK\x07\x08", crc, self.nbytes, self.nbytes)

    def directory_entry(self, crc: int) -> bytes:
        extra = struct.pack("<HHQQQ", 1, 24, self.nbytes, self.nbytes, self.header_offset)
        fields = (_ZIP64_VERSION, *self._common_fields(crc), len(extra), 0, 0, 0, 0, _IN_ZIP64)
        return struct.pack("<4sHHHHHHIIIHHHHHII", b"PK\x01\x02", *fields) + self.name + extra

    def _common_fields(self, crc: int) -> tuple[int, ...]:
        return _ZIP64_VERSION, _HAS_DESCRIPTOR, 0, 0, _FIRST_DOS_DATE, crc, _IN_ZIP64, _IN_ZIP64, len(self.name)


def plan_torch_file(tree: Any, *, keep_views: bool = False) -> FilePlan:
    """Lay out a tree as `torch.save` would. Names that hold the same lazy tensor come back sharing memory.

    See `pickle_tree` for `keep_views`.
    """
    pickled, storages = pickle_tree(tree, keep_views=keep_views)
    # No `.format_version` record: it would tell torch to compute offsets from its own layout.
    records: dict[str, bytes | LazyTensor] = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    records |= {f"data/{key}": storage for key, storage in enumerate(storages)}
    names = _names_of_tensors(tree)
    placements: list[Placement] = []
    frames, in_descriptors, in_listing = [], [], []
    listing, offset = bytearray(), 0
    for name, content in records.items():
        entry = _Entry(
            f"archive/{name}".encode(), offset, len(content) if isinstance(content, bytes) else content.nbytes
        )
        frames.append(Frame(offset, entry.local_header()))
        if isinstance(content, bytes):
            crc = crc32(content)
            frames.append(Frame(entry.data_offset, content))
        else:
            crc = 0
            in_descriptors.append(CrcField(entry.descriptor_offset + _CRC_IN_DESCRIPTOR, len(placements)))
            in_listing.append(len(listing) + _CRC_IN_DIRECTORY_ENTRY)
            placements.append(Placement(names.get(content, entry.name.decode()), content, entry.data_offset))
        frames.append(Frame(entry.descriptor_offset, entry.descriptor(crc)))
        listing += entry.directory_entry(crc)
        offset = frames[-1].end
    frames.append(Frame(offset, bytes(listing) + _end_records(len(records), offset, len(listing))))
    in_directory = [CrcField(offset + within, index) for index, within in enumerate(in_listing)]
    return FilePlan(frames[-1].end, placements, frames, in_descriptors + in_directory)


def _names_of_tensors(tree: Any) -> dict[LazyTensor, str]:
    items = reversed(tree.items()) if isinstance(tree, dict) else ()
    return {value: str(name) for name, value in items if isinstance(value, LazyTensor)}


def _end_records(count: int, offset: int, nbytes: int) -> bytes:
    """Return what follows a directory of `count` entries and `nbytes` bytes that starts at `offset`."""
    versions = (_ZIP64_VERSION, _ZIP64_VERSION)
    end64 = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, *versions, 0, 0, count, count, nbytes, offset)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + nbytes, 1)
    capped = (min(count, 0xFFFF), min(count, 0xFFFF), min(nbytes, _IN_ZIP64), min(offset, _IN_ZIP64))
    return end64 + locator + struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, *capped, 0)
