"""One process's files on a bucket mount: in the staging folder, or under their final names but not yet whole."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from ckpttools.storage.sink import Sink
from ckpttools.storage.store import completes_folder
from ckpttools.storage.stores.mounts.claim import require_held
from ckpttools.storage.stores.mounts.files import Upload, status_of
from ckpttools.storage.stores.mounts.receipts import EDGE_BYTES, Receipt

# A file that waits for the commit stays in memory up to this size. A larger one stays open, without its last bytes.
_SMALL_BYTES = 256 << 10
_SHARD_NUMBER = re.compile(r"\d+(?=-of-\d)|(?<=rank_)\d+|(?<=layer_)\d+|(?<=expert_)\d+|\d+_\d+(?=\.distcp$)")


@dataclass(frozen=True)
class MountTicket:
    root: Path
    """The staging folder."""
    paths: Mapping[str, Path]
    """Where each file is written."""
    waiting: frozenset[str] = frozenset()
    """The files that must not be whole before the commit. If there are any, all paths are the final ones."""


def waiting_files(sizes: Mapping[str, int]) -> frozenset[str]:
    """Return all names but those of numbered shards, and the last shard of each set, without which none loads."""
    return frozenset({_SHARD_NUMBER.sub("#", name): name for name in sorted(sizes)}.values())


def shows_early(name: str, nbytes: int, waiting: frozenset[str]) -> bool:
    return name not in waiting or (nbytes > _SMALL_BYTES and not completes_folder(name)[0])


def in_commit_order(sizes: Mapping[str, int]) -> list[str]:
    """Return side files, then weights with the largest last, then what points at the weights."""
    return sorted(sizes, key=lambda name: (completes_folder(name), sizes[name], name))


class MountShare:
    # gcsfuse streams four files at a time, and puts further ones on the local disk. The claim's sign needs one.
    files_at_once = 3

    def __init__(self, ticket: MountTicket) -> None:
        self._ticket = ticket
        self._waiting: dict[str, _MountSink] = {}

    def create(self, name: str, nbytes: int) -> Sink:
        sink = _MountSink(self._ticket, name, nbytes)
        if name in self._ticket.waiting:
            self._waiting[name] = sink
        return sink

    def release(self, is_due: Callable[[str], bool] = lambda _: True) -> None:
        for name in filter(is_due, in_commit_order({name: sink.nbytes for name, sink in self._waiting.items()})):
            self._waiting[name].complete()
            del self._waiting[name]

    def close(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].drop()


class _MountSink:
    """Writes all but a file's last bytes. `complete` adds those, and until then no loader takes the file."""

    in_order = True

    def __init__(self, ticket: MountTicket, name: str, nbytes: int) -> None:
        self.nbytes = nbytes
        self._name = name
        self._root = ticket.root
        self._path = ticket.paths[name]
        self._is_in_place = bool(ticket.waiting)
        self._waits = name in ticket.waiting
        self._early_bytes = max(0, nbytes - EDGE_BYTES) if shows_early(name, nbytes, ticket.waiting) else 0
        self._head = b""
        self._rest = bytearray()
        self._crc = 0
        self._upload: Upload | None = None

    def write_pages(self, offset: int, data: memoryview) -> None:
        self._crc = crc32(data, self._crc)
        if offset == 0:
            self._head = bytes(data[:EDGE_BYTES])
        if count := max(0, min(len(data), self._early_bytes - offset)):
            upload = self._upload or self._begin()
            if offset == 0 and self._is_in_place:
                Receipt(self._head.hex()).store(self._root, self._name)
            upload.append(data[:count])
        self._rest += data[count:]

    def finish(self) -> None:
        if not self._waits:
            self.complete()

    def complete(self) -> None:
        if upload := self._upload:
            require_held(self._root)
        else:
            upload = self._begin()
        receipt = Receipt(self._head.hex(), self._rest[-EDGE_BYTES:].hex(), self._crc)
        if self._is_in_place:
            receipt.store(self._root, self._name)
        upload.append(memoryview(self._rest))
        upload.finish()
        self._upload = None
        if not self._is_in_place:
            receipt.store(self._root, self._name)

    def close(self) -> None:
        if not self._waits:
            self.drop()

    def drop(self) -> None:
        """Remove an unfinished file. The first rank may have cleared up before this one had stopped."""
        upload, self._upload = self._upload, None
        if upload is not None:
            upload.abandon(self._head[:1] if self._is_in_place else b"")
            with suppress(OSError):
                if (status := status_of(self._path)) and status.st_size < self.nbytes:
                    self._path.unlink()

    def _begin(self) -> Upload:
        require_held(self._root)
        self._upload = Upload(self._path)
        return self._upload
