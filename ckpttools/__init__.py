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
    from ckpttools.formats.salvage import TensorOutcome
    from ckpttools.formats.tree import Global, Inert
    from ckpttools.health.report import CheckpointReport, Finding, RunReport
    from ckpttools.jobs.average import average
    from ckpttools.jobs.convert import convert
    from ckpttools.jobs.diff import Comparison, TensorDifference, diff
    from ckpttools.jobs.doctor import doctor
    from ckpttools.jobs.inspect import Inspection, TensorInfo, inspect
    from ckpttools.jobs.load import load
    from ckpttools.jobs.merge_lora import merge_lora
    from ckpttools.jobs.options import WriteOptions
    from ckpttools.jobs.repair import RepairResult, repair
    from ckpttools.jobs.reshard import ReshardResult, reshard
    from ckpttools.jobs.resize_embeddings import resize_embeddings
    from ckpttools.jobs.resume import resume
    from ckpttools.jobs.run import run
    from ckpttools.jobs.writing import WriteResult
    from ckpttools.jobs.zero_to_fp32 import zero_to_fp32
    from ckpttools.resuming.changes import Changes
    from ckpttools.resuming.result import Attempt, TrainingResult

__all__ = [
    "Attempt",
    "Changes",
    "CheckpointReport",
    "CkptError",
    "Comparison",
    "DamagedError",
    "Finding",
    "Global",
    "Inert",
    "Inspection",
    "MismatchError",
    "NotFoundError",
    "OutputError",
    "RepairResult",
    "ReshardResult",
    "RunReport",
    "StorageError",
    "TensorDifference",
    "TensorInfo",
    "TensorOutcome",
    "TrainingResult",
    "UnsupportedError",
    "UsageError",
    "WriteOptions",
    "WriteResult",
    "__version__",
    "average",
    "convert",
    "diff",
    "doctor",
    "inspect",
    "load",
    "merge_lora",
    "repair",
    "reshard",
    "resize_embeddings",
    "resume",
    "run",
    "zero_to_fp32",
]

# Imported on first use, so that `ckpt --help` does not wait for numpy.
_EXPORTS_BY_MODULE = {
    "formats.tree": ("Global", "Inert"),
    "health.report": ("CheckpointReport", "Finding", "RunReport"),
    "jobs.average": ("average",),
    "jobs.convert": ("convert",),
    "formats.salvage": ("TensorOutcome",),
    "jobs.diff": ("Comparison", "TensorDifference", "diff"),
    "jobs.merge_lora": ("merge_lora",),
    "jobs.resume": ("resume",),
    "jobs.run": ("run",),
    "resuming.changes": ("Changes",),
    "resuming.result": ("Attempt", "TrainingResult"),
    "jobs.reshard": ("ReshardResult", "reshard"),
    "jobs.repair": ("RepairResult", "repair"),
    "jobs.resize_embeddings": ("resize_embeddings",),
    "jobs.doctor": ("doctor",),
    "jobs.inspect": ("Inspection", "TensorInfo", "inspect"),
    "jobs.load": ("load",),
    "jobs.options": ("WriteOptions",),
    "jobs.writing": ("WriteResult",),
    "jobs.zero_to_fp32": ("zero_to_fp32",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(f"ckpttools.{module}"), name)
        raise AttributeError(f"module 'ckpttools' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
