"""The records of a zip file, with positions and CRCs, so that they can be read in pieces."""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from zlib_ng import zlib_ng

from ckpttools.errors import OutputError, damaged
from ckpttools.formats.zip_directory import DEFLATED, LOCAL_HEADER, STORED, Directory, Entry
from ckpttools.formats.zip_directory import LOCAL_SIGNATURE as LOCAL_SIGNATURE
from ckpttools.storage.read_ahead import Span
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile

_INFLATE_STEP_BYTES = 1 << 20
# torch pads a header so that the data is aligned.
_USUAL_PADDING_BYTES = 128


class ZipRecord(Record):
    """`offset` is that of its header, which is read only when needed: most records of a shard never are."""

    __slots__ = ("__weakref__", "_data_offset")

    def __init__(self, file: SourceFile, name: str, offset: int, nbytes: int, crc: int, data_offset: int = 0) -> None:
        # torch writes a CRC of 0 when told to compute none.
        super().__init__(file, name, offset, nbytes, crc or None)
        self._data_offset = data_offset

    def data_offset(self) -> int:
        if not self._data_offset:
            header = self.file.read(self.offset, LOCAL_HEADER.size)
            signature, *_, name_length, extra_length = LOCAL_HEADER.unpack(header)
            if signature != LOCAL_SIGNATURE:
                raise damaged(self.file.path, f"is damaged at byte {self.offset:,}, the header of record {self.name}")
            self._data_offset = self.offset + LOCAL_HEADER.size + name_length + extra_length
        return self._data_offset

    def read_into(self, start: int, out: memoryview) -> None:
        self.file.read_into((self._data_offset or self.data_offset()) + start, out)

    def spans(self, start: int, nbytes: int) -> Iterator[Span]:
        if self._data_offset:
            yield self.file, self._data_offset + start, nbytes
        else:
            yield self.file, self.offset, LOCAL_HEADER.size
            yield self.file, self.offset + start, LOCAL_HEADER.size + len(self.name) + _USUAL_PADDING_BYTES + nbytes


class _DeflatedRecord(ZipRecord):
    """From a file that was unzipped and zipped again. Deflate has no random access, so it is unpacked once."""

    __slots__ = ("_compressed_bytes", "_scratch", "_unpacked_at")

    def __init__(self, file: SourceFile, entry: Entry, scratch: _Scratch) -> None:
        super().__init__(file, entry.name, entry.offset, entry.nbytes, entry.crc)
        self._compressed_bytes = entry.packed_bytes
        self._scratch = scratch
        self._unpacked_at: int | None = None

    def read_into(self, start: int, out: memoryview) -> None:
        with self._scratch.lock:
            if self._unpacked_at is None:
                self._unpacked_at = self._unpack()
            self._scratch.file.seek(self._unpacked_at + start)
            self._scratch.file.readinto(out)

    def spans(self, start: int, nbytes: int) -> Iterator[Span]:
        yield from ()

    def _unpack(self) -> int:
        target = self._scratch.file
        begin, left = target.seek(0, 2), self.nbytes
        inflater = zlib_ng.decompressobj(-15)
        try:
            for done in range(0, self._compressed_bytes, _INFLATE_STEP_BYTES):
                count = min(_INFLATE_STEP_BYTES, self._compressed_bytes - done)
                packed = bytes(self.file.read(self.data_offset() + done, count))
                while left and (data := inflater.decompress(packed, min(left, _INFLATE_STEP_BYTES))):
                    left -= target.write(data)
                    packed = inflater.unconsumed_tail
        except zlib_ng.error as error:  # type: ignore[misc]
            raise damaged(self.file.path, f"is damaged: record {self.name} cannot be decompressed") from error
        except OSError as error:
            message = f"{self.file.path} is compressed, and unpacking it to {tempfile.gettempdir()} failed: {error}."
            raise OutputError(
                "no_space", message, "Set TMPDIR to a larger disk.", Path(tempfile.gettempdir())
            ) from error
        if left:
            raise damaged(self.file.path, f"is damaged: record {self.name} is shorter than it says")
        return begin


class _Scratch:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


def records_in(directory: Directory) -> dict[str, ZipRecord]:
    file, entries = directory.file, directory.entries
    scratch = _Scratch() if any(entry.method == DEFLATED for entry in entries) else None
    records: dict[str, ZipRecord] = {}
    for entry in entries:
        name = entry.name
        if name.endswith("/"):
            continue
        if not 0 <= entry.offset <= file.size - LOCAL_HEADER.size - entry.packed_bytes:
            file.require_range(entry.offset, LOCAL_HEADER.size + entry.packed_bytes, f"record {name}")
        if name in records:
            raise damaged(file.path, f"holds two records named {name}")
        if entry.method == STORED and entry.packed_bytes == entry.nbytes:
            records[name] = ZipRecord(file, name, entry.offset, entry.nbytes, entry.crc)
        elif entry.method == DEFLATED and scratch is not None:
            records[name] = _DeflatedRecord(file, entry, scratch)
        else:
            raise damaged(file.path, f"stores record {name} in a way that torch neither writes nor reads")
    return records
