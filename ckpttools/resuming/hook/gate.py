"""Holding a first launch until the supervisor has looked into its run folder, which may have a history."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

CLOSED, NAMED_RUN = "gate-closed", "named-run"
_POLL_SECONDS = 0.02


def wait_at_gate(folder: str, run: Any) -> None:
    """Name the run folder, and return once the training may use it. Otherwise the supervisor stops the launch."""
    closed, named = os.path.join(folder, CLOSED), os.path.join(folder, NAMED_RUN)
    if run is None or not os.path.exists(closed):
        return
    with suppress(OSError):  # The supervisor then learns the folder from the first save.
        temporary = f"{named}.{os.uname().nodename}.{os.getpid()}"
        with open(temporary, "wb") as file:
            file.write(os.fsencode(os.path.realpath(run)))
        os.replace(temporary, named)
        while True:  # Opening a file, unlike a stat, asks an NFS server. It fails once the gate is open.
            os.close(os.open(closed, os.O_RDONLY))
            time.sleep(_POLL_SECONDS)
