"""Megatron's `mp_rank_TT[_PPP][_EEE]` folders, from 2019 to today's checkpoint format `torch`."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ckpttools.layouts.layout import Layout, Mending, ReadOptions, Weights
from ckpttools.layouts.megatron.grid import MODEL_FILES, RANK_FOLDER, read_grid
from ckpttools.layouts.mending import mend_slices
from ckpttools.layouts.single_file import read_one_slice
from ckpttools.log import Log
from ckpttools.models.model import Model, Origin
from ckpttools.models.trainers.megatron_arguments import megatron_form
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile


class _MegatronRanks(Layout):
    name = "megatron-ranks"
    title = "Megatron"
    is_training_state = True
    takes_key = True

    def owns(self, name: str) -> bool:
        return name in MODEL_FILES

    def find(self, folder: Folder) -> list[Weights]:
        ranks = [child for child in folder.subfolders if RANK_FOLDER.fullmatch(child.name)]
        folder.catalog.list_ahead(child.path for child in ranks)
        files = tuple(child.path / name for child in ranks for name in MODEL_FILES if name in child)
        return [Weights(self, folder.path, folder, files, folder)] if files else []

    def at(self, file: SourceFile) -> Weights | None:
        if not (self.owns(file.path.name) and RANK_FOLDER.fullmatch((rank := folder_of(file)).name)):
            return None
        return replace(self.find(rank.parent)[0], path=file.path)

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        if (alone := read_one_slice(weights, options, log)) is not None:
            return alone
        grid = read_grid(weights.folder, weights.files, log)
        is_core = any(
            ".linear_proj." in name for file in grid.files.values() for chunk in file.chunks for name in chunk
        )
        native = megatron_form(grid.args, grid.version, is_core=is_core, order=options.qkv_order)
        tensors = grid.joined(log, qkv_by_rank=native.qkv == "stacked", compare_copies=not options.trust_shards)
        if half := next((t.dtype.name for t in tensors.values() if t.dtype.is_float and t.dtype.itemsize < 4), None):
            log.note(f"No file names the master weights, so the {half} weights are read.")
        details = {
            "step": grid.step,
            "tensor_ranks": grid.slices,
            "stages": grid.stages,
            "expert_ranks": grid.expert_ranks,
        }
        origin = Origin(self.name, weights.folder.path, weights.files, weights.home, details, self.title)
        return Model(tensors, origin, native=native)

    def mend(self, weights: Weights, mending: Mending) -> bool:
        groups: dict[str, list[Path]] = defaultdict(list)
        for path in weights.files:
            groups[re.sub(r"mp_rank_\d+", "", path.parent.name)].append(path)
        mend_slices(list(groups.values()), mending)
        return False


MEGATRON_RANKS = _MegatronRanks()
