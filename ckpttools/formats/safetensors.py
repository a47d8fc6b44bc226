"""The safetensors format. The library can neither stream a file out nor read one without mapping it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpttools.errors import UnsupportedError, damaged
from ckpttools.fixes import UseOption
from ckpttools.formats.limits import MAX_RANK, over_limit
from ckpttools.formats.plan import FilePlan, Frame, Placement
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.dtypes import ALL_DTYPES
from ckpttools.tensors.lazy import LazyTensor, Stored
from ckpttools.wording import format_size

MAX_HEADER_BYTES = 100_000_000
_LENGTH_BYTES = 8
_DTYPES = {dtype.safetensors_name: dtype for dtype in ALL_DTYPES if dtype.safetensors_name}


@dataclass(frozen=True)
class SafetensorsFile:
    file: SourceFile
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    end: int
    """Where the header says that the file ends."""


def read_safetensors(file: SourceFile) -> SafetensorsFile:
    saved = read_safetensors_header(file)
    file.require_range(0, saved.end, "its last tensor")
    if saved.end < file.size:
        raise damaged(file.path, f"has {file.size - saved.end:,} stray bytes after its last tensor", "trailing_bytes")
    return saved


def read_safetensors_header(file: SourceFile) -> SafetensorsFile:
    """Where each tensor belongs, whether or not the file reaches that far."""
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:  # No limit of ours: the library neither writes nor reads such a file.
        raise damaged(file.path, f"claims a header above the format's limit of {format_size(MAX_HEADER_BYTES)}")
    file.require_range(_LENGTH_BYTES, length, "its header")
    data_start = _LENGTH_BYTES + length
    try:
        header = json.loads(file.read(_LENGTH_BYTES, length).decode(), object_pairs_hook=_without_duplicates)
        if not isinstance(header, dict):
            raise ValueError("it is not an object")
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not all text")
        tensors = {name: _tensor(file, name, entry, data_start) for name, entry in header.items()}
        end = data_start
        for record in sorted((tensor.record for tensor in tensors.values()), key=lambda r: (r.offset, r.nbytes)):
            if record.offset != end:
                raise ValueError(f"{record.name!r} overlaps its neighbour or leaves a gap")
            end += record.nbytes
    except (ValueError, RecursionError) as error:
        raise damaged(file.path, f"has a damaged safetensors header: {error}") from error
    return SafetensorsFile(file, tensors, metadata, end)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise ValueError("a name occurs twice")
    return mapping


def _is_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def _tensor(file: SourceFile, name: str, entry: Any, data_start: int) -> Stored:
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape", ""), fields.get("data_offsets", "")
    if not (isinstance(dtype, str) and _is_counts(shape) and _is_counts(offsets) and len(offsets) == 2):
        raise ValueError(f"the entry for {name!r} lacks a dtype, a shape or its offsets")
    if len(shape) > MAX_RANK:
        raise over_limit(file.path, f"{MAX_RANK} dimensions in a tensor")
    if dtype not in _DTYPES:
        message = f"{file.path} holds {name!r} as {dtype!r}, a dtype that ckpt does not read."
        raise UnsupportedError("unsupported", message, "Use a copy of the model in 8 bits or more.", file.path)
    tensor = Stored(Record(file, name, data_start + offsets[0], offsets[1] - offsets[0]), _DTYPES[dtype], shape)
    if tensor.nbytes != tensor.record.nbytes:
        raise ValueError(f"the shape and the byte range of {name!r} disagree")
    return tensor


def plan_safetensors(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> FilePlan:
    # transformers 4 rejects metadata that names no format.
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    begins, nbytes = {}, 0
    # Wider dtypes first, which aligns every tensor with no padding.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if tensor.dtype.safetensors_name is None or name == "__metadata__":
            message = f"safetensors cannot hold the {tensor.dtype} tensor {name!r}."
            fix = UseOption("Pass {} for a folder, or end one file's name in .pt.", "file_format", "torch")
            raise UnsupportedError("unsupported", message, fix)
        begins[name] = nbytes
        nbytes += tensor.nbytes
    for name, tensor in tensors.items():
        offsets = [begins[name], begins[name] + tensor.nbytes]
        header[name] = {"dtype": tensor.dtype.safetensors_name, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        message = f"{len(tensors):,} tensors are too many for one safetensors file."
        raise UnsupportedError("limit", message, UseOption("Pass a smaller {}.", "max_shard_size"))
    prefix = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    placements = [Placement(name, tensors[name], len(prefix) + begin) for name, begin in begins.items()]
    return FilePlan(len(prefix) + nbytes, placements, [Frame(0, prefix)])
