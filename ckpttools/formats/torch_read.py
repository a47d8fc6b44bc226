"""Reading what `torch.save` wrote, in the zip container or the legacy one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckpttools.errors import CkptError, UnsupportedError, damaged
from ckpttools.formats.limits import MAX_PICKLE_BYTES, over_limit
from ckpttools.formats.torch_pickle import TorchUnpickler
from ckpttools.formats.tree import InlineRecord, Storage
from ckpttools.formats.unpickle import PickleCutError, PickleError
from ckpttools.formats.zip_directory import Directory, read_directory
from ckpttools.formats.zip_read import records_in
from ckpttools.storage.read_ahead import reading_ahead
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile
from ckpttools.wording import format_size

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8


@dataclass(frozen=True)
class TorchFile:
    file: SourceFile
    tree: Any
    """Plain data, `Inert` objects and `SavedTensor`s."""
    storages: list[Storage]
    records: list[Record]
    """Those of the storages, and any others."""
    saved_as: str | None = None
    """The stem of the file's name when it was saved, or `archive`; legacy files do not say."""
    directory: Directory | None = None

    @property
    def stored(self) -> list[Storage]:
        """The storages that lie outside the pickle."""
        return [storage for storage in self.storages if not isinstance(storage.record, InlineRecord)]

    @property
    def has_crcs(self) -> bool:
        # One CRC in four billion is 0 by chance, which reads as none.
        records = [storage.record for storage in self.stored if storage.nbytes]
        return not records or any(record.crc is not None for record in records)


def read_zip(file: SourceFile) -> TorchFile:
    return file.parsed(_parse_zip, lambda saved: len(saved.records))


def _parse_zip(file: SourceFile) -> TorchFile:
    return read_listed(read_directory(file))


def read_listed(directory: Directory) -> TorchFile:
    file, records = directory.file, records_in(directory)
    pickles = [name for name in records if name.endswith("/data.pkl") and name.count("/") == 1]
    if len(pickles) != 1:
        message = f"{file.path} is a zip archive, but not one that torch.save wrote."
        raise UnsupportedError("unknown_format", message, "If a checkpoint is inside, unzip it first.", file.path)
    top = pickles[0].partition("/")[0]
    if f"{top}/constants.pkl" in records:
        message = f"{file.path} is a TorchScript program, not a checkpoint."
        raise UnsupportedError("unsupported", message, "Save `torch.jit.load(path).state_dict()` instead.", file.path)
    byte_order = records.get(f"{top}/byteorder")
    if byte_order is not None and (byte_order.nbytes > 16 or byte_order.read_verified() != b"little"):
        raise _big_endian(file)

    def find_record(key: str, nbytes: int) -> Record:
        record = records.get(f"{top}/data/{key}")
        if record is None or record.nbytes != nbytes:
            raise damaged(file.path, f"is damaged: it has no record data/{key} of {nbytes:,} bytes")
        return record

    if records[pickles[0]].nbytes > MAX_PICKLE_BYTES:
        raise pickle_too_large(file)
    unpickler = TorchUnpickler(find_record, file)
    try:
        tree, _ = unpickler.load(bytes(records[pickles[0]].read_verified()))
    except PickleError as error:
        raise damaged(file.path, f"holds a pickle that cannot be read ({error})") from error
    return TorchFile(
        file, tree, [*unpickler.storages.values(), *unpickler.inline_storages], list(records.values()), top, directory
    )


def read_legacy(file: SourceFile) -> TorchFile:
    saved = read_legacy_layout(file)
    for storage in with_counts_fetched(saved.stored):
        file.require_range(storage.record.offset, storage.nbytes)
        count = file.read(storage.record.offset - _COUNT_BYTES, _COUNT_BYTES)
        if int.from_bytes(count, "little") != storage.numel:
            raise damaged(file.path, f"is damaged at byte {storage.record.offset - _COUNT_BYTES:,}, a storage's size")
    return saved


def with_counts_fetched(storages: list[Storage]) -> Iterator[Storage]:
    """Yield a legacy file's storages, while the count that precedes each is fetched ahead."""
    return reading_ahead(storages, lambda storage: storage.record.spans(-_COUNT_BYTES, _COUNT_BYTES))


def read_legacy_layout(file: SourceFile) -> TorchFile:
    """Where each storage belongs, whether or not the file reaches that far."""
    # Nothing says how long the pickles are, so take more of the file until they fit.
    nbytes = 1 << 18
    while True:
        try:
            return _parse_legacy(file, file.head(nbytes))
        except PickleCutError as error:
            if error.needed > file.size:
                raise damaged(file.path, "is truncated: it ends before its first tensor", "truncated") from error
            if error.needed > MAX_PICKLE_BYTES:
                raise pickle_too_large(file) from error
            nbytes = max(4 * nbytes, error.needed + (1 << 18))
        except PickleError as error:
            raise damaged(file.path, f"holds a pickle that cannot be read ({error})") from error


def _parse_legacy(file: SourceFile, head: bytes) -> TorchFile:
    unpickler = TorchUnpickler(lambda key, nbytes: Record(file, key, 0, nbytes), file)
    values, position = [], 0
    for _ in range(5):
        value, position = unpickler.load(head, position)
        values.append(value)
    _, _, system, tree, keys = values
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise _big_endian(file)
    is_key_list = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not is_key_list or sorted(keys) != sorted(unpickler.storages):
        raise PickleError("its list of storages disagrees with its tensors")
    storages = [unpickler.storages[key] for key in keys]
    for storage in storages:
        storage.record.offset = position + _COUNT_BYTES
        position = storage.record.offset + storage.nbytes
    return TorchFile(file, tree, storages + unpickler.inline_storages, [storage.record for storage in storages])


def _big_endian(file: SourceFile) -> CkptError:
    message = f"{file.path} was saved on a big-endian machine."
    return UnsupportedError("unsupported", message, "Load and save it with torch on a little-endian one.", file.path)


def pickle_too_large(file: SourceFile) -> CkptError:
    return over_limit(file.path, f"{format_size(MAX_PICKLE_BYTES)} outside its tensors")
