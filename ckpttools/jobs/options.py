"""The options of every job that writes a model, checked before any work starts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from ckpttools.errors import UsageError
from ckpttools.output.settings import DEFAULT_SHARD_BYTES, OutputSettings, names_one_file
from ckpttools.storage.address import StrPath, path_of
from ckpttools.storage.stores.request import HubOptions
from ckpttools.tensors.dtypes import parse_output_dtype
from ckpttools.tensors.stream import Progress
from ckpttools.wording import parse_size


class WriteOptions(TypedDict, total=False):
    """The keyword arguments that every function which writes a model takes."""

    dtype: object
    """Of the floating-point tensors: fp32, bf16 or fp16, by name or as the torch dtype."""
    file_format: str | None
    """safetensors, which is the default, or torch."""
    max_shard_size: int | str | None
    """Bytes, or text such as `2GB`. 5GB if not given; None for one file."""
    overwrite: bool
    """Replace the weights that are in the output."""
    dry_run: bool
    """Plan and check everything, and write nothing."""
    allow_non_finite: bool
    """Write NaN and infinite weights, with a warning, instead of refusing."""
    distributed: bool
    """Share the output files among the ranks of `torchrun`. Every rank must make the same call."""
    config_from: StrPath | None
    """A folder or Hub id whose config and tokenizer stand in for those that the source lacks."""
    eos_token: str | None
    """The token at which generation is to stop."""
    exclude_files: Sequence[str]
    """Shell patterns of side files and subfolders that are not to be copied."""
    revision: str | None
    """The branch, tag or commit of a Hub id."""
    cache_dir: StrPath | None
    """Where Hub downloads are kept."""
    token: str | None
    """The Hub access token, in place of HF_TOKEN or the saved login."""
    progress: Progress | None
    """Called with the bytes of weights written and the bytes in all."""


def output_path(output: StrPath) -> Path:
    path, typed = path_of(output), os.fspath(output)
    if not typed.strip():
        raise UsageError("The output is an empty string.", "Give a path; `.` is the current folder.")
    if typed.endswith("/") and names_one_file(path):
        raise UsageError(f"{typed} is named like a file, but typed like a folder.", "Drop the slash or the suffix.")
    if path.suffix.lower() in (".gguf", ".onnx", ".ckpt", ".h5", ".npz"):
        raise UsageError(f"ckpt does not write {path.suffix} files.", "Use a folder, .safetensors, .bin, .pt or .pth.")
    return path


def folder_output(output: Path) -> Path:
    if names_one_file(output):
        message = f"{output} is named as one file, but the result needs a config and a tokenizer beside it."
        raise UsageError(message, "Give a folder as the output. `ckpt convert` can then make one file of it.")
    return output


def hub_options(options: WriteOptions) -> HubOptions:
    return HubOptions(options.get("revision"), options.get("cache_dir"), options.get("token"))


def excluded_files(options: WriteOptions) -> Sequence[str]:
    patterns = options.get("exclude_files", ())
    return [patterns] if isinstance(patterns, str) else patterns


def output_settings(options: WriteOptions) -> OutputSettings:
    if unknown := options.keys() - WriteOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    dtype, file_format = options.get("dtype"), options.get("file_format")
    if file_format not in (None, "safetensors", "torch"):
        raise UsageError(f"{file_format!r} is not a file format.", "Use safetensors or torch.")
    size = options.get("max_shard_size", DEFAULT_SHARD_BYTES)
    return OutputSettings(
        dtype=None if dtype is None else parse_output_dtype(dtype),
        file_format=file_format,
        max_shard_bytes=None if size is None or str(size).strip().lower() == "none" else parse_size(size),
        overwrite=options.get("overwrite", False),
        allow_non_finite=options.get("allow_non_finite", False),
        eos_token=options.get("eos_token"),
        progress=options.get("progress"),
    )
