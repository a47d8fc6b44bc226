"""Telling a hole in a file from zeros that belong there, where no CRC can.

Padding tokens, unused experts and fresh LoRA factors are zero by whole rows. A hole cares nothing for rows.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from ckpttools.storage.records import Record
from ckpttools.storage.sink import PAGE_BYTES
from ckpttools.tensors.lazy import LazyTensor

# The moments of flat groups have long runs of zeros that end anywhere.
_FLAT_STATE = re.compile(r"(^|[._])state\.\d+\.|exp_avg|momentum|_groups(_flat)?\.\d")
_MASK = re.compile(r"(mask\w*|(attn|attention)\.(masked_)?bias)$")
_SECTOR_BYTES = 512
_CHANCE_ZERO_BYTES = 16
_NEIGHBOURS_BYTES = 64


@dataclass(frozen=True)
class Hole:
    start: int
    end: int
    """Both are positions in the file."""
    is_certain: bool
    """It starts or ends on a sector boundary, as a lost write does and training does not."""


def is_mask(name: str) -> bool:
    """Masks hold infinity, and zeros that end anywhere."""
    return bool(_MASK.search(name))


def is_never_all_zeros(name: str, tensor: LazyTensor) -> bool:
    """True of a weight matrix, but for the few that start at zero."""
    is_matrix = tensor.dtype.is_float and len(tensor.shape) > 1 and tensor.nbytes >= PAGE_BYTES
    return is_matrix and not (
        re.search(r"lora_(B|embedding_A)|bias", name) or _FLAT_STATE.search(name) or is_mask(name)
    )


def find_hole(
    name: str, tensor: LazyTensor, record: Record, first_byte: int, runs: list[tuple[int, int]]
) -> Hole | None:
    """`tensor` lies contiguously at `first_byte` of `record`, in which `runs` are the pages of zeros."""
    if not tensor.dtype.is_float or not tensor.numel or _FLAT_STATE.search(name) or is_mask(name):
        return None
    last_byte = first_byte + tensor.nbytes
    row_bytes = tensor.dtype.itemsize * (tensor.shape[-1] if tensor.shape else 1)
    for run in runs:
        if run[1] <= first_byte or run[0] >= last_byte:
            continue
        start, end = _widen(record, run)
        cuts = [
            edge for edge in (start, end) if first_byte < edge < last_byte and _is_sharp(record, edge, edge == start)
        ]
        cuts = [e for e in cuts if _CHANCE_ZERO_BYTES < (e - first_byte) % row_bytes < row_bytes - _CHANCE_ZERO_BYTES]
        if cuts:
            # A neighbouring value can end or begin with zero bytes of its own.
            aligned = any((record.data_offset() + edge + 3) % _SECTOR_BYTES <= 6 for edge in cuts)
            return Hole(record.data_offset() + start, record.data_offset() + end, aligned)
    return None


def _bytes(record: Record, start: int, end: int) -> bytes:
    start, end = max(0, start), min(record.nbytes, end, record.file.size - record.data_offset())
    data = bytearray(max(0, end - start))
    record.read_into(start, memoryview(data))
    return bytes(data)


def _widen(record: Record, run: tuple[int, int]) -> tuple[int, int]:
    before, after = _bytes(record, run[0] - PAGE_BYTES, run[0]), _bytes(record, run[1], run[1] + PAGE_BYTES)
    return run[0] - len(before) + len(before.rstrip(b"\0")), run[1] + len(after) - len(after.lstrip(b"\0"))


def _is_sharp(record: Record, edge: int, is_start: bool) -> bool:
    """Dense values lie beyond the edge. A sparse or identity matrix has mostly zeros there too."""
    beyond = (
        _bytes(record, edge - _NEIGHBOURS_BYTES, edge) if is_start else _bytes(record, edge, edge + _NEIGHBOURS_BYTES)
    )
    return bytes(8) not in beyond
