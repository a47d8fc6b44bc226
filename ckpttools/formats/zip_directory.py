"""The directory of a zip file, in a few large reads.

`zipfile` makes an object of each entry and reads each local header apart, which is most of the time that it takes
to open a checkpoint of many ranks.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from ckpttools.errors import damaged
from ckpttools.storage.read_ahead import reading_ahead
from ckpttools.storage.source import SourceFile

LOCAL_SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
STORED, DEFLATED = 0, 8

_LOCAL_FIELDS = struct.Struct("<4s2xHH16xH2x")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHHH2xII")
_END = struct.Struct("<4xHHHHIIH")
_END_SIGNATURE = b"PK\x05\x06"
_END_64 = struct.Struct("<4sQ4xIIQQQQ4sIQI")
"""The zip64 end record and its locator."""
_IN_ZIP64_FIELD = 0xFFFFFFFF
_UTF8_NAME = 0x800
_DOS_FOLDER = 0x10
# The end record is last, but for a comment of up to 64 kB.
_TAIL_BYTES = (1 << 12, (1 << 16) + _END.size + _END_64.size)
# Reading through a gap this short costs less than another read.
_SHORT_GAP_BYTES = 1 << 16
_LONGEST_READ_BYTES = 1 << 22


class Entry(NamedTuple):
    name: str
    offset: int
    """That of the record's local header."""
    nbytes: int
    packed_bytes: int
    crc: int
    method: int
    flags: int
    raw_name: bytes


@dataclass(frozen=True)
class Directory:
    file: SourceFile
    entries: list[Entry]
    end: int
    """Where the archive says that it ends."""
    is_consistent: bool
    """Whether its counts, sizes and attributes agree with each other."""


def read_directory(file: SourceFile) -> Directory:
    try:
        return _read_directory(file)
    except (ValueError, struct.error) as error:
        problem = "has no readable zip directory at its end: it is truncated, or its end was overwritten"
        raise damaged(file.path, problem, "truncated") from error


def is_sound(directory: Directory, *, quick: bool = False) -> bool:
    """Return True if the directory agrees with itself and with the local headers.

    No CRC covers it, and torch refuses flaws in it that do not hinder reading the records. With `quick`, of a remote
    file only the first and the last header are compared, since each costs a request.
    """
    file, entries = directory.file, directory.entries
    groups = _neighbours([entries[0], entries[-1]] if quick and file.is_remote else entries)
    fetched = reading_ahead(groups, lambda near: [(file, *_extent(near))])
    names = [entry.name for entry in directory.entries]
    top = names[0].partition("/")[0] + "/"
    return (
        directory.is_consistent
        and (f"{top}version" in names or f"{top}.data/version" in names)
        and all(name.startswith(top) for name in names)
        and all(_match_headers(file, near) for near in fetched)
    )


def _read_directory(file: SourceFile) -> Directory:
    tail, found = _find_end(file)
    position = file.size - len(tail) + found
    *classic, comment_bytes = _END.unpack_from(tail, found)
    fields, listing_end, zip64 = classic, position, None
    if found >= _END_64.size and (record := _END_64.unpack_from(tail, found - _END_64.size))[8] == b"PK\x06\x07":
        if record[0] != b"PK\x06\x06":
            raise ValueError("the zip64 record is not before its locator")
        fields, listing_end, zip64 = list(record[2:8]), position - _END_64.size, (record[1], *record[9:])
    nbytes, claimed_start = fields[4:]
    if (start := listing_end - nbytes) < 0:
        raise ValueError("the directory starts before the file does")
    # Bytes in front of the archive move all its offsets.
    entries, are_files = _entries(bytes(file.read(start, nbytes)), start - claimed_start)
    wanted = [0, 0, len(entries), len(entries), nbytes, start]
    is_consistent = (
        are_files
        and fields == wanted
        and zip64 in (None, (44, 0, listing_end, 1))
        and all(
            got == want or (want and got in (0xFFFF, _IN_ZIP64_FIELD))
            for got, want in zip(classic, wanted, strict=True)
        )
    )
    return Directory(file, entries, position + _END.size + comment_bytes, is_consistent)


def _find_end(file: SourceFile) -> tuple[bytearray, int]:
    """Return the last bytes of the file, and the place of the end record in them."""
    for most in _TAIL_BYTES:
        tail = file.read(max(0, file.size - most), min(file.size, most))
        found = tail.rfind(_END_SIGNATURE, 0, max(0, len(tail) - _END.size + len(_END_SIGNATURE)))
        if found >= _END_64.size or (found >= 0 and len(tail) == file.size):
            return tail, found
    raise ValueError("there is no end record")


def _entries(listing: bytes, shift: int) -> tuple[list[Entry], bool]:
    """Return the entries, and whether they fill the listing and each is marked as what its name says."""
    entries, at, are_files = [], 0, True
    unpack, new = _ENTRY.unpack_from, tuple.__new__
    while at < len(listing):
        signature, flags, method, crc, packed, nbytes, name_bytes, extra, comment, volume, attributes, offset = unpack(
            listing, at
        )
        if signature != b"PK\x01\x02":
            raise ValueError("an entry has no signature")
        name_end = at + _ENTRY.size + name_bytes
        raw_name = listing[at + _ENTRY.size : name_end]
        name = raw_name.decode() if flags & _UTF8_NAME else raw_name.decode("cp437")
        if extra:
            nbytes, packed, offset = _widened([nbytes, packed, offset], listing[name_end : name_end + extra])
        if volume or (attributes & _DOS_FOLDER and not name.endswith("/")):
            are_files = False
        entries.append(new(Entry, (name, offset + shift, nbytes, packed, crc, method, flags, raw_name)))
        at = name_end + extra + comment
    return entries, are_files and at == len(listing)


def _widened(values: list[int], extra: bytes) -> list[int]:
    """Replace each value that did not fit 32 bits with the next one of the zip64 field."""
    while len(extra) >= 4:
        kind, nbytes = struct.unpack_from("<HH", extra)
        if 4 + nbytes > len(extra):
            raise ValueError("an extra field is cut short")
        if kind == 1:
            wide = list(struct.unpack_from(f"<{values.count(_IN_ZIP64_FIELD)}Q", extra[4 : 4 + nbytes]))
            return [wide.pop(0) if value == _IN_ZIP64_FIELD else value for value in values]
        extra = extra[4 + nbytes :]
    return values


def _neighbours(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Yield the entries in groups whose local headers one read can fetch."""
    group: list[Entry] = []
    first = last = 0
    for entry in sorted(entries, key=attrgetter("offset")):
        offset = entry.offset
        if not group:
            first = offset
        elif offset - last > _SHORT_GAP_BYTES or offset - first > _LONGEST_READ_BYTES:
            yield group
            group, first = [], offset
        group.append(entry)
        last = offset
    yield group


def _extent(entries: list[Entry]) -> tuple[int, int]:
    """Return the start and the length of the bytes that hold the entries' headers."""
    return entries[0].offset, entries[-1].offset + LOCAL_HEADER.size + len(entries[-1].raw_name) - entries[0].offset


def _match_headers(file: SourceFile, entries: list[Entry]) -> bool:
    start, nbytes = _extent(entries)
    if start < 0 or start + nbytes > file.size:
        return False
    data, unpack, size = file.read(start, nbytes), _LOCAL_FIELDS.unpack_from, LOCAL_HEADER.size
    for _, offset, _, _, _, method, flags, raw_name in entries:
        at = offset - start
        if unpack(data, at) != (LOCAL_SIGNATURE, flags, method, len(raw_name)) or not data.startswith(
            raw_name, at + size
        ):
            return False
    return True
