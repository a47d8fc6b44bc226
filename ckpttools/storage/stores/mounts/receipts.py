"""Notes of what a job wrote, by which its files are told from those that somebody has put in their place."""

from __future__ import annotations

import hashlib
import json
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from ckpttools.storage.stores.mounts.files import put, status_of

RECEIPTS = "receipts"
EDGE_BYTES = 4096
_BLOCK_BYTES = 4 << 20


class Found(Enum):
    """What lies under one of a job's names."""

    NOTHING = auto()
    CUT_SHORT = auto()
    WHOLE = auto()
    FOREIGN = auto()


@dataclass(frozen=True)
class Receipt:
    head: str
    """The file's first bytes, in hexadecimal."""
    tail: str = ""
    crc: int | None = None
    """None until the last bytes are about to be written."""

    def store(self, root: Path, name: str) -> None:
        put(_path(root, name, "begun" if self.crc is None else "ended"), json.dumps(asdict(self)).encode())


def read_receipt(root: Path, name: str) -> Receipt | None:
    for state in ("ended", "begun"):
        with suppress(FileNotFoundError, ValueError, TypeError):  # A kill can cut a receipt short too.
            return Receipt(**json.loads(_path(root, name, state).read_bytes()))
    return None


def identify(path: Path, nbytes: int, receipt: Receipt | None, *, reads_all: bool) -> Found:
    """Say whose file `path` is. Two trainings of one model can differ in the middle alone, which `reads_all` finds."""
    if (status := status_of(path)) is None:
        return Found.NOTHING
    if not stat.S_ISREG(status.st_mode) or status.st_size > nbytes:
        return Found.FOREIGN
    if status.st_size == 0:
        return Found.CUT_SHORT if nbytes else Found.WHOLE
    if receipt is None:
        return Found.FOREIGN
    with open(path, "rb") as file:
        if not receipt.head.startswith(file.read(len(receipt.head) // 2).hex()):
            return Found.FOREIGN
        if status.st_size < nbytes:
            return Found.CUT_SHORT
        file.seek(nbytes - len(receipt.tail) // 2)
        if receipt.crc is None or file.read().hex() != receipt.tail:
            return Found.FOREIGN
    return Found.FOREIGN if reads_all and _crc_of(path) != receipt.crc else Found.WHOLE


def blocks_of(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _BLOCK_BYTES), b"")


def _crc_of(path: Path) -> int:
    crc = 0
    for block in blocks_of(path):
        crc = crc32(block, crc)
    return crc


def _path(root: Path, name: str, state: str) -> Path:
    return root / RECEIPTS / f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:32]}-{state}"
