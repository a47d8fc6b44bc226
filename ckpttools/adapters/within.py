"""A training state that holds an adapter together with its base, as the one model that was trained."""

from __future__ import annotations

from dataclasses import replace

from ckpttools.adapters.adapter import Adapter, saved_key
from ckpttools.adapters.apply import Merge
from ckpttools.adapters.config import AdapterConfig
from ckpttools.adapters.draft import MergeRules
from ckpttools.adapters.from_training import adapter_names, extract_adapter
from ckpttools.adapters.verl import base_within, with_recorded_config
from ckpttools.errors import NotFoundError
from ckpttools.fixes import RunCommand
from ckpttools.log import Log
from ckpttools.models.keys import renamed
from ckpttools.models.model import Model
from ckpttools.models.side_files import ADAPTER_CONFIG, SideFiles
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.dtypes import DType


def merged_within(state: Model, folder: Folder, lora_alpha: float | None, dtype: DType | None, log: Log) -> Model:
    """Merge the adapter into the base that it was saved with. `folder` holds the shards."""
    if (base := base_within(state)) is None:
        command = ("--adapter", folder.path, "--base", "BASE")
        fix = RunCommand("{} merges it into the model that the training began with.", "merge-lora", command)
        raise NotFoundError("no_base", f"{folder.path} holds a LoRA without its base.", fix, folder.path)
    own = renamed(state, lambda key: saved_key(key) if adapter_names([key]) else None)
    own = extract_adapter(replace(own, side_files=state.side_files.only([ADAPTER_CONFIG])), log, is_for_merge=True)
    own = with_recorded_config(own, state, folder, lora_alpha, log)
    config = AdapterConfig(own.side_files.json(ADAPTER_CONFIG), folder.path)
    config.require_mergeable(base_is_residual=True)
    adapter = Adapter(replace(own, side_files=SideFiles()), config, folder)
    base = replace(base, side_files=base.side_files.without(ADAPTER_CONFIG))
    # Whatever an initialisation took out of the base is gone from these weights already.
    merge = Merge(adapter, base, None, MergeRules(True, False, False), dtype, log)
    merge.plan(measure_rounding=True)
    return replace(merge.model(), origin=state.origin)
