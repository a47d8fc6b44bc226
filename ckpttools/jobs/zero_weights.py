"""A DeepSpeed checkpoint's weights without side files, as DeepSpeed's own script gives them."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttools.jobs.job import Job, running
from ckpttools.jobs.options import output_settings
from ckpttools.layouts import ZERO, ReadOptions
from ckpttools.models.model import Model
from ckpttools.optional import require_package
from ckpttools.output.commit import claimed
from ckpttools.output.model import write_model
from ckpttools.output.settings import names_one_file
from ckpttools.runs.open import choose_weights, read_model
from ckpttools.storage.address import StrPath, path_of
from ckpttools.tensors.dtypes import FLOAT32, all_finite
from ckpttools.tensors.lazy import LazyTensor, Tensors, cast_floats
from ckpttools.tensors.stream import fill_arrays
from ckpttools.tensors.to_torch import empty_like, torch_dtype
from ckpttools.wording import listed

if TYPE_CHECKING:
    import torch

__all__ = ["StrPath", "Unread", "is_tag", "open_weights", "read_weights", "write_weights"]


class Unread:
    """A tensor that is still in its shards."""

    def __init__(self, name: str, tensor: LazyTensor) -> None:
        self.name = name
        self.tensor = tensor
        self.shape = require_package("torch", "Returning tensors").Size(tensor.shape)
        self.dtype = torch_dtype(tensor.dtype)


def open_weights(checkpoint: StrPath, tag: str | None, exclude_frozen: bool) -> tuple[Tensors, list[str]]:
    """Return the weights in fp32, unread, and the warnings."""
    with running(open_weights) as job:
        return cast_floats(_open(job, checkpoint, tag, exclude_frozen).tensors, FLOAT32), job.log.warnings


def read_weights(tensors: Tensors) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Return the tensors in memory, and a warning for each that is not finite."""
    made = {tensor: empty_like(tensor) for tensor in dict.fromkeys(tensors.values())}
    fill_arrays((tensor, array) for tensor, (_, array) in made.items())
    warnings = [f"{n} holds NaN or infinite values." for n, t in tensors.items() if not all_finite(made[t][1], t.dtype)]
    return OrderedDict((name, made[tensor][0]) for name, tensor in tensors.items()), warnings


def write_weights(
    checkpoint: StrPath,
    output: StrPath,
    tag: str | None,
    exclude_frozen: bool,
    *,
    precision: object,
    shard_size: int | str | None,
    safetensors: bool,
    is_one_file: bool = False,
) -> list[str]:
    """Write the weights over any older ones, NaN and all. Returns the warnings."""
    path = path_of(output)
    file_format = "safetensors" if safetensors else None if names_one_file(path) else "torch"
    settings = output_settings({"dtype": precision, "file_format": file_format, "max_shard_size": shard_size})
    settings = replace(settings, overwrite=True, allow_non_finite=True, always_one_file=is_one_file)
    with (
        running(write_weights) as job,
        claimed(path, job.disk, dry_run=False, is_one_file=settings.is_one_file(path)) as destination,
    ):
        written = write_model(_open(job, checkpoint, tag, exclude_frozen), destination, settings, job.log)
        if written.removed:
            job.log.warn(f"Removed older weights from {path}: {listed(written.removed)}.")
        return job.log.warnings


def is_tag(checkpoint: StrPath, name: str) -> bool:
    with running(is_tag) as job:
        status = job.disk.status(path_of(checkpoint) / name)
        return status is not None and status.is_folder


def _open(job: Job, checkpoint: StrPath, tag: str | None, exclude_frozen: bool) -> Model:
    weights = choose_weights(job.open_path(checkpoint), job.log, None if tag is None else str(tag), ZERO)
    return read_model(weights, ReadOptions(exclude_frozen=exclude_frozen), job.log)
