"""The shared folder in which each ckpt of a job keeps a note of its state, and reads those of the others.

A note carries a count that goes up while its writer lives, so no two clocks are compared. It is overwritten where it
lies, which works on a full disk, and which NFS shows at the next open.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError, OutputError, UsageError
from ckpttools.resuming.journal import cannot_write
from ckpttools.resuming.locks import lock_file
from ckpttools.resuming.nodes.place import Place, meeting_folder, place_among_nodes

POLL_SECONDS = 0.2
_WAIT_VARIABLE, _WAIT_SECONDS = "CKPT_NODE_WAIT_SECONDS", 900
_NOTE_BYTES = 4096
Note = dict[str, Any]


class Meeting:
    def __init__(self, folder: Path, place: Place, lead: int | None) -> None:
        self.folder, self.place, self._lead = folder, place, lead
        self.name = secrets.token_hex(8)
        self.wait_seconds = _wait_seconds()
        self.silence_seconds = self.wait_seconds / 10
        self._note: Note = {"host": socket.gethostname(), "rank": place.rank, "leads": self.is_leader, "beat": 0}
        self._heard: dict[str, tuple[Note, float]] = {}
        self._writing, self._has_left = threading.Lock(), threading.Event()
        self._write()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()

    @property
    def is_leader(self) -> bool:
        return self._lead is not None

    def tell(self, **fields: Any) -> None:
        with self._writing, suppress(OSError):  # The next beat tries again.
            self._note |= fields
            self._write()

    def others(self) -> dict[str, Note]:
        """Return the notes of those that have been heard to live, and have neither left nor fallen silent."""
        now = time.monotonic()
        with suppress(OSError):
            names = {name.removesuffix(".json") for name in os.listdir(self.folder) if name.endswith(".json")}
            self._heard = {name: heard for name, heard in self._heard.items() if name in names}
            for name in names - {self.name}:
                with suppress(OSError, ValueError):  # It is being written.
                    note = json.loads((self.folder / f"{name}.json").read_bytes())
                    if name not in self._heard:
                        self._heard[name] = (note, -math.inf)
                    elif note != self._heard[name][0]:
                        self._heard[name] = (note, now)
        return {name: note for name, (note, when) in self._heard.items() if now - when < self.silence_seconds}

    def nobody_came(self, who: str) -> CkptError:
        return CkptError(
            "node_missing",
            f"{who} within {self.wait_seconds:g} s. The nodes meet in {self.folder}.",
            "Run the same line on every node, with that folder on a file system that they share; the training goes on "
            f"from where it was. {_WAIT_VARIABLE} sets how long ckpt waits.",
            self.folder,
        )

    def leave(self) -> None:
        self._has_left.set()
        self._beating.join()
        with suppress(OSError):
            (self.folder / f"{self.name}.json").unlink()
        if self._lead is not None:
            if not self.others():
                shutil.rmtree(self.folder, ignore_errors=True)
            os.close(self._lead)

    def _beat(self) -> None:
        while not self._has_left.wait(min(0.5, self.silence_seconds / 8)):
            self.tell(beat=self._note["beat"] + 1)

    def _write(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(os.open(self.folder / f"{self.name}.json", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(json.dumps(self._note).encode().ljust(max(_NOTE_BYTES, os.fstat(file.fileno()).st_size)))


def join_meeting(words: Sequence[str], warn: Callable[[str], None]) -> Meeting | None:
    """Return None if this ckpt is alone. Node 0 leads, or where nodes have no numbers, the first to come."""
    if (place := place_among_nodes(words)) is None:
        return None
    _wait_seconds()
    folder = meeting_folder(words, Path.cwd())
    try:
        lead = lock_file(folder / "lead", warn) if not place.rank else None
        if lead is None and place.rank == 0:
            message = "Another ckpt is node 0 of this very command."
            raise OutputError("run_in_use", message, "Stop that one first, or give each node its own rank.", folder)
        return Meeting(folder, place, lead)
    except OSError as error:
        raise cannot_write(folder, error) from error


def _wait_seconds() -> float:
    text = os.environ.get(_WAIT_VARIABLE, str(_WAIT_SECONDS))
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"{_WAIT_VARIABLE} is {text!r}.", "Give a number of seconds above 0.")
