"""Choosing between the compiled kernel's instruction sets and numpy.

Callers use `compiled` only where `path` is not None, and keep a numpy version of the same work beside each call.
"""

from __future__ import annotations

import os

_INTERFACE = 1

try:
    import ckpttools.tensors._kernel as compiled
except ImportError:
    PATHS: tuple[str, ...] = ()
else:
    PATHS = compiled.paths() if compiled.INTERFACE == _INTERFACE else ()

__all__ = ["PATHS", "choose", "compiled", "describe", "path"]


def choose(name: str) -> int | None:
    """Return the index of the named path, or None for numpy. Any other name gives the fastest that there is."""
    if name == "numpy" or not PATHS:
        return None
    return PATHS.index(name) if name in PATHS else len(PATHS) - 1


path = choose(os.environ.get("CKPT_KERNEL", "").strip().lower())


def describe() -> str:
    if path is not None:
        return f"compiled, {PATHS[path]}"
    if PATHS:
        return "numpy, as CKPT_KERNEL asks"
    return "numpy (the faster C kernel is not built; reinstall with a C compiler and Python's headers)"
