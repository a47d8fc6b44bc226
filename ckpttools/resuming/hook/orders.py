"""What the supervisor tells the ranks while they run: lines added to one file, which ranks on any node can read."""

from __future__ import annotations

import os
from contextlib import suppress

from .settings import ORDERS_FILE


class Orders:
    """A line is `signal NUMBER`, `stop`, `stacks`, `alone`, `sound STEP`, or `ending sound` or `ending doubtful`."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, ORDERS_FILE)
        self._bytes_read = 0

    def new(self) -> list[tuple[str, str]]:
        data = b""
        # Opened anew each time, which is what makes a network file system look for changes.
        with suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._bytes_read)
            data = file.read()
        whole_lines = data[: data.rfind(b"\n") + 1]
        self._bytes_read += len(whole_lines)
        return [line.partition(" ")[::2] for line in whole_lines.decode(errors="replace").splitlines()]


def last_order(folder: str, word: str) -> str | None:
    return dict(Orders(folder).new()).get(word)
