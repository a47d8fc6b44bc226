"""Planning the mended copy of a file, a model folder or a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from ckpttools.errors import CkptError, DamagedError, NotFoundError, StorageError, UsageError, damaged
from ckpttools.health.dcp_findings import dcp_findings
from ckpttools.health.folder_findings import TENSOR_SUFFIXES, is_checked
from ckpttools.health.loss_record import LOSS_RECORD, loss_record
from ckpttools.health.repair_model import describe_mending, repair_surveyed, repair_weights, surveyed
from ckpttools.health.repair_zero import repair_tag
from ckpttools.health.run import examine_run
from ckpttools.health.salvage import RepairPlan, outcomes, plan_mended
from ckpttools.health.saves import find_saves
from ckpttools.health.second_copy import as_saved_beside
from ckpttools.health.survey import survey_file
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.dcp import dcp_folders
from ckpttools.layouts.model_folder import ADAPTER_FILES, MODEL_FILES, weight_files
from ckpttools.layouts.zero.files import is_shard_name, is_tag_folder, list_tag
from ckpttools.layouts.zero.locate import Located, locate_tag, tags_in
from ckpttools.layouts.zero.read import read_zero
from ckpttools.layouts.zero.states import read_model_states
from ckpttools.storage.source import SourceFile, list_folder
from ckpttools.tensors.dtypes import BY_NAME, FLOAT32, DType
from ckpttools.tensors.lazy import TensorMap
from ckpttools.tensors.writer import plan_copy
from ckpttools.wording import command, listed


def plan_file_repair(path: Path, name: str) -> RepairPlan:
    survey = survey_file(path)
    plan = RepairPlan()
    if survey.tensors and not is_shard_name(path.name):
        repair_surveyed(plan, survey, {})
    else:
        describe_mending(survey, plan)
        plan.files[path.name], plan.tensors = plan_mended(survey, {}), outcomes(survey, {})
    plan.files = {name: plan.files[path.name]}
    return plan


def plan_folder_repair(folder: Path, tag: str | None) -> tuple[RepairPlan, str | None]:
    """The plan, and the path within it of a tag folder whose weights should all be there."""
    plan, names = RepairPlan(), [path.name for path in list_folder(folder)]
    tag_folder = folder if is_tag_folder(folder) else _choose_tag(folder, tag, plan)
    for finding in (f for dcp in dcp_folders(folder) for f in dcp_findings(dcp, quick=False, advance=None)):
        if finding.code != "non_finite":
            message = f"{finding.message} An FSDP checkpoint holds no second copy to mend it from."
            raise DamagedError(
                "unrecoverable", message, "Restore the file, or use an earlier checkpoint.", finding.file
            )
    _refuse_a_run(folder, tag_folder, names)
    prefix = "" if tag_folder is None or tag_folder == folder else f"{tag_folder.name}/"
    is_whole = tag_folder is not None and repair_tag(plan, tag_folder, prefix)
    if prefix:
        _settle_latest(plan, folder, prefix.removesuffix("/"))
    for whole_name in MODEL_FILES + ADAPTER_FILES:
        spare = cache(partial(_weights_from_shards, folder, tag_folder, whole_name in ADAPTER_FILES, plan))
        repair_weights(plan, folder, whole_name, weight_files(names, [whole_name]), spare)
    for path in _other_files(folder, tag_folder):
        name = str(path.relative_to(folder))
        if name not in plan.small_files:
            _keep(plan, path, name)
    if record := loss_record(plan):
        plan.files.pop(LOSS_RECORD, None)
        plan.small_files[LOSS_RECORD] = record
    return plan, prefix if is_whole else None


def _choose_tag(folder: Path, tag: str | None, plan: RepairPlan) -> Path | None:
    """Of several, the one asked for, else the last good one, else the newest."""
    tags = tags_in(folder)
    if not tags or tag is not None:
        return None if tag is None else locate_tag(folder, tag).tag_folder
    chosen = folder / tags[-1]
    if len(tags) > 1:
        good = examine_run(folder).last_good
        chosen = good.tag_folder if good and good.tag_folder and good.tag_folder.parent == folder else chosen
        others = listed(other for other in reversed(tags) if other != chosen.name)
        which = "the last good tag" if good else "the newest tag"
        plan.actions.append(f"Copied {chosen.name} alone, {which}. `--tag` chooses another: {others}.")
    return chosen


def _refuse_a_run(folder: Path, tag_folder: Path | None, names: list[str]) -> None:
    if tag_folder is not None or dcp_folders(folder) or weight_files(names, MODEL_FILES + ADAPTER_FILES):
        return
    if saves := [save for save in find_saves(folder) if save.path != folder]:
        example = command("ckpt", "repair", saves[-1].path, "--output", "repaired")
        raise UsageError(f"{folder} is a run of {len(saves)} checkpoints.", f"Repair one of them: {example}.")
    if not any(name.endswith(TENSOR_SUFFIXES) for name in names):
        raise NotFoundError("no_weights", f"{folder} holds no weights.", "Check the path.", folder)


def _settle_latest(plan: RepairPlan, folder: Path, tag: str) -> None:
    plan.small_files["latest"] = os.fsencode(tag)
    with suppress(CkptError):
        if SourceFile(folder / "latest").head(4096).strip() == plan.small_files["latest"]:
            return
    plan.actions.append(f"Wrote {tag} into `latest`.")


def _weights_from_shards(
    folder: Path, tag_folder: Path | None, is_adapter: bool, plan: RepairPlan
) -> tuple[TensorMap, DType]:
    if tag_folder is None:
        return {}, FLOAT32
    try:
        checkpoint = _sound_weights(folder, tag_folder, plan)
        dtype = FLOAT32 if is_adapter else BY_NAME.get(str(checkpoint.details["precision"]), FLOAT32)
        return as_saved_beside(checkpoint, is_adapter=is_adapter), dtype
    except StorageError:
        raise
    except CkptError as error:
        plan.warnings.append(f"The ZeRO shards cannot check or refill the weights: {error.message}")
        return {}, FLOAT32


def _sound_weights(folder: Path, tag_folder: Path, plan: RepairPlan) -> Checkpoint:
    """The master weights, or where they are damaged, the module that stages 1 and 2 save beside them."""
    harmed = {t.file for t in plan.tensors if t.detail and t.file.parent == tag_folder and not t.is_optimizer_state}
    harmed |= {path for path in plan.lost_files if path.parent == tag_folder}
    if not harmed:
        return read_zero(Located(tag_folder, folder))
    files = list_tag(tag_folder)
    module_file = files.of_mp_rank(0).model_path(0, stage3=False)
    if module_file in harmed or module_file.name.startswith("zero") or len(files.mp_ranks) > 1 or files.experts:
        raise damaged(min(harmed), "is damaged too")
    model = read_model_states(module_file)
    frozen, buffers = frozenset(model.frozen_shapes), frozenset(model.buffer_names or ())
    return Checkpoint(
        "zero", tag_folder, model.module, [], folder, frozen, buffers, {"precision": model.half_precision}
    )


def _other_files(folder: Path, tag_folder: Path | None) -> Iterator[Path]:
    """All but the weights, the shards, other checkpoints and hidden folders."""
    elsewhere = {save.path for save in find_saves(folder)} | {folder / tag for tag in tags_in(folder)}
    waiting = [folder]
    while waiting:
        for path in list_folder(parent := waiting.pop()):
            if path.is_dir():
                is_ours = path == tag_folder or not (path in elsewhere or path.is_symlink())
                waiting += [path] if is_ours and not path.name.startswith(".") else []
            elif parent == tag_folder and is_shard_name(path.name):
                continue
            elif parent != folder or not weight_files([path.name], MODEL_FILES + ADAPTER_FILES):
                yield path


def _keep(plan: RepairPlan, path: Path, name: str) -> None:
    is_training_state = path.name.startswith(("optimizer", "scheduler", "scaler", "rng_state", "random_states"))
    if not path.is_file():
        plan.warnings.append(f"{path} is not a file that can be copied, and is left out.")
    elif not is_checked(path):
        plan.files[name] = plan_copy(SourceFile(path))
    elif (survey := surveyed(path, plan)) is None:
        plan.lost_files.append(path)
    elif survey.lost_names() and is_training_state and not path.name.startswith("optimizer"):
        # Trainer does without a random state, but fails on half of one.
        plan.lost_files.append(path)
    else:
        describe_mending(survey, plan)
        plan.files[name] = plan_mended(survey, {})
        plan.tensors += outcomes(survey, {})
