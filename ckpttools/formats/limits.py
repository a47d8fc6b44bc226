"""The largest files that ckpt reads. A file past a limit is unsupported, never damaged."""

from __future__ import annotations

from pathlib import Path

from ckpttools.errors import UnsupportedError

MAX_NESTING = 100
MAX_RANK = 32
MAX_TENSORS = 5_000_000
# In older releases of torch, the whole data of a tensor from a TPU lay inside the pickle.
MAX_PICKLE_BYTES = 4 << 30


def over_limit(path: Path | None, limit: str) -> UnsupportedError:
    """Return the error for a file that exceeds `limit`, such as "32 dimensions in a tensor"."""
    message = f"{path or 'The file'} exceeds ckpt's limit of {limit}. That is no sign of damage."
    return UnsupportedError("limit", message, "Load it with torch, and save the part that you need.", path)
