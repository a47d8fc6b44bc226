"""The steps of saves that record none: their optimizer's count, or a note that runs/file_saves.py reads too."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from itertools import islice
from typing import Any

COUNTED_STEPS = ("_ckpt", "steps-v1")
"""Beside the saves, a line for each: a digest of its end, and its step. The digest lasts through a rename or a copy."""
_END_BYTES = 65536


def updates_made(state: Any) -> int:
    """By the `state` of an optimizer, or 0 for one that keeps no count, such as SGD."""
    with suppress(AttributeError, TypeError, ValueError, RuntimeError):  # A file can hold anything under these names.
        return max(int(part.get("step", 0)) for part in islice(state.values(), 4))
    return 0


def note_step(save: str, step: int) -> None:
    with suppress(OSError):  # The save is then ordered by its epoch.
        line = f"{_digest(save)} {step}\n"
        os.makedirs(os.path.dirname(_notes_beside(save)), exist_ok=True)
        with open(_notes_beside(save), "a", encoding="ascii") as notes:
            notes.write(line)


def counted_step(save: str) -> int | None:
    with suppress(OSError, ValueError), open(_notes_beside(save), encoding="ascii") as notes:
        steps = dict(line.split() for line in notes if len(line.split()) == 2 and line.endswith("\n"))
        return int(steps.get(_digest(save), ""))
    return None


def _notes_beside(save: str) -> str:
    return os.path.join(os.path.dirname(save), *COUNTED_STEPS)


def _digest(save: str) -> str:
    with open(save, "rb") as file:
        file.seek(max(os.path.getsize(save) - _END_BYTES, 0))
        return hashlib.sha256(file.read()).hexdigest()[:16]
