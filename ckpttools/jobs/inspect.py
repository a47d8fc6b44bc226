"""`ckpt inspect`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttools.layouts.open import open_checkpoint
from ckpttools.storage.hub import HubOptions, StrPath
from ckpttools.storage.source import logging_retries
from ckpttools.tensors.lazy import tied_groups


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Inspection:
    path: Path
    kind: str
    details: dict[str, object]
    """What this kind records, such as a ZeRO checkpoint's step, stage and world_size."""
    files: dict[str, int]
    """The size of each in bytes, by name."""
    element_count: int
    """Tied tensors count once, here and in `tensor_bytes`."""
    tensor_bytes: int
    tensors: list[TensorInfo]
    tied: list[list[str]]
    notes: list[str]
    warnings: list[str]


def inspect(
    path: StrPath,
    *,
    tag: str | None = None,
    key: str | None = None,
    revision: str | None = None,
    cache_dir: StrPath | None = None,
    token: str | None = None,
) -> Inspection:
    """Say what a checkpoint is and list its tensors, from metadata alone."""
    with logging_retries() as retries:
        found = open_checkpoint(path, HubOptions(revision, cache_dir, token), tag=tag, key=key, trust_shards=True)
    sizes = {}
    for file in found.files:
        with suppress(OSError):
            sizes[file.name] = file.stat().st_size
    distinct = set(found.tensors.values())
    return Inspection(
        found.path,
        found.kind,
        found.details,
        sizes,
        sum(tensor.numel for tensor in distinct),
        sum(tensor.nbytes for tensor in distinct),
        [TensorInfo(name, t.dtype.name, t.shape, t.nbytes) for name, t in found.tensors.items()],
        tied_groups(found.tensors),
        found.notes,
        found.all_warnings + retries.warnings(),
    )
