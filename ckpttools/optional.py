"""Dependencies that only some jobs need."""

from __future__ import annotations

import importlib
from types import ModuleType

from ckpttools.errors import CkptError


def require_package(name: str, purpose: str) -> ModuleType:
    """Import a module, or say how to install its package."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        message = f"{purpose} needs {package}, which cannot be imported: {error}."
        raise CkptError("missing_package", message, f"Install it with `pip install {package}`.") from error
