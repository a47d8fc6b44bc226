"""How a model is to be written."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import UsageError
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.stream import Progress

DEFAULT_SHARD_BYTES = 5 * 10**9
_FORMAT_BY_SUFFIX = {".safetensors": "safetensors", ".bin": "torch", ".pt": "torch", ".pth": "torch"}


@dataclass(frozen=True)
class OutputSettings:
    dtype: DType | None
    file_format: str | None
    max_shard_bytes: int | None
    overwrite: bool
    allow_non_finite: bool
    eos_token: str | None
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
