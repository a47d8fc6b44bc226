"""`ckpt inspect`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ckpttools.jobs.job import running
from ckpttools.layouts import ReadOptions
from ckpttools.models.parts import flattened
from ckpttools.models.quantised.dequantise import note_stored_form
from ckpttools.runs.open import choose_weights, read_model
from ckpttools.storage.address import StrPath
from ckpttools.storage.stores.request import HubOptions
from ckpttools.tensors.lazy import tied_groups
from ckpttools.tensors.many_files import read_each


@dataclass(frozen=True)
class TensorInfo:
    """One tensor of an inspection."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Inspection:
    """What a checkpoint holds."""

    path: Path
    kind: str
    """The layout, such as zero, dcp, verl, model, adapter or pipeline, or the format of one file."""
    details: dict[str, object]
    """What this kind records, such as a ZeRO checkpoint's step, stage and world_size."""
    files: dict[str, int]
    """The size of each in bytes, by name."""
    element_count: int
    """Tied tensors count once, here and in `tensor_bytes`."""
    tensor_bytes: int
    tensors: list[TensorInfo]
    tied: list[list[str]]
    """The groups of names that hold one tensor."""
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
    """Say what a checkpoint is and list its tensors. Of their data, only what names or places them is read.

    Args:
        path: Anything that `convert` reads. A Hub model is read by range, and not downloaded.
        tag: Which DeepSpeed save to read, in place of the one that `latest` names.
        key: The one entry to read of a torch file or an FSDP checkpoint.
        revision: The branch, tag or commit of a Hub id.
        cache_dir: Where Hub downloads are kept.
        token: The Hub access token, in place of HF_TOKEN or the saved login.
    """
    with running(inspect, HubOptions(revision, cache_dir, token)) as job:
        weights = choose_weights(job.open(path, by_range=True), job.log, tag)
        whole = read_model(weights, ReadOptions(key, trust_shards=True), job.log)
        names = {file: f"{name}/{file.name}" for name, part in whole.parts.items() for file in part.origin.files}
        model = flattened(whole)
        if len({file.name for file in whole.origin.files}) < len(whole.origin.files):
            names |= {file: f"{file.parent.name}/{file.name}" for file in whole.origin.files}
        note_stored_form(model, "lists", job.log)
        statuses = read_each(model.origin.files, weights.folder.catalog.known_status)
    distinct = set(model.tensors.values())
    return Inspection(
        model.path,
        model.origin.kind,
        dict(model.origin.details),
        {
            names.get(file, file.name): status.size
            for file, status in zip(model.origin.files, statuses, strict=True)
            if status
        },
        sum(tensor.numel for tensor in distinct),
        sum(tensor.nbytes for tensor in distinct),
        [TensorInfo(name, t.dtype.name, t.shape, t.nbytes) for name, t in model.tensors.items()],
        tied_groups(model.tensors),
        job.log.notes,
        job.log.warnings,
    )
