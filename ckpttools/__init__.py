"""Turn the checkpoint that a training run left you into one you can use.

The public interface is `__all__` here and in `ckpttools.compat`. The sub-packages are private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ckpttools._version import __version__
from ckpttools.errors import (
    CkptError,
    DamagedError,
    MismatchError,
    NotFoundError,
    OutputError,
    StorageError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from ckpttools.jobs.convert import convert
    from ckpttools.jobs.inspect import Inspection, TensorInfo, inspect
    from ckpttools.jobs.options import WriteOptions
    from ckpttools.jobs.write_model import WriteResult
    from ckpttools.jobs.zero_to_fp32 import zero_to_fp32

__all__ = [
    "CkptError",
    "DamagedError",
    "Inspection",
    "MismatchError",
    "NotFoundError",
    "OutputError",
    "StorageError",
    "TensorInfo",
    "UnsupportedError",
    "UsageError",
    "WriteOptions",
    "WriteResult",
    "__version__",
    "convert",
    "inspect",
    "zero_to_fp32",
]

# Imported on first use, so that `ckpt --help` does not wait for numpy.
_EXPORTS_BY_JOB = {
    "convert": ("convert",),
    "inspect": ("Inspection", "TensorInfo", "inspect"),
    "options": ("WriteOptions",),
    "write_model": ("WriteResult",),
    "zero_to_fp32": ("zero_to_fp32",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for job, names in _EXPORTS_BY_JOB.items():
            if name in names:
                return getattr(importlib.import_module(f"ckpttools.jobs.{job}"), name)
        raise AttributeError(f"module 'ckpttools' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
