"""The last step of every job that makes a model: plan the files, check the destination, write, commit."""

from __future__ import annotations

import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttools.errors import NotFoundError, UnsupportedError, UsageError
from ckpttools.jobs.commit import Commit, write_plan
from ckpttools.jobs.options import DEFAULT_SHARD_BYTES, OutputSettings
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.destination import FolderChanges, plan_folder_changes, require_free_file, shadowing_warnings
from ckpttools.layouts.model_config import (
    Config,
    adopt_vocab_size,
    fit_to_weights,
    main_dtype,
    text_config,
    without_tied_head,
)
from ckpttools.layouts.model_folder import ADAPTER_FILES, MODEL_FILES
from ckpttools.layouts.model_plan import ModelPlan, plan_weights
from ckpttools.layouts.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    SideFiles,
    is_tokenizer_file,
    read_config_source,
    read_side_files,
)
from ckpttools.layouts.tokenizer import set_eos_token
from ckpttools.storage.source import RetryLog
from ckpttools.storage.staging import clear_stale_staging, require_space
from ckpttools.storage.team import joined
from ckpttools.tensors.lazy import TensorMap, cast_floats
from ckpttools.wording import listed

_QUANTISATION_ENDINGS = (".absmax", ".qweight", ".SCB", "weight_scale", "weight_scale_inv")


@dataclass(frozen=True)
class WriteResult:
    """What a job wrote, or in a dry run would write."""

    output: Path
    source: Path
    files: dict[str, int]
    """The size of each in bytes, by name."""
    tensor_count: int
    dtype: str | None
    """That of most of the floating-point elements."""
    dry_run: bool
    details: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def gather_side_files(checkpoint: Checkpoint, output: Path, settings: OutputSettings) -> SideFiles:
    """The checkpoint's own config and tokenizer, then those of `--config-from`."""
    if settings.is_one_file(output):
        if settings.config_from is not None or settings.eos_token is not None:
            message = f"{output} is one file, so it has no place for a config or a tokenizer."
            raise UsageError(message, "Give a folder as the output, or leave out `--config-from` and `--eos-token`.")
        return SideFiles()
    files = read_side_files(checkpoint.folder)
    if settings.config_from is not None:
        added = files.fill_from(read_config_source(settings.config_from, settings.hub))
        if CONFIG in added:
            config = files.json(CONFIG)
            checkpoint.warnings += _unlike(config, checkpoint, settings) or adopt_vocab_size(config, checkpoint.tensors)
            files.set_json(CONFIG, config)
        elif CONFIG in files:
            checkpoint.notes.append("The checkpoint has a config.json of its own, which wins over `--config-from`.")
    return files


def _unlike(config: Config, checkpoint: Checkpoint, settings: OutputSettings) -> list[str]:
    """A warning if no tensor has the width that a borrowed config gives."""
    fields = text_config(config)
    width = next((fields[key] for key in ("hidden_size", "n_embd", "d_model") if key in fields), None)
    if type(width) is not int or any(width in tensor.shape for tensor in checkpoint.tensors.values()):
        return []
    return [
        f"{settings.config_from} seems to be another model: its hidden size is {width}, and no tensor is that wide."
    ]


def write_model(
    model: Checkpoint,
    side_files: SideFiles,
    output: Path,
    settings: OutputSettings,
    retries: RetryLog,
    *,
    before_commit: Callable[[Path], None] | None = None,
) -> WriteResult:
    """Write `model.tensors`, as an adapter if that is its kind. Its notes and warnings pass into the result.

    `before_commit` is given the staged folder; if it raises, there is no output.
    """
    if not model.tensors:
        raise NotFoundError("no_weights", f"{model.path} has no tensors to write.", "Check the path.", model.path)
    with joined(distributed=settings.distributed) as team:
        clears_up = team.rank == 0 and not settings.dry_run
        warnings = model.all_warnings + team.exchange(clear_stale_staging(output) if clears_up else [])[0]
        tensors, plan, changes = _plan(model, side_files, output, settings, warnings)
        if team.rank == 0:
            require_space(output, sum(plan.sizes.values()))
        commit = Commit(
            output,
            is_one_file=settings.is_one_file(output),
            replacing=changes.replacing,
            allow_non_finite=settings.allow_non_finite,
            may_be_infinite=model.buffers,  # Attention masks are kept that way.
            progress=settings.progress,
            before_commit=before_commit,
            source=(model.path.resolve(), model.details, [path.name for path in model.files]),
        )
        if settings.dry_run:
            team.exchange(None)
        elif non_finite := write_plan(plan, commit, team):
            warnings.append(f"NaN or infinite values were written in {listed(non_finite)}.")
    if len(plan.weights) < team.size:
        idle = team.size - len(plan.weights)
        warnings.append(f"{idle} of {team.size} ranks had no file to write. A smaller `--max-shard-size` uses them.")
    dtype = main_dtype(tensors)
    return WriteResult(
        output,
        model.path,
        plan.sizes,
        len(tensors),
        dtype.name if dtype else None,
        settings.dry_run,
        model.details,
        model.notes,
        warnings + changes.warnings + retries.warnings(),
    )


def _plan(
    model: Checkpoint, side_files: SideFiles, output: Path, settings: OutputSettings, warnings: list[str]
) -> tuple[TensorMap, ModelPlan, FolderChanges]:
    tensors = _in_output_dtype(model, settings)
    sources = [*model.files, *side_files.origins.values()]
    safetensors = settings.is_safetensors(output)
    if settings.is_one_file(output):
        require_free_file(output, sources, overwrite=settings.overwrite)
        if settings.max_shard_bytes not in (None, DEFAULT_SHARD_BYTES):
            warnings.append(f"{output} is one file, so `--max-shard-size` does not apply.")
        return (
            tensors,
            plan_weights(tensors, output.name, None, safetensors=safetensors),
            FolderChanges(warnings=shadowing_warnings(output)),
        )
    is_adapter = model.kind == "adapter"
    config, small_files = _settle_side_files(side_files, tensors, output, settings, is_adapter, warnings)
    tensors = without_tied_head(config, tensors) if safetensors else tensors
    families = ADAPTER_FILES if is_adapter else MODEL_FILES
    # PEFT reads no index.
    limit = None if is_adapter else settings.max_shard_bytes
    plan = plan_weights(tensors, families[0 if safetensors else 1], limit, safetensors=safetensors)
    small_files |= plan.small_files
    changes = plan_folder_changes(output, families, small_files, sources, overwrite=settings.overwrite)
    return tensors, replace(plan, small_files=changes.small_files), changes


def _in_output_dtype(model: Checkpoint, settings: OutputSettings) -> TensorMap:
    if settings.dtype is None:
        return model.tensors
    scales = [name for name in model.tensors if name.endswith(_QUANTISATION_ENDINGS)]
    if scales and any(model.tensors[name].dtype is not settings.dtype for name in scales) and model.kind != "zero":
        message = f"{model.path} is quantised ({scales[0]}), and casting it would round its scales."
        raise UnsupportedError("quantised", message, "Leave out `--dtype`, or use the unquantised model.", model.path)
    return cast_floats(model.tensors, settings.dtype)


def _settle_side_files(
    files: SideFiles, tensors: TensorMap, output: Path, settings: OutputSettings, is_adapter: bool, warnings: list[str]
) -> tuple[dict[str, object], dict[str, bytes | None]]:
    """The config that the output will have, and the side files to write or, where None, to retire."""
    # transformers takes a folder with an adapter config for an adapter, and one with a config for a model.
    files.remove(CONFIG if is_adapter else ADAPTER_CONFIG)
    if not is_adapter and (output / ADAPTER_CONFIG).exists():
        warnings.append(f"transformers will load {output} as an adapter until its {ADAPTER_CONFIG} is moved away.")
    resident = read_side_files(output)
    # Files that the user keeps in the output, or that are the source's own, stay as they are.
    in_place = {name for name, path in files.origins.items() if path.parent.resolve() == output.resolve()}
    kept = {name for name in resident.contents if name not in files or name in in_place}
    foreign = {name for name in kept - in_place if files.has_tokenizer and is_tokenizer_file(name)}
    if settings.eos_token is not None:
        files.fill_from(resident)
        kept = {ADAPTER_CONFIG, CONFIG} & kept if is_adapter else {ADAPTER_CONFIG} & kept
        set_eos_token(files, settings.eos_token)
    config = resident.json(CONFIG) if CONFIG in kept else files.json(CONFIG)
    if CONFIG in kept and not is_adapter:
        warnings += _misfits(config, tensors, output / CONFIG)
    elif CONFIG in files:
        warnings += fit_to_weights(config, tensors)
        files.set_json(CONFIG, config)
    return config, {name: data for name, data in files.contents.items() if name not in kept} | dict.fromkeys(foreign)


def _misfits(config: Config, tensors: TensorMap, path: Path) -> list[str]:
    """What would have been corrected in a config that has to stay as it is."""
    fitted = deepcopy(config)
    adopt_vocab_size(fitted, tensors)
    fit_to_weights(fitted, tensors)
    keys = ("dtype", "torch_dtype", "vocab_size", "tie_word_embeddings")
    old, new = (whole | text_config(whole) for whole in (config, fitted))
    wrong = [f"{key} should be {json.dumps(new[key])}" for key in keys if old.get(key) not in (None, new.get(key))]
    return [f"{path} is left as it is, but does not fit the weights: {listed(wrong)}."] if wrong else []
