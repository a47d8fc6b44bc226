"""The options of every job that writes a model, checked before any work starts."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from ckpttools.errors import UsageError
from ckpttools.storage.hub import HubOptions, StrPath, local_path
from ckpttools.tensors.dtypes import DType, parse_output_dtype
from ckpttools.tensors.stream import Progress
from ckpttools.wording import parse_size

_FORMAT_BY_SUFFIX = {".safetensors": "safetensors", ".bin": "torch", ".pt": "torch", ".pth": "torch"}
DEFAULT_SHARD_BYTES = 5 * 10**9


class WriteOptions(TypedDict, total=False):
    """Keyword arguments of the functions that write a model. Each is the command-line flag of the same name."""

    dtype: object
    """fp32, bf16 or fp16, by name or as the torch dtype."""
    file_format: str | None
    """Either safetensors or torch."""
    max_shard_size: int | str | None
    """5GB if not given; None for one file."""
    overwrite: bool
    dry_run: bool
    allow_non_finite: bool
    distributed: bool
    config_from: StrPath | None
    eos_token: str | None
    revision: str | None
    cache_dir: StrPath | None
    token: str | None
    progress: Progress | None
    """Called with the bytes written and the bytes in all."""


@dataclass(frozen=True)
class OutputSettings:
    dtype: DType | None
    file_format: str | None
    max_shard_bytes: int | None
    overwrite: bool
    dry_run: bool
    allow_non_finite: bool
    distributed: bool
    config_from: StrPath | None
    eos_token: str | None
    hub: HubOptions
    progress: Progress | None
    always_one_file: bool = False

    def is_one_file(self, output: Path) -> bool:
        return self.always_one_file or names_one_file(output)

    def is_safetensors(self, output: Path) -> bool:
        by_suffix = _FORMAT_BY_SUFFIX.get(output.suffix.lower())
        if by_suffix and self.file_format and by_suffix != self.file_format:
            message = f"{output} is named as a {by_suffix} file, but the format asked for is {self.file_format}."
            raise UsageError(message, "Change its suffix, or leave the format to it.")
        return (by_suffix or self.file_format) != "torch"


def names_one_file(output: Path) -> bool:
    return output.suffix.lower() in _FORMAT_BY_SUFFIX


def output_path(output: StrPath) -> Path:
    path, typed = local_path(output), os.fspath(output)
    if not typed.strip():
        raise UsageError("The output is an empty string.", "Give a path; `.` is the current folder.")
    if typed.endswith("/") and names_one_file(path):
        raise UsageError(f"{typed} is named like a file, but typed like a folder.", "Drop the slash or the suffix.")
    if path.suffix.lower() in (".gguf", ".onnx", ".ckpt", ".h5", ".npz"):
        raise UsageError(f"ckpt does not write {path.suffix} files.", "Use a folder, .safetensors, .bin, .pt or .pth.")
    return path


def check_options(options: WriteOptions) -> OutputSettings:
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
        dry_run=options.get("dry_run", False),
        allow_non_finite=options.get("allow_non_finite", False),
        distributed=options.get("distributed", False),
        config_from=options.get("config_from"),
        eos_token=options.get("eos_token"),
        hub=HubOptions(options.get("revision"), options.get("cache_dir"), options.get("token")),
        progress=options.get("progress"),
    )
