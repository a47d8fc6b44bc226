"""The functions of DeepSpeed's `zero_to_fp32.py`, with their signatures and defaults.

A script moves over by changing one import. As there, only weights are written, older weights in the output folder
are replaced, and NaN is let through, though with a warning. Damaged or mismatched shards raise `CkptError`.
"""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from ckpttools.errors import UsageError
from ckpttools.jobs.zero_weights import StrPath, Unread, is_tag, open_weights, read_weights, write_weights

if TYPE_CHECKING:
    import torch

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "convert_zero_checkpoint_to_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]

_Model = TypeVar("_Model", bound="torch.nn.Module")


class _LazyValue(Unread):
    def contiguous(self) -> torch.Tensor:
        """Read the tensor."""
        tensors, remarks = read_weights({self.name: self.tensor})
        _warn(remarks)
        return tensors[self.name]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: StrPath, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """Return the consolidated state dict in fp32.

    Args:
        checkpoint_dir: The folder that holds the tag folders.
        tag: Which save to read, in place of the one that `latest` names.
        exclude_frozen_parameters: Give only trained parameters and buffers.
        lazy_mode: Read nothing yet; each value becomes a tensor on `.contiguous()`.
    """
    unread, remarks = open_weights(checkpoint_dir, tag, exclude_frozen_parameters)
    _warn(remarks)
    if lazy_mode:
        return OrderedDict((name, _LazyValue(name, tensor)) for name, tensor in unread.items())
    tensors, remarks = read_weights(unread)
    _warn(remarks)
    return tensors


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath,
    dtype: object = "float32",
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write the consolidated weights as `pytorch_model.bin` or its shards.

    Args:
        checkpoint_dir: The folder that holds the tag folders.
        output_dir: The folder to write into, or one file if it is named like one.
        dtype: float32, bfloat16 or float16, by name or as the torch dtype.
        max_shard_size: Bytes, or text such as `2GB`. None for one file.
        safe_serialization: Write `model.safetensors` instead.
        tag: Which save to read, in place of the one that `latest` names.
        exclude_frozen_parameters: Write only trained parameters and buffers.
    """
    form: dict[str, Any] = {"precision": dtype, "shard_size": max_shard_size, "safetensors": safe_serialization}
    _warn(write_weights(checkpoint_dir, output_dir, tag, exclude_frozen_parameters, **form))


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
    """Write the consolidated weights in fp32. Calls from before DeepSpeed 0.15.3, `(dir, file, tag)`, work too.

    Args:
        checkpoint_dir: The folder that holds the tag folders.
        output_dir: The folder to write into, or one file if it is named like one.
        max_shard_size: Bytes, or text such as `2GB`. None for one file.
        safe_serialization: Write `model.safetensors` in place of `pytorch_model.bin`.
        tag: Which save to read, in place of the one that `latest` names.
        exclude_frozen_parameters: Write only trained parameters and buffers.
        output_file: One file of any name, in place of `output_dir`.
    """
    output = output_dir if output_file is None else output_file
    if output is None or (output_file is not None and output_dir is not None):
        raise UsageError("Exactly one output is needed.", "Pass `output_dir` or `output_file`.")
    if tag is None and isinstance(max_shard_size, str) and is_tag(checkpoint_dir, max_shard_size):
        tag, max_shard_size = max_shard_size, None
        exclude_frozen_parameters, safe_serialization = exclude_frozen_parameters or safe_serialization, False
    form: dict[str, Any] = {"precision": "float32", "shard_size": max_shard_size, "safetensors": safe_serialization}
    is_one_file = output_file is not None
    _warn(write_weights(checkpoint_dir, output, tag, exclude_frozen_parameters, **form, is_one_file=is_one_file))


def load_state_dict_from_zero_checkpoint(model: _Model, checkpoint_dir: StrPath, tag: str | None = None) -> _Model:
    """Load the fp32 weights into a model with `strict=False`, and return it.

    Args:
        model: The module to load into. It is moved to the CPU.
        checkpoint_dir: The folder that holds the tag folders.
        tag: Which save to read, in place of the one that `latest` names.
    """
    state_dict = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model = model.cpu()
    unexpected = model.load_state_dict(state_dict, strict=False).unexpected_keys
    if unexpected:
        _warn([f"The model has no place for {len(unexpected)} of {len(state_dict)} tensors, such as {unexpected[0]}."])
    return model


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)
