"""The table of stores, and the way from what a user typed to a folder or a file in one of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from ckpttools.log import Log
from ckpttools.storage.catalog import Catalog, Place
from ckpttools.storage.stores.hub import open_hub
from ckpttools.storage.stores.local import LocalStore
from ckpttools.storage.stores.request import Request, StrPath

Opener = Callable[[str, Request, Catalog], Place | None]
"""Given the text, the request and the job's catalog of the disk. Returns None if the text is not its store's."""


def local_path(path: StrPath) -> Path:
    """Expand `~`. Call it once: the result of `./~` would be expanded by a second call."""
    return Path(os.path.expanduser(path))


def _open_local(source: str, _: Request, disk: Catalog) -> Place:
    return disk.open(local_path(source))


STORES: dict[str, Opener] = {"hub": open_hub, "local": _open_local}


def disk_catalog(log: Log) -> Catalog:
    return Catalog(LocalStore(), log)


def open_place(source: StrPath, request: Request, disk: Catalog) -> Place:
    """Return the folder or file that `source` names in the first store that takes it. A path object is always local."""
    if not isinstance(source, str):
        return disk.open(local_path(source))
    return next(place for opener in STORES.values() if (place := opener(source, request, disk)) is not None)
