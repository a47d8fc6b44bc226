"""Telling whether the process that claimed an output is still alive."""

from __future__ import annotations

import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import OutputError


def busy(destination: Path) -> OutputError:
    message = f"Another ckpt process is writing {destination}."
    return OutputError("output_busy", message, "Wait for it, or choose another output.", destination)


def is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    with suppress(OSError):  # A killed process keeps its number until its parent asks after it.
        return not Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    return True


def this_machine() -> str:
    """Return a word that is equal for processes that see the same process numbers."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
