"""The functions of DeepSpeed's `zero_to_fp32.py`, with their signatures and defaults.

A script moves over by changing one import. As there, only weights are written, older weights in the output folder
are replaced, and NaN is let through, though with a warning. Damaged or mismatched shards raise `CkptError`.
"""

from __future__ import annotations

import os
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ckpttools.errors import UsageError
from ckpttools.jobs.options import OutputSettings, check_options, names_one_file
from ckpttools.jobs.write_model import write_model
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.model_folder import MODEL_FILES, weight_files
from ckpttools.layouts.side_files import SideFiles
from ckpttools.layouts.zero.locate import locate_tag
from ckpttools.layouts.zero.read import read_zero
from ckpttools.optional import require_package
from ckpttools.storage.hub import StrPath, existing_path, local_path
from ckpttools.storage.source import logging_retries
from ckpttools.tensors.dtypes import FLOAT32, all_finite
from ckpttools.tensors.lazy import LazyTensor, cast_floats
from ckpttools.tensors.stream import fill_arrays
from ckpttools.tensors.to_torch import empty_like, torch_dtype
from ckpttools.wording import listed

if TYPE_CHECKING:
    import torch

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "convert_zero_checkpoint_to_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]

_Model = TypeVar("_Model", bound="torch.nn.Module")


class _Unread:
    """A value of a lazy state dict: `.contiguous()` reads it."""

    def __init__(self, name: str, tensor: LazyTensor) -> None:
        self._name = name
        self._tensor = tensor
        self.shape = require_package("torch", "Returning tensors").Size(tensor.shape)
        self.dtype = torch_dtype(tensor.dtype)

    def contiguous(self) -> torch.Tensor:
        return _read({self._name: self._tensor})[self._name]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: StrPath, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """The consolidated state dict. With `lazy_mode`, each value becomes a tensor on `.contiguous()`."""
    checkpoint = _open(checkpoint_dir, tag, exclude_frozen_parameters)
    _warn(checkpoint.all_warnings)
    tensors = cast_floats(checkpoint.tensors, FLOAT32)
    if lazy_mode:
        return OrderedDict((name, _Unread(name, tensor)) for name, tensor in tensors.items())
    return _read(tensors)


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath,
    dtype: object = "float32",
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write `pytorch_model.bin` or its shards into `output_dir`, or one file if that is named like one."""
    output = local_path(output_dir)
    settings = _settings(output, dtype, max_shard_size, safe_serialization)
    _convert(checkpoint_dir, tag, exclude_frozen_parameters, output, settings)


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath | None = None,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    *,
    output_file: StrPath | None = None,
) -> None:
    """The same in fp32. Calls written before DeepSpeed 0.15.3, `(checkpoint_dir, output_file, tag)`, work too."""
    output = output_dir if output_file is None else output_file
    if output is None or (output_file is not None and output_dir is not None):
        raise UsageError("Exactly one output is needed.", "Pass `output_dir` or `output_file`.")
    is_tag = isinstance(max_shard_size, str) and os.path.isdir(local_path(checkpoint_dir) / max_shard_size)
    if tag is None and is_tag:
        tag, max_shard_size = str(max_shard_size), None
        exclude_frozen_parameters, safe_serialization = exclude_frozen_parameters or safe_serialization, False
    settings = _settings(local_path(output), "float32", max_shard_size, safe_serialization)
    settings = replace(settings, always_one_file=output_file is not None)
    _convert(checkpoint_dir, tag, exclude_frozen_parameters, local_path(output), settings)


def load_state_dict_from_zero_checkpoint(model: _Model, checkpoint_dir: StrPath, tag: str | None = None) -> _Model:
    """Move `model` to the CPU, load the fp32 weights into it with `strict=False`, and return it."""
    state_dict = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model = model.cpu()
    unexpected = model.load_state_dict(state_dict, strict=False).unexpected_keys
    if unexpected:
        _warn([f"The model has no place for {len(unexpected)} of {len(state_dict)} tensors, such as {unexpected[0]}."])
    return model


def _settings(output: Path, dtype: object, max_shard_size: int | str | None, safetensors: bool) -> OutputSettings:
    file_format = "safetensors" if safetensors else None if names_one_file(output) else "torch"
    settings = check_options({"dtype": dtype, "file_format": file_format, "max_shard_size": max_shard_size})
    return replace(settings, overwrite=True, allow_non_finite=True)


def _convert(source: StrPath, tag: str | None, exclude_frozen: bool, output: Path, settings: OutputSettings) -> None:
    old = weight_files(os.listdir(output), MODEL_FILES) if output.is_dir() else []
    with logging_retries() as retries:
        result = write_model(_open(source, tag, exclude_frozen), SideFiles(), output, settings, retries)
    removed = [name for name in old if name not in result.files]
    _warn(result.warnings + ([f"Removed older weights from {output}: {listed(removed)}."] if removed else []))


def _open(checkpoint_dir: StrPath, tag: str | None, exclude_frozen: bool) -> Checkpoint:
    located = locate_tag(existing_path(checkpoint_dir), None if tag is None else str(tag))
    return read_zero(located, exclude_frozen=exclude_frozen)


def _read(tensors: dict[str, LazyTensor]) -> dict[str, torch.Tensor]:
    made = {tensor: empty_like(tensor) for tensor in dict.fromkeys(tensors.values())}
    fill_arrays((tensor, array) for tensor, (_, array) in made.items())
    _warn(f"{name} holds NaN or infinite values." for name, t in tensors.items() if not all_finite(made[t][1], t.dtype))
    return OrderedDict((name, made[tensor][0]) for name, tensor in tensors.items())


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)
