"""Torch files that repeat another file's pickle, and so need not be parsed.

Under ZeRO-3 every rank saves a model file that lists all parameters. These differ only in their tensors' bytes,
and in the name of the GPU.
"""

from __future__ import annotations

import threading
import weakref
from array import array
from contextlib import suppress

from ckpttools.errors import DamagedError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.torch_read import TorchFile
from ckpttools.formats.tree import SavedTensor, Storage
from ckpttools.formats.zip_directory import LOCAL_HEADER, LOCAL_SIGNATURE, STORED, Directory, is_sound, read_directory
from ckpttools.formats.zip_read import ZipRecord
from ckpttools.storage.source import SourceFile

# One for each GPU of a node, and one for rank 0, which alone lists the tied parameters.
_MOST_ORIGINALS = 17


class Twins:
    """The files that have been parsed so far. Safe to use from many threads."""

    def __init__(self) -> None:
        self._originals: list[_Original] = []
        self._parsing: dict[int, threading.Lock] = {}

    def add(self, saved: TorchFile) -> None:
        """Remember a parsed file, so that its twins are recognised."""
        directory = saved.directory
        if directory is not None and (form := _form(directory)) and len(saved.stored) == len(saved.storages):
            original = _Original(saved, form, _record(directory, 0).read_verified(), directory)
            self._originals = [original, *self._originals][:_MOST_ORIGINALS]

    def read(self, file: SourceFile) -> TorchFile | Twin:
        """Return a torch file as a twin, or else parse and remember it."""
        if (directory := _directory_of(file)) is None:
            return read_torch_file(file)
        if (twin := self._find(directory)) is not None:
            return twin
        with self._parsing.setdefault(directory.entries[0].crc, threading.Lock()):
            if (twin := self._find(directory)) is None:
                self.add(saved := read_torch_file(file))
                return saved
        return twin

    def has_sound_twin(self, file: SourceFile) -> bool:
        """Return True if the file is a twin, and its directory and headers are sound and end where it does."""
        directory = _directory_of(file) if self._originals else None
        return (
            directory is not None
            and bool(self._original(directory))
            and directory.end == file.size
            and is_sound(directory, quick=True)
        )

    def _find(self, directory: Directory) -> Twin | None:
        original = self._original(directory)
        return None if original is None else Twin(original, directory)

    def _original(self, directory: Directory) -> _Original | None:
        """Return the known file that has the same pickle, and records of the same names and sizes."""
        candidates = [original for original in self._originals if original.pickle_crc == directory.entries[0].crc]
        form = _form(directory) if candidates else None
        for original in (original for original in candidates if original.form == form):
            with suppress(DamagedError):  # Parsing the file says what is wrong with it.
                if _record(directory, 0).read_verified() == original.pickle and _is_little_endian(directory, original):
                    return original
        return None


def _directory_of(file: SourceFile) -> Directory | None:
    with suppress(DamagedError):
        if file.head(len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE and (directory := read_directory(file)).entries:
            return directory
    return None


_Form = tuple[str, tuple[int, ...]]
"""The names of a file's records without their folder, and their sizes."""


class _Original:
    def __init__(self, saved: TorchFile, form: _Form, pickle: bytearray, directory: Directory) -> None:
        self.saved = saved
        self.form = form
        self.pickle = pickle
        self.pickle_crc = directory.entries[0].crc
        self.rows = {entry.name: row for row, entry in enumerate(directory.entries)}


class Twin:
    """A file whose tree is that of `original`, apart from where its tensors lie. It keeps 12 bytes for each."""

    def __init__(self, original: _Original, directory: Directory) -> None:
        self.original = original.saved
        self.file = directory.file
        self.saved_as = directory.entries[0].name.partition("/")[0]
        self._rows = original.rows
        self._offsets = array("q", [entry.offset for entry in directory.entries])
        self._crcs = array("I", [entry.crc for entry in directory.entries])
        # A record must be one object for as long as a ledger sums its CRC.
        self._records: weakref.WeakValueDictionary[int, ZipRecord] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def counterpart(self, tensor: SavedTensor) -> SavedTensor:
        """Return this file's tensor in the place of one of the original's."""
        storage, row = tensor.storage, self._rows[tensor.storage.record.name]
        with self._lock:
            if (record := self._records.get(row)) is None:
                name = f"{self.saved_as}/{storage.record.name.partition('/')[2]}"
                record = ZipRecord(self.file, name, self._offsets[row], storage.nbytes, self._crcs[row])
                self._records[row] = record
        own = Storage(record, storage.dtype, storage.device, storage.saved_class)
        return SavedTensor(own, tensor.dtype, tensor.offset, tensor.shape, tensor.strides)


def _form(directory: Directory) -> _Form | None:
    """Return None unless the file is laid out as torch writes it: uncompressed, in one folder, the pickle first."""
    names, offsets, sizes, packed_sizes, _, methods, *_ = zip(*directory.entries, strict=True)
    top, _, first = names[0].partition("/")
    listing = "\0" + "\0".join(names)
    last = offsets.index(max(offsets))
    is_inside = min(offsets) >= 0 and offsets[last] + LOCAL_HEADER.size + sizes[last] <= directory.file.size
    is_plain = first == "data.pkl" and set(methods) == {STORED} and sizes == packed_sizes and is_inside
    return (
        (listing.replace(f"\0{top}/", "\0/"), sizes) if is_plain and listing.count(f"\0{top}/") == len(names) else None
    )


def _record(directory: Directory, row: int) -> ZipRecord:
    entry = directory.entries[row]
    return ZipRecord(directory.file, entry.name, entry.offset, entry.nbytes, entry.crc)


def _is_little_endian(directory: Directory, original: _Original) -> bool:
    row = original.rows.get(f"{original.saved.saved_as}/byteorder")
    return row is None or _record(directory, row).read_verified() == b"little"
