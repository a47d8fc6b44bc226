"""How several files hold one model. Other folders reach the layouts through this module alone."""

from __future__ import annotations

from pathlib import Path

from ckpttools.layouts.dcp import DCP, LIGHTNING_STATE, lightning_step
from ckpttools.layouts.hf import ADAPTER, MODEL
from ckpttools.layouts.hf.files import (
    ADAPTER_FILES,
    DIFFUSERS_FILES,
    MODEL_FILES,
    adapter_files_to_fetch,
    entry_file,
    foreign_adapter_file,
    is_index,
    model_files_to_fetch,
    read_weight_map,
    weight_files,
)
from ckpttools.layouts.hf.parts import absent_parts, part_folders
from ckpttools.layouts.hf.plan import plan_weights
from ckpttools.layouts.layout import (
    Examination,
    Layout,
    Mending,
    ReadOptions,
    Resharded,
    Spare,
    Weights,
    advise_repair,
)
from ckpttools.layouts.megatron import MEGATRON_DIST, MEGATRON_RANKS
from ckpttools.layouts.mending import disagreeing, mend_other_file
from ckpttools.layouts.meta import META
from ckpttools.layouts.pipeline import PIPELINE
from ckpttools.layouts.safetensors_shards import SAFETENSORS_SHARDS
from ckpttools.layouts.single_file import FILE, single_file_weights
from ckpttools.layouts.verl import VERL
from ckpttools.layouts.zero import ZERO
from ckpttools.storage.catalog import Folder
from ckpttools.storage.source import SourceFile

__all__ = [
    "ADAPTER_FILES",
    "DIFFUSERS_FILES",
    "LAYOUTS",
    "LIGHTNING_STATE",
    "MEGATRON_LAYOUTS",
    "MODEL_FILES",
    "VERL",
    "ZERO",
    "Examination",
    "Layout",
    "Mending",
    "ReadOptions",
    "Resharded",
    "Spare",
    "Weights",
    "absent_parts",
    "adapter_files_to_fetch",
    "advise_repair",
    "disagreeing",
    "entry_file",
    "find_weights",
    "foreign_adapter_file",
    "is_index",
    "lightning_step",
    "mend_other_file",
    "model_files_to_fetch",
    "part_folders",
    "plan_weights",
    "read_weight_map",
    "single_file_weights",
    "weight_files",
    "weights_in_file",
]

MEGATRON_LAYOUTS = (MEGATRON_DIST, MEGATRON_RANKS)
LAYOUTS: tuple[Layout, ...] = (
    *MEGATRON_LAYOUTS,
    DCP,
    ZERO,
    VERL,
    SAFETENSORS_SHARDS,
    MODEL,
    ADAPTER,
    PIPELINE,
    META,
    FILE,
)
"""Where a folder holds several, the first wins, so master weights come before their rounded copies."""


def find_weights(folder: Folder) -> list[Weights]:
    """Return every set of weights that belongs to the folder, the preferred one first."""
    found: dict[tuple[Path, ...], Weights] = {}
    for weights in (weights for layout in LAYOUTS for weights in layout.find(folder)):
        found.setdefault((weights.path, *weights.files), weights)  # A layout may be a special case of a later one.
    return list(found.values())


def weights_in_file(file: SourceFile) -> Weights:
    """Return the weights that a user means by naming this file."""
    return next(weights for layout in LAYOUTS if (weights := layout.at(file)))
