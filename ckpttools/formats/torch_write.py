"""The layout of a torch zip file: uncompressed records, aligned so that `mmap=True` works, with true CRCs."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckpttools.formats.pickle_write import pickle_tree
from ckpttools.formats.zip_read import LOCAL_HEADER, LOCAL_SIGNATURE
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.writer import FilePlan, Placement

_ALIGNMENT = 64
_IN_ZIP64 = 0xFFFFFFFF
_ZIP64_VERSION = 45
_FIRST_DOS_DATE = 0x21


@dataclass(frozen=True, slots=True)
class _Entry:
    """Every entry has zip64 fields, so that files above 4 GiB take the same path as the ones in the tests."""

    name: bytes
    header_offset: int
    nbytes: int

    @property
    def data_offset(self) -> int:
        unpadded = self.header_offset + LOCAL_HEADER.size + len(self.name) + 20 + 4
        return unpadded + -unpadded % _ALIGNMENT

    def local_header(self, crc: int) -> bytes:
        extra_length = self.data_offset - self.header_offset - LOCAL_HEADER.size - len(self.name)
        extra = struct.pack("<HHQQ2sH", 1, 16, self.nbytes, self.nbytes, b"FB", extra_length - 24)
        header = LOCAL_HEADER.pack(LOCAL_SIGNATURE, *self._common_fields(crc), extra_length)
        return header + self.name + extra.ljust(extra_length, b"Z")

    def directory_entry(self, crc: int) -> bytes:
        extra = struct.pack("<HHQQQ", 1, 24, self.nbytes, self.nbytes, self.header_offset)
        fields = (_ZIP64_VERSION, *self._common_fields(crc), len(extra), 0, 0, 0, 0, _IN_ZIP64)
        return struct.pack("<4sHHHHHHIIIHHHHHII", b"PK\x01\x02", *fields) + self.name + extra

    def _common_fields(self, crc: int) -> tuple[int, ...]:
        return _ZIP64_VERSION, 0, 0, 0, _FIRST_DOS_DATE, crc, _IN_ZIP64, _IN_ZIP64, len(self.name)


def plan_torch_file(tree: Any, *, keep_views: bool = False) -> FilePlan:
    """Names that hold the same lazy tensor come back sharing memory. See `pickle_tree` for `keep_views`."""
    pickled, storages = pickle_tree(tree, keep_views=keep_views)
    # No `.format_version` record: it would tell torch to compute offsets from its own layout.
    small = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    sizes = {name: len(data) for name, data in small.items()}
    sizes |= {f"data/{key}": storage.nbytes for key, storage in enumerate(storages)}
    entries, directory_offset = [], 0
    for name, nbytes in sizes.items():
        entries.append(_Entry(f"archive/{name}".encode(), directory_offset, nbytes))
        directory_offset = entries[-1].data_offset + nbytes

    def frames(storage_crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        crcs = [*map(crc32, small.values()), *storage_crcs]
        for entry, crc in zip(entries, crcs, strict=True):
            yield entry.header_offset, entry.local_header(crc)
        for entry, data in zip(entries, small.values(), strict=False):
            yield entry.data_offset, data
        yield directory_offset, _directory(entries, crcs, directory_offset)

    names = _names_of_tensors(tree)
    placements = [
        Placement(names.get(storage, entry.name.decode()), storage, entry.data_offset)
        for storage, entry in zip(storages, entries[len(small) :], strict=True)
    ]
    nbytes = directory_offset + len(_directory(entries, [0] * len(entries), directory_offset))
    return FilePlan(nbytes, placements, frames, needs_crcs=True)


def _names_of_tensors(tree: Any) -> dict[LazyTensor, str]:
    items = reversed(tree.items()) if isinstance(tree, dict) else ()
    return {value: str(name) for name, value in items if isinstance(value, LazyTensor)}


def _directory(entries: Sequence[_Entry], crcs: Sequence[int], offset: int) -> bytes:
    listing = b"".join(entry.directory_entry(crc) for entry, crc in zip(entries, crcs, strict=True))
    count, versions = len(entries), (_ZIP64_VERSION, _ZIP64_VERSION)
    end64 = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, *versions, 0, 0, count, count, len(listing), offset)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + len(listing), 1)
    capped = (min(count, 0xFFFF), min(count, 0xFFFF), min(len(listing), _IN_ZIP64), min(offset, _IN_ZIP64))
    return listing + end64 + locator + struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, *capped, 0)
