"""Holding a first launch until the supervisor has looked into its run folder, which may have a history."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

CLOSED, NAMED_RUN = "gate-closed", "named-run"
LOADED_RUN = "loaded-run"
_POLL_SECONDS = 0.02


def wait_at_gate(folder: str, run: Any, *, is_output: bool = True) -> None:
    """Name the run folder, and return once the training may use it. Otherwise the supervisor stops the launch.

    A folder that was only loaded from may be another training's. The supervisor then removes the name.
    """
    closed = os.path.join(folder, CLOSED)
    if run is None or not os.path.exists(closed):
        return
    process = f"{os.uname().nodename}.{os.getpid()}"
    named = os.path.join(folder, NAMED_RUN if is_output else f"{LOADED_RUN}.{process}")
    with suppress(OSError):  # The supervisor then learns the folder from the first save.
        temporary = os.path.join(folder, f"naming.{process}")
        with open(temporary, "wb") as file:
            file.write(os.fsencode(os.path.realpath(run)))
        os.replace(temporary, named)
        while True:  # Opening a file, unlike a stat, asks an NFS server. It fails once the gate is open.
            for path in (closed,) if is_output else (closed, named):
                os.close(os.open(path, os.O_RDONLY))
            time.sleep(_POLL_SECONDS)
