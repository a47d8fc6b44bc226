"""What a job is about to do to its destination, stored first so that whoever finds it can finish or undo it."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from ckpttools.storage.store import completes_folder
from ckpttools.storage.stores.mounts.files import Upload, names_in, put, status_of
from ckpttools.storage.stores.mounts.receipts import Found, blocks_of, identify, read_receipt
from ckpttools.storage.stores.mounts.share import in_commit_order

JOURNAL = "journal.json"
_VERSION = 1
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)


@dataclass(frozen=True)
class Entries:
    """The journal's fields. Names are relative to the output folder, or to the folder of an output of one file."""

    is_one_file: bool
    sizes: dict[str, int]
    replacing: dict[str, list[int]]
    """The size and the time of each old file. With any, all new files are whole in `new/` and the way is forward."""
    new_folders: list[str]
    other_weights: list[str]
    """Those that lay in the output folder before."""


class Journal:
    def __init__(self, root: Path, destination: Path, entries: Entries) -> None:
        self.root = root
        self.entries = entries
        self.folder = destination.parent if entries.is_one_file else destination

    @classmethod
    def plan(
        cls, root: Path, destination: Path, sizes: Mapping[str, int], replacing: Iterable[str], *, is_one_file: bool
    ) -> Journal:
        folder = destination.parent if is_one_file else destination
        old = {name: version for name in replacing if (version := _version(folder / name))}
        parents = sorted({str(parent) for name in sizes for parent in Path(name).parents})
        new_folders = [parent for parent in parents if not status_of(folder / parent)]
        weights = [] if is_one_file else _weights_in(folder)
        return cls(root, destination, Entries(is_one_file, dict(sizes), old, new_folders, weights))

    @classmethod
    def read(cls, root: Path, destination: Path) -> Journal | None:
        """Return None if the writer had not yet touched the destination. Raises `ValueError` for a strange journal."""
        try:
            fields = json.loads((root / JOURNAL).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        try:
            if fields.pop("version") != _VERSION:
                raise ValueError("another release of ckpt wrote it")
            entries = Entries(**fields)
            names = [Path(name) for name in (*entries.sizes, *entries.replacing, *entries.new_folders)]
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError("its journal is damaged") from error
        if any(name.is_absolute() or ".." in name.parts for name in names):
            raise ValueError("its journal names files outside the output")
        return cls(root, destination, entries)

    def store(self) -> None:
        put(self.root / JOURNAL, json.dumps({"version": _VERSION, **asdict(self.entries)}).encode())

    def has_all_files(self) -> bool:
        return not wrong_sizes(self.folder, self.entries.sizes)

    def survey(self, *, reads_all: bool) -> dict[str, Found]:
        """Say what lies under each name that the job writes or removes, and which weights are new to the folder.

        Old files that are as they were are left out.
        """
        entries, found = self.entries, {}
        for name in {*entries.sizes, *entries.replacing}:
            path, was_moved = self.folder / name, name in entries.sizes and not status_of(self.root / "new" / name)
            if name in entries.replacing and not was_moved and _version(path) == entries.replacing[name]:
                continue
            receipt = read_receipt(self.root, name)
            found[name] = identify(path, entries.sizes.get(name, -1), receipt, reads_all=reads_all)
        known = {*entries.sizes, *entries.other_weights}
        weights = [] if entries.is_one_file else _weights_in(self.folder)
        return found | {name: Found.FOREIGN for name in weights if name not in known}

    def can_finish(self, found: Mapping[str, Found]) -> bool:
        missing = {name: size for name, size in self.entries.sizes.items() if found.get(name) is not Found.WHOLE}
        return Found.FOREIGN not in found.values() and not wrong_sizes(self.root / "new", missing)

    def finish(self, found: Mapping[str, Found]) -> None:
        """Remove the old files, and then bring in those of the new ones that are not there yet."""
        self.remove([name for name in self.entries.replacing if name not in found])
        self.remove([name for name in found if found[name] is Found.CUT_SHORT])
        for name in in_commit_order(self.entries.sizes):
            if found.get(name) is not Found.WHOLE:
                self._bring_in(name)

    def undo(self, found: Mapping[str, Found]) -> None:
        self.remove([name for name in found if found[name] in (Found.CUT_SHORT, Found.WHOLE)])
        for name in sorted(self.entries.new_folders, key=lambda name: -len(Path(name).parts)):
            with suppress(OSError):
                (self.folder / name).rmdir()

    def remove(self, names: Iterable[str]) -> None:
        for name in sorted(names, key=completes_folder, reverse=True):
            (self.folder / name).unlink(missing_ok=True)

    def _bring_in(self, name: str) -> None:
        source, target = self.root / "new" / name, self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            receipt = read_receipt(self.root, name)
            _copy(source, target, receipt.crc if receipt else None)


def wrong_sizes(folder: Path, sizes: Mapping[str, int]) -> list[str]:
    return [name for name, size in sizes.items() if not (status := status_of(folder / name)) or status.st_size != size]


def _copy(source: Path, target: Path, expected_crc: int | None) -> None:
    """Copy a file, whose last block goes only once all has been read back right."""
    upload, crc, last = Upload(target), 0, b""
    try:
        for block in blocks_of(source):
            upload.append(last)
            crc, last = crc32(block, crc), block
        if crc != expected_crc:
            raise OSError(errno.EIO, f"{source} does not read back as it was written")
        upload.append(last)
        upload.finish()
    finally:
        upload.abandon()


def _version(path: Path) -> list[int] | None:
    return [status.st_size, status.st_mtime_ns] if (status := status_of(path)) else None


def _weights_in(folder: Path) -> list[str]:
    return sorted(name for name in names_in(folder) if any(completes_folder(name)))
