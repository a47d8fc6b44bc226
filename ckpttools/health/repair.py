"""Planning the mended copy of a file, a model folder or a save."""

from __future__ import annotations

import os
from functools import cache, partial
from pathlib import Path

from ckpttools.adapters.from_training import as_saved_beside
from ckpttools.errors import CkptError, DamagedError, NotFoundError, StorageError, UnsupportedError, UsageError, fix_of
from ckpttools.fixes import RunCommand, UseOption, steps_of, without_command, worded
from ckpttools.formats.plan import plan_bytes
from ckpttools.formats.salvage import RepairPlan
from ckpttools.health.report import TRAINING_FAULTS, errors_in
from ckpttools.health.run import examine_run
from ckpttools.layouts import (
    Mending,
    ReadOptions,
    Spare,
    Weights,
    entry_file,
    find_weights,
    mend_other_file,
    part_folders,
    single_file_weights,
    weights_in_file,
)
from ckpttools.log import Log
from ckpttools.models.file_roles import LOSS_RECORD, TENSOR_SUFFIXES
from ckpttools.models.loss_record import Losses, read_losses
from ckpttools.runs.companions import companions
from ckpttools.runs.find import find_saves
from ckpttools.runs.framework import tags_among
from ckpttools.runs.frameworks import FRAMEWORKS
from ckpttools.runs.latest import POINTERS, choose_tag
from ckpttools.storage.catalog import Folder, Place, folder_of
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.dtypes import BY_NAME, FLOAT32
from ckpttools.wording import listed


def plan_file_repair(file: SourceFile, name: str, log: Log) -> RepairPlan:
    """Plan the mended copy of one file, under that name."""
    if (whole := weights_in_file(file)).layout.is_training_state and not whole.layout.has_whole_files:
        fix = RunCommand("Repair the folder: {}.", "repair", (whole.folder.path, "--output", "repaired"))
        raise UsageError(f"{file.path} is one part of a checkpoint, and cannot be mended alone.", fix)
    weights, plan = single_file_weights(file), RepairPlan()
    weights.layout.mend(weights, Mending(folder_of(file), plan, log))
    plan.files = {name: plan.files[file.path.name]}
    return plan


def plan_folder_repair(folder: Folder, tag: str | None, log: Log) -> tuple[RepairPlan, list[Weights]]:
    """Return the plan, and the weights whose copies must read as whole models."""
    plan, found = RepairPlan(), find_weights(folder)
    if not found:
        _refuse_a_run(folder)
    chosen = _choose_tag(folder, tags_among(found), tag, plan, log)
    mended = [weights for weights in found if weights is chosen or not weights.layout.has_tags]
    shards = next((w for w in mended if w.layout.is_training_state and w.is_model), None)
    whole = []
    for weights in mended:
        spare = cache(partial(_spare, chosen or shards, weights.layout.is_adapter, plan, log))
        whole += [weights] if weights.layout.mend(weights, Mending(folder, plan, log, spare)) else []
    for weights in (weights for part in part_folders(folder) for weights in find_weights(part)):
        weights.layout.mend(weights, Mending(folder, plan, log))
        mended.append(weights)
    used = {path for weights in mended for path in weights.files}
    if chosen is not None and chosen.path != folder.path:
        latest = chosen.layout.pointer_name(chosen)
        plan.files[latest] = plan_bytes(name := os.fsencode(chosen.path.name))
        if latest not in folder.file_names or folder.file(latest).head(4096).strip() != name:
            plan.actions.append(f"Wrote {chosen.path.name} into `{latest}`.")
        used |= {folder.path / pointer for pointer in POINTERS}  # The other one names a tag that is not copied.
    used |= {outcome.file for outcome in plan.tensors}
    for path in companions(folder, used, log):
        if folder.name_of(path) not in plan.files:
            mend_other_file(path, Mending(folder, plan, log))
    if losses := _losses(plan):
        plan.files[LOSS_RECORD] = plan_bytes((read_losses(folder) | losses).to_bytes())
    return plan, whole


def require_readable(original: Weights, source: Folder, copy: Folder) -> None:
    """Raise unless the copy of the weights reads. Shards that cannot be mended must not pass for mended."""
    path = copy.path / original.path.relative_to(source.path)
    try:
        for weights in (w for w in original.layout.find(copy) if w.path == path):
            weights.read(ReadOptions(), Log())
    except UnsupportedError:
        return
    except CkptError as error:
        message = error.message.replace(str(path), str(original.path))
        beside = entry_file(source.file_names)
        rescue = original.layout.rescue(original, original.path / error.path.name, source) if error.path else ()
        other_way = f"{source.path / beside} is a copy of the weights." if beside else without_command(rescue, "repair")
        fix = (*fix_of(error), *steps_of(other_way))
        message = f"{message} The shards cannot be mended from each other."
        raise DamagedError("unrecoverable", message, fix, original.path) from error


def unmended(copy: Place, target: Path) -> list[str]:
    """Return what doctor still finds in the copy's structure. A diverged loss is not damage."""
    report = examine_run(copy, Log(), quick=True)
    findings = errors_in([*report.findings, *(f for checkpoint in report.checkpoints for f in checkpoint.findings)])
    damage = [finding for finding in findings if finding.code not in (*TRAINING_FAULTS, "lost_in_repair")]
    return [f"Not mended: {finding.message.replace(str(copy.path), str(target))}" for finding in damage]


def _choose_tag(folder: Folder, tags: list[Weights], asked: str | None, plan: RepairPlan, log: Log) -> Weights | None:
    """Return the tag that was asked for, else the last good one, else the newest."""
    if asked is not None:
        return choose_tag(folder, tags, asked, log)
    if len(tags) < 2:
        return next(iter(tags), None)
    good = examine_run(folder, Log()).last_good
    chosen = next((tag for tag in tags if good and tag.path == good.tag_folder), tags[-1])
    others = listed(tag.path.name for tag in reversed(tags) if tag is not chosen)
    another = worded(UseOption(f"{{}} chooses another: {others}.", "tag"))
    plan.actions.append(f"Copied {chosen.path.name} alone, the {'last good' if good else 'newest'} tag. {another}")
    return chosen


def _refuse_a_run(folder: Folder) -> None:
    # A plain loop's files are repaired like any others in a folder.
    found = (
        save for save in find_saves(folder) if save.folder or save.failure or save.framework.wrote_file(save.path.name)
    )
    if saves := [save for save in found if save.path != folder.path]:
        fix = RunCommand("Repair one of them: {}.", "repair", (saves[-1].path, "--output", "repaired"))
        raise UsageError(f"{folder.path} is a run of {len(saves)} checkpoints.", fix)
    if not any(name.endswith(TENSOR_SUFFIXES) for name in folder.names):
        raise NotFoundError("no_weights", f"{folder.path} holds no weights.", "Check the path.", folder.path)


def _spare(shards: Weights | None, is_adapter: bool, plan: RepairPlan, log: Log) -> Spare:
    if shards is None:
        return Spare()
    source = f"the {shards.layout.title} shards"
    try:
        model = shards.layout.surviving(shards, plan)
        dtype = FLOAT32 if is_adapter else BY_NAME.get(str(model.origin.details.get("precision")), FLOAT32)
        return Spare(as_saved_beside(model, is_adapter=is_adapter), dtype, source, shards.layout.has_tags)
    except StorageError:
        raise
    except CkptError as error:
        log.warn(f"The {shards.layout.title} shards cannot check or refill the weights: {error.message}")
        return Spare()


def _losses(plan: RepairPlan) -> Losses:
    lost = [tensor for tensor in plan.tensors if tensor.status == "lost"]
    files = [path.name for path in plan.lost_files]
    minor = [name for name in files if any(framework.random_states([name]) for framework in FRAMEWORKS)]
    return Losses(
        (*(tensor.name for tensor in lost if not tensor.is_optimizer_state), *(n for n in files if n not in minor)),
        (*(tensor.name for tensor in lost if tensor.is_optimizer_state), *minor),
        tuple(tensor.name for tensor in plan.tensors if tensor.status == "reduced_precision"),
    )
