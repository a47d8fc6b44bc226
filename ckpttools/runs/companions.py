"""The files that go with the weights into a copy of a whole checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path

from ckpttools.layouts import find_weights
from ckpttools.log import Log
from ckpttools.runs.find import find_saves
from ckpttools.runs.framework import tags_among
from ckpttools.storage.catalog import Folder
from ckpttools.storage.store import STAGING_MARK
from ckpttools.wording import listed


def companions(folder: Folder, used: Collection[Path], log: Log) -> Iterator[Path]:
    """Yield every file in and below the folder but those in `used`. The folders that are left out are named."""
    holders = {path.parent for path in used}
    saves = {*(save.path for save in find_saves(folder)), *(tag.path for tag in tags_among(find_weights(folder)))}
    left_out = []

    def enter(child: Folder) -> bool:
        if child.path in holders or STAGING_MARK in child.name:
            return child.path in holders
        is_foreign = child.path in saves or child.name.startswith(".") or child.catalog.link_target(child.path)
        left_out.extend([f"{folder.name_of(child.path)}/"] if is_foreign else [])
        return not is_foreign

    for part in folder.walk(enter):
        yield from (path for name in part.file_names if (path := part.path / name) not in used)
    if left_out:
        log.note(f"Not copied from {folder.path}: {listed(left_out, 8)} (other saves, hidden folders and links).")
