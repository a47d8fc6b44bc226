"""Where a model's weights go in its folder, and those of its parts in theirs."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckpttools.formats.plan import FilePlan
from ckpttools.layouts import ADAPTER_FILES, DIFFUSERS_FILES, MODEL_FILES, plan_weights, weight_files
from ckpttools.log import Log
from ckpttools.models.config import Config, without_tied_head
from ckpttools.models.config_fitting import fit_to_weights
from ckpttools.models.file_roles import FileRole, file_role
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model
from ckpttools.models.parts import is_diffusers
from ckpttools.models.side_files import CONFIG, SideFiles
from ckpttools.storage.catalog import Folder


@dataclass
class PlannedParts:
    side_files: SideFiles
    """The whole model's, with each part's config fitted to its weights."""
    files: dict[str, FilePlan] = field(default_factory=dict)
    indexes: dict[str, FilePlan] = field(default_factory=dict)
    replacing: list[str] = field(default_factory=list)
    """The older weights in the output's subfolders."""


def families_of(model: Model, config: Config) -> tuple[str, ...]:
    """Return the names under which the model's library looks for weights: as safetensors, and as a torch file."""
    if model.is_adapter:
        return ADAPTER_FILES
    stem = DIFFUSERS_FILES[0].partition(".")[0]
    was_named_so = "model_type" not in config and any(path.name.startswith(stem) for path in model.origin.files[:1])
    return DIFFUSERS_FILES if is_diffusers(config) or was_named_so else MODEL_FILES


def without_replaced_parts(model: Model) -> dict[str, Model]:
    """Return the parts but those whose weights a side file replaces, as an adapter's trained Dense module does."""
    weights = (name.rpartition("/") for name in model.side_files)
    replaced = {folder for folder, _, name in weights if file_role(name) is FileRole.WEIGHTS}
    return {name: part for name, part in model.parts.items() if name not in replaced}


def plan_parts(
    model: Model, resident: Folder | None, max_shard_bytes: int | None, log: Log, *, safetensors: bool
) -> PlannedParts:
    planned = PlannedParts(model.side_files)
    for name, part in model.parts.items():
        config = config_of(part)
        families, is_transformers = families_of(part, config), "model_type" in config
        if is_transformers:
            fit_to_weights(config, part.tensors, log)
        if f"{name}/{CONFIG}" in model.side_files:
            planned.side_files = planned.side_files.with_json(f"{name}/{CONFIG}", config)
        tensors = without_tied_head(config, part.tensors) if safetensors else part.tensors
        # The modules of sentence-transformers read no index.
        limit = max_shard_bytes if is_transformers or families == DIFFUSERS_FILES else None
        file_name = families[0 if safetensors else 1]
        files = plan_weights(tensors, file_name, limit, safetensors=safetensors, metadata=part.metadata)
        index = dict([files.popitem()] if len(files) > 1 else [])
        planned.files |= {f"{name}/{file}": plan for file, plan in files.items()}
        planned.indexes |= {f"{name}/{file}": plan for file, plan in index.items()}
        if resident is not None and (status := resident.catalog.status(resident.path / name)) and status.is_folder:
            planned.replacing += [f"{name}/{file}" for file in weight_files(resident.child(name).names, families)]
    return planned
