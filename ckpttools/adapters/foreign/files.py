"""Finding an adapter in a folder that has no file of PEFT's."""

from __future__ import annotations

from ckpttools.errors import UnsupportedError
from ckpttools.layouts import foreign_adapter_file
from ckpttools.storage.catalog import Folder
from ckpttools.storage.source import SourceFile

_NUMPY_ARCHIVE = "adapters.npz"


def foreign_file_in(folder: Folder) -> SourceFile | None:
    if name := foreign_adapter_file(folder.file_names):
        return folder.file(name)
    if _NUMPY_ARCHIVE in folder:
        path = folder.path / _NUMPY_ARCHIVE
        message = f"{path} is an adapter from the first MLX trainers, which saved neither safetensors nor their scale."
        raise UnsupportedError("unsupported", message, "Merge it with the `fuse` script of that release.", path)
    return None
