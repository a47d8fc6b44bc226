"""The subfolders whose weights are part of a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ckpttools.errors import DamagedError, UnsupportedError
from ckpttools.layouts.hf.files import model_families, weight_files
from ckpttools.layouts.layout import Layout, ReadOptions
from ckpttools.log import Entry, Log
from ckpttools.models.file_roles import FileRole, file_role, is_ordinary
from ckpttools.models.model import Model
from ckpttools.models.parts import Listed, listed_parts
from ckpttools.models.side_files import CONFIG
from ckpttools.storage.catalog import Folder
from ckpttools.wording import listed


def part_folders(folder: Folder) -> list[Folder]:
    """Return the listed subfolders that hold a model. A damaged list names none."""
    with suppress(DamagedError):
        return [part for entry in listed_parts(folder.names, folder.file) for part in _holders(folder, entry)]
    return []


def absent_parts(folder: Folder) -> Iterator[Entry]:
    """Yield an error for each listed subfolder that is gone, or has lost its weights."""
    with suppress(DamagedError):
        for entry in listed_parts(folder.names, folder.file):
            if "/" not in entry.name and (lack := _lack(folder, entry)):
                message = f"{folder.path} lists {entry.name}, a {entry.class_name}, but has no {lack} for it."
                yield Entry("error", "missing_file", message, "Copy or download it again.", folder.path / entry.name)


def read_parts(folder: Folder, layout: Layout, log: Log) -> dict[str, Model]:
    """Read each part in that layout, by its name within the folder."""
    parts: dict[str, Model] = {}
    for entry in listed_parts(folder.names, folder.file):
        holders = _holders(folder, entry)
        parts |= {folder.name_of(p.path): layout.find(p)[0].read(ReadOptions(), log) for p in holders}
        if entry.is_component and not holders and (others := _other_weights(folder, entry)):
            path = folder.path / entry.name
            message = f"{path} has no one set of weights that diffusers loads with torch: it holds {listed(others)}."
            raise UnsupportedError("ambiguous", message, "Leave only one variant there, as safetensors or .bin.", path)
    for absent in absent_parts(folder):
        log.warn(absent.message, absent.fix, code="missing_part", path=absent.path)
    return parts


def _holders(folder: Folder, entry: Listed) -> list[Folder]:
    if not folder.has_folder(entry.name):
        return []
    # A Router of sentence-transformers keeps its own modules further down.
    below = folder.child(entry.name).walk(lambda child: not entry.is_component and is_ordinary(child))
    return [part for part in below if weight_files(part.file_names, model_families(part.file_names))]


def _other_weights(folder: Folder, entry: Listed) -> list[str]:
    names = folder.child(entry.name).file_names if folder.has_folder(entry.name) else []
    return [name for name in names if file_role(name) is FileRole.WEIGHTS]


def _lack(folder: Folder, entry: Listed) -> str | None:
    if not folder.has_folder(entry.name):
        return "folder" if entry.needs_folder else None
    needs_weights = entry.needs_weights(has_config=CONFIG in folder.child(entry.name))
    return "weights" if needs_weights and not _other_weights(folder, entry) else None
