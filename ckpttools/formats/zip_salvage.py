"""Finding the records of a torch zip that has lost its directory, by walking forward from the start.

torch's local headers hold no sizes. The pickle comes first and gives every storage's size, and a descriptor after
each record gives its CRC.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

from ckpttools.errors import DamagedError
from ckpttools.formats.limits import MAX_PICKLE_BYTES
from ckpttools.formats.torch_pickle import TorchUnpickler
from ckpttools.formats.torch_read import TorchFile, pickle_too_large
from ckpttools.formats.unpickle import PickleCutError, PickleError
from ckpttools.formats.zip_directory import LOCAL_HEADER, LOCAL_SIGNATURE
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile

_DESCRIPTOR = struct.Struct("<4sII")
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_SIZES_FOLLOW = 0x8
_SEARCH_BYTES = 1 << 20


@dataclass(frozen=True)
class _Header:
    name: str
    data_offset: int
    crc: int | None
    """None when a descriptor holds it."""


@dataclass
class WalkedZip:
    saved: TorchFile
    """A storage that the file cuts short has no CRC."""
    absent: set[Record] = field(default_factory=set)
    """No sound header and descriptor were found for these."""


def walk_zip(file: SourceFile) -> WalkedZip:
    first = _header_at(file, 0)
    if first is None or first.name.partition("/")[2] != "data.pkl":
        raise _hopeless(file, "its first record is not the list of its tensors")
    top = first.name.partition("/")[0]
    unpickler, tree, nbytes = _read_pickle(file, first.data_offset, top)
    listing = Record(file, first.name, first.data_offset, nbytes)
    _take_crc(listing, first)
    try:
        listing.read_verified()
    except DamagedError:
        raise _hopeless(file, "the list of its tensors is itself damaged", "crc_mismatch") from None
    storages = list(unpickler.storages.values())
    unplaced = {storage.record.name: storage.record for storage in storages if storage.nbytes}
    absent, position = set(), listing.offset + nbytes
    # Data is skipped by its size, never searched, unless a header is lost: "PK" occurs in it by chance.
    while unplaced and (found := _next_signature(file, position)) is not None:
        header = _header_at(file, found)
        record = unplaced.pop(header.name, None) if header else None
        position = found + len(LOCAL_SIGNATURE)
        if header and record:
            record.offset = header.data_offset
            if _take_crc(record, header):
                position = record.offset + record.nbytes
            else:
                absent.add(record)
    saved = TorchFile(file, tree, storages + unpickler.inline_storages, [storage.record for storage in storages], top)
    return WalkedZip(saved, absent | set(unplaced.values()))


def _read_pickle(file: SourceFile, offset: int, top: str) -> tuple[TorchUnpickler, object, int]:
    nbytes = 1 << 18
    while True:
        unpickler = TorchUnpickler(lambda key, size: Record(file, f"{top}/data/{key}", 0, size), file)
        try:
            return unpickler, *unpickler.load(bytes(file.read(offset, min(nbytes, file.size - offset))))
        except PickleCutError as error:
            if offset + error.needed > file.size:
                raise _hopeless(file, "it ends inside the list of its tensors", "truncated") from None
            if error.needed > MAX_PICKLE_BYTES:
                raise pickle_too_large(file) from None
            nbytes = max(4 * nbytes, error.needed + (1 << 18))
        except PickleError:
            raise _hopeless(file, "the list of its tensors is itself damaged") from None


def _header_at(file: SourceFile, offset: int) -> _Header | None:
    if offset + LOCAL_HEADER.size > file.size:
        return None
    signature, _, flags, method, _, _, crc, _, _, name_length, extra_length = LOCAL_HEADER.unpack(
        file.read(offset, LOCAL_HEADER.size)
    )
    data_offset = offset + LOCAL_HEADER.size + name_length + extra_length
    if signature != LOCAL_SIGNATURE or method or data_offset > file.size:
        return None
    name = file.read(offset + LOCAL_HEADER.size, name_length).decode(errors="replace")
    return _Header(name, data_offset, None if flags & _SIZES_FOLLOW else crc)


def _take_crc(record: Record, header: _Header) -> bool:
    """False if the bytes after the record show that it is not where it seems to be, or was overwritten."""
    end, file = record.offset + record.nbytes, record.file
    if header.crc is not None:
        record.crc = header.crc or None if end <= file.size else None
    elif end + _DESCRIPTOR.size <= file.size:
        signature, crc, size = _DESCRIPTOR.unpack(file.read(end, _DESCRIPTOR.size))
        record.crc = crc or None
        return bool(signature == _DESCRIPTOR_SIGNATURE and size == record.nbytes & 0xFFFFFFFF)
    return True


def _next_signature(file: SourceFile, position: int) -> int | None:
    nbytes = 256
    while position + len(LOCAL_SIGNATURE) <= file.size:
        data = file.read(position, min(nbytes, file.size - position))
        if (index := data.find(LOCAL_SIGNATURE)) >= 0:
            return position + index
        position += max(1, len(data) - len(LOCAL_SIGNATURE) + 1)
        nbytes = _SEARCH_BYTES
    return None


def _hopeless(file: SourceFile, why: str, code: str = "corrupt") -> DamagedError:
    message = f"{file.path} is damaged, and nothing in it can be named: {why}."
    return DamagedError(code, message, "Copy it again.", file.path)
