"""DeepSpeed checkpoints, of every ZeRO stage. A tag folder holds the files of one save."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import StorageError
from ckpttools.fixes import Fix
from ckpttools.formats.plan import plan_bytes
from ckpttools.formats.salvage import RepairPlan
from ckpttools.layouts.layout import Examination, Layout, Mending, Ranks, ReadOptions, Resharded, Weights
from ckpttools.layouts.zero.check import check_tag, leftover_shards, rescue_advice
from ckpttools.layouts.zero.files import is_shard_name, list_tag
from ckpttools.layouts.zero.mend import mend_tag, surviving_weights
from ckpttools.layouts.zero.mend_universal import mend_universal
from ckpttools.layouts.zero.read import read_zero
from ckpttools.layouts.zero.reshard import rank_facts, reshard_tag
from ckpttools.layouts.zero.universal import PARAMETERS, is_universal
from ckpttools.log import Entry, Log
from ckpttools.models.file_roles import is_open_to_us, is_ordinary
from ckpttools.models.model import Model
from ckpttools.storage.catalog import Folder

_USUAL_TAG = re.compile(r"global_step\d+|pytorch_model(_\d+)?")
_SIGNS_OF_A_CHECKPOINT = (
    "latest",
    "latest_universal",
    "trainer_state.json",
    "config.json",
    "adapter_config.json",
    "zero_to_fp32.py",
)


class _Zero(Layout):
    name = "zero"
    title = "ZeRO"
    is_training_state = True
    has_tags = True

    def owns(self, name: str) -> bool:
        return is_shard_name(name)

    def find(self, folder: Folder) -> list[Weights]:
        tags = [weights for child in folder.subfolders if (weights := self._tag(child, folder))]
        if tags or "latest" in folder or not any(map(is_shard_name, folder.file_names)):
            return tags
        return [Weights(self, folder.path, folder, _shards(folder), _checkpoint_around(folder))]

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        return read_zero(weights, options, log)

    def leftovers(self, weights: Weights) -> list[Path]:
        return leftover_shards(weights)

    def check(self, weights: Weights, found: list[Entry], exam: Examination) -> tuple[list[Entry], Model | None]:
        return check_tag(weights, found, exam)

    def mend(self, weights: Weights, mending: Mending) -> bool:
        files = list_tag(weights)
        return mend_universal(files, mending) if is_universal(files) else mend_tag(files, mending)

    def surviving(self, weights: Weights, plan: RepairPlan) -> Model:
        return surviving_weights(weights, plan)

    def pointer_name(self, weights: Weights) -> str:
        return "latest_universal" if weights.folder.has_folder(PARAMETERS) else "latest"

    def rescue(self, weights: Weights, damaged: Path, target: Folder) -> Fix:
        return rescue_advice(weights, damaged, target)

    def ranks(self, weights: Weights) -> Ranks | None:
        return rank_facts(list_tag(weights))

    def reshard(self, weights: Weights, world_size: int, options: ReadOptions, log: Log) -> Resharded:
        tag = weights.folder.catalog.real_path(weights.path).name
        with weights.folder.catalog.keeping_parses():
            result = reshard_tag(list_tag(weights), world_size, options, log)
        files = {f"{tag}/{name}": plan for name, plan in result.files.items()}
        return replace(result, files=files | {"latest": plan_bytes(os.fsencode(tag))})

    def _tag(self, child: Folder, home: Folder) -> Weights | None:
        if not _USUAL_TAG.fullmatch(child.name):
            shards = _shards(child) if is_ordinary(child) and is_open_to_us(child) else ()
            return Weights(self, child.path, child, shards, home) if shards else None
        try:
            shards = _shards(child)
        except StorageError:  # It still counts as a tag, and whoever reads it gets this error.
            return Weights(self, child.path, child, (), home)
        return Weights(self, child.path, child, shards, home) if shards else None


ZERO = _Zero()


def _shards(folder: Folder) -> tuple[Path, ...]:
    return tuple(folder.path / name for name in folder.file_names if is_shard_name(name))


def _checkpoint_around(tag: Folder) -> Folder:
    """Return the folder with `latest` and the config, or the tag folder itself if it stands alone."""
    catalog = tag.catalog
    for around in dict.fromkeys((tag.parent.path, catalog.real_path(tag.path).parent)):
        if any(catalog.exists(around / name) for name in _SIGNS_OF_A_CHECKPOINT):
            return catalog.folder(around)
    return tag
