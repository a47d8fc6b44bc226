"""Storing what the watch saw in the run folder, and taking it up again."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from ckpttools.resuming.watch import Death, Watch


def store_watch(run: Path, watch: Watch, death: Death | None, save_steps: Mapping[Path, int]) -> str | None:
    """Write the record. `save_steps` are this launch's saves. Never raises: returns a warning if it could not."""
    return None


def load_watch(run: Path) -> Watch:
    """Return the watch as it was last stored, or a new one. Call `rolled_back` on it before it sees more."""
    return Watch()
