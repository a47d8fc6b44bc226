"""The names of the files that verl's ranks save."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ckpttools.errors import CkptError, DamagedError, MismatchError, NotFoundError
from ckpttools.storage.catalog import Folder
from ckpttools.storage.text import read_json_object
from ckpttools.wording import listed

Kind = Literal["model", "optim", "extra_state"]

RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_([1-9][0-9]{0,4})_rank_([0-9]{1,5})\.pt")
CONFIG_FOLDER = "huggingface"
_FSDP_CONFIG = "fsdp_config.json"


@dataclass(frozen=True)
class RankFiles:
    """The files of one save, whether they are there or not."""

    folder: Folder
    world_size: int

    def paths(self, kind: Kind) -> list[Path]:
        size = self.world_size
        return [self.folder.path / f"{kind}_world_size_{size}_rank_{rank}.pt" for rank in range(size)]

    def absent(self, kind: Kind) -> list[Path]:
        return [path for path in self.paths(kind) if path.name not in self.folder]

    def was_saved(self, kind: Kind) -> bool:
        """Return False for optimizer or random state that `save_contents` left out."""
        return kind == "model" or len(self.absent(kind)) < self.world_size

    def missing(self, paths: list[Path]) -> CkptError:
        names = listed(path.name for path in paths)
        message = f"{self.folder.path} lacks {len(paths)} of its {self.world_size} ranks: {names}."
        fix = "If the nodes saved to their own disks, gather every node's files. Otherwise use an earlier checkpoint."
        return NotFoundError("missing_rank", message, fix, paths[0])


def list_ranks(folder: Folder) -> RankFiles:
    """Return the save in a folder. A step that was saved again on other ranks keeps the old files beside the new."""
    sizes = sorted({int(match[2]) for name in folder.file_names if (match := RANK_FILE.fullmatch(name))})
    if len(sizes) > 1 and _FSDP_CONFIG in folder:
        with suppress(DamagedError):
            recorded = read_json_object(folder.file(_FSDP_CONFIG)).get("world_size")
            sizes = [size for size in sizes if size == recorded] or sizes
    if len(sizes) > 1:
        message = f"{folder.path} holds saves of {listed(sizes)} ranks, and no {_FSDP_CONFIG} says which is meant."
        fix = "Move the files of the older save (see `ls -lt`) to another folder."
        raise MismatchError("stale_shard", message, fix, folder.path)
    return RankFiles(folder, sizes[0])


def require_own_name(path: Path, saved_as: str | None) -> None:
    if RANK_FILE.fullmatch(original := f"{saved_as}.pt") and original != path.name:
        message = f"{path} was saved as {original}: it is another rank's file, copied or renamed."
        raise MismatchError("stale_shard", message, "Put the original file back under this name.", path)
