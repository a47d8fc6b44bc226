"""The safetensors files of DCP, whose headers say where each of their tensors lies in a larger one."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ckpttools.errors import damaged
from ckpttools.formats.distributed import Box
from ckpttools.formats.safetensors import SafetensorsFile, read_safetensors
from ckpttools.layouts.pieces import Pieces, PieceTable
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.lazy import Shape

SHARDING_INFO = "DCP_SHARDING_INFO"


def corners_in(saved: SafetensorsFile) -> dict[str, Shape]:
    """Return where each of a file's tensors starts within the whole one."""
    try:
        info = json.loads(saved.metadata[SHARDING_INFO])
        corners = {name: tuple(info[name]["saved_offsets"]) for name in saved.tensors}
        for name, corner in corners.items():
            if len(corner) != len(saved.tensors[name].shape) or not all(type(n) is int and n >= 0 for n in corner):
                raise ValueError(name)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(saved.file.path, f"has no {SHARDING_INFO} that places each of its tensors") from error
    return corners


def read_pieces(file: SourceFile, table: PieceTable) -> Pieces:
    """Digest such a file. It does not give the whole shapes, so those of the boxes are empty."""
    saved = read_safetensors(file)
    corners = corners_in(saved)
    return table.digest(file, {name: (Box((), corners[name], t.shape), t) for name, t in saved.tensors.items()})


def sharding_metadata(corners: Mapping[str, Shape]) -> dict[str, str]:
    info = {name: {"saved_offsets": corner} for name, corner in corners.items()}
    return {SHARDING_INFO: json.dumps(info), "DCP_VERSION": "1.0"}
