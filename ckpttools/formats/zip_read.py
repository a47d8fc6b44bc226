"""The records of a zip file, with positions and CRCs, so that they can be read in pieces."""

from __future__ import annotations

import struct
import tempfile
import threading
import weakref
import zipfile
from pathlib import Path

from zlib_ng import zlib_ng

from ckpttools.errors import OutputError, UnsupportedError, damaged
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile

LOCAL_SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
_INFLATE_STEP_BYTES = 1 << 20


class ZipRecord(Record):
    """`offset` is that of its header, which is read only when needed: most records of a shard never are."""

    __slots__ = ("_data_offset",)

    def __init__(self, file: SourceFile, entry: zipfile.ZipInfo) -> None:
        # torch writes a CRC of 0 when told to compute none.
        super().__init__(file, entry.filename, entry.header_offset, entry.file_size, entry.CRC or None)
        self._data_offset = 0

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


class _DeflatedRecord(ZipRecord):
    """From a file that was unzipped and zipped again. Deflate has no random access, so it is unpacked once."""

    __slots__ = ("_compressed_bytes", "_scratch", "_unpacked_at")

    def __init__(self, file: SourceFile, entry: zipfile.ZipInfo, scratch: _Scratch) -> None:
        super().__init__(file, entry)
        self._compressed_bytes = entry.compress_size
        self._scratch = scratch
        self._unpacked_at: int | None = None

    def read_into(self, start: int, out: memoryview) -> None:
        with self._scratch.lock:
            if self._unpacked_at is None:
                self._unpacked_at = self._unpack()
            self._scratch.file.seek(self._unpacked_at + start)
            self._scratch.file.readinto(out)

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


def read_directory(file: SourceFile) -> dict[str, ZipRecord]:
    try:
        with zipfile.ZipFile(file.stream()) as archive:
            entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, OverflowError, struct.error) as error:
        problem = "has no readable zip directory at its end: it is truncated, or its end was overwritten"
        raise damaged(file.path, problem, "truncated") from error
    scratch = _Scratch() if any(entry.compress_type == zipfile.ZIP_DEFLATED for entry in entries) else None
    records: dict[str, ZipRecord] = {}
    for entry in entries:
        file.require_range(entry.header_offset, LOCAL_HEADER.size + entry.compress_size, f"record {entry.filename}")
        if entry.filename in records:
            raise damaged(file.path, f"holds two records named {entry.filename}")
        if entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size:
            records[entry.filename] = ZipRecord(file, entry)
        elif entry.compress_type == zipfile.ZIP_DEFLATED and scratch is not None:
            records[entry.filename] = _DeflatedRecord(file, entry, scratch)
        else:
            message = f"{file.path} stores record {entry.filename} in a way that torch cannot read either."
            raise UnsupportedError("unsupported", message, "Use the file as it was saved.", file.path)
    return records
