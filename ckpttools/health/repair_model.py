"""Mending the weights of a model folder or an adapter folder."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import CkptError, MismatchError, StorageError
from ckpttools.health.salvage import RepairPlan, TensorOutcome, outcomes, plan_mended
from ckpttools.health.second_copy import disagreeing
from ckpttools.health.survey import Survey, survey_file
from ckpttools.layouts.key_names import placeholder_names
from ckpttools.layouts.model_folder import INDEX_SUFFIX, read_weight_map
from ckpttools.layouts.model_plan import index_bytes, plan_weights
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import TensorMap, cast, cast_floats
from ckpttools.tensors.writer import plan_copy
from ckpttools.wording import counted

FromShards = Callable[[], tuple[TensorMap, DType]]
"""The same weights from the ZeRO shards beside them, if there are any, and the dtype of a file made of them."""

_SHARD_NUMBERS = re.compile(r"-(\d+)-of-(\d+)")
_SHARDS = "the ZeRO shards"


def repair_weights(plan: RepairPlan, folder: Path, whole_name: str, names: list[str], from_shards: FromShards) -> None:
    """`names` are the files of one family, such as `model.safetensors`, its shards and their index."""
    if whole_name in names:
        _repair_file(plan, folder / whole_name, None, from_shards)
    index = folder / (whole_name + INDEX_SUFFIX)
    shard_names = [name for name in names if _SHARD_NUMBERS.search(name)]
    if shard_names or index.name in names:
        _repair_shards(plan, index, shard_names, from_shards)


def surveyed(path: Path, plan: RepairPlan) -> Survey | None:
    """None if not even the names of its tensors can be had. Failing storage is no reason to give a file up."""
    try:
        return survey_file(path)
    except StorageError:
        raise
    except CkptError as error:
        plan.warnings.append(error.message)
        return None


def describe_mending(survey: Survey, plan: RepairPlan) -> None:
    path = survey.file.path
    if lost := survey.lost_names():
        plan.actions.append(
            f"Kept {len(survey.tensors) - len(lost):,} of the {len(survey.tensors):,} tensors of {path}."
        )
    elif survey.trailing_bytes:
        plan.actions.append(f"Dropped {counted(survey.trailing_bytes, 'stray byte')} from the end of {path}.")
    elif not survey.is_sound:
        plan.actions.append(f"Rebuilt the zip directory of {path}.")


def _repair_file(plan: RepairPlan, path: Path, listed: list[str] | None, from_shards: FromShards) -> None:
    """`listed` is what an index says that the file holds."""
    survey = surveyed(path, plan)
    if survey is None or not survey.tensors:
        _replace_file(plan, path, listed, cast_floats(*from_shards()))
    else:
        repair_surveyed(plan, survey, from_shards()[0])


def repair_surveyed(plan: RepairPlan, survey: Survey, spare: TensorMap) -> None:
    """`spare` is a second copy of the weights, as far as there is one."""
    path, lost, placeholders = survey.file.path, survey.lost_names(), placeholder_names(survey.tensors)
    wanted = [*lost, *placeholders, *disagreeing({n: t for n, t in survey.tensors.items() if n not in lost}, spare)]
    refills = {name: cast(spare[name], survey.tensors[name].dtype) for name in wanted if name in spare}
    refills = {n: t for n, t in refills.items() if survey.tensors[n].shape in (t.shape, (0,)) and t.numel}
    hollow = {name for name in placeholders if name not in refills and name not in spare}
    describe_mending(survey, plan)
    if refills:
        plan.actions.append(f"Refilled {counted(len(refills), 'tensor')} of {path} from {_SHARDS}.")
    plan.files[path.name] = plan_mended(survey, refills)
    plan.tensors += [
        TensorOutcome(path, outcome.name, "lost", "an empty ZeRO-3 placeholder") if outcome.name in hollow else outcome
        for outcome in outcomes(survey, refills, _SHARDS)
    ]


def _replace_file(plan: RepairPlan, path: Path, listed: list[str] | None, spare: TensorMap) -> None:
    tensors = spare if listed is None else {name: spare[name] for name in listed if name in spare}
    plan.tensors += [TensorOutcome(path, name, "exact", f"from {_SHARDS}", t.nbytes) for name, t in tensors.items()]
    plan.tensors += [TensorOutcome(path, n, "lost", "its file is gone") for n in listed or () if n not in tensors]
    if tensors:
        plan.files |= plan_weights(tensors, path.name, None, safetensors=path.suffix == ".safetensors").weights
        plan.actions.append(f"Rewrote {path} from {_SHARDS}.")
    else:
        plan.lost_files.append(path)


def _repair_shards(plan: RepairPlan, index: Path, shard_names: list[str], from_shards: FromShards) -> None:
    old_map: dict[str, str] = {}
    with suppress(CkptError):
        old_map = read_weight_map(index)
    expected = _one_set_of_shards(index, shard_names, set(old_map.values()))
    first = len(plan.tensors)
    for name in expected:
        listed = [tensor for tensor, file in old_map.items() if file == name]
        _repair_file(plan, index.parent / name, listed, from_shards)
    if strays := [name for name in shard_names if name not in expected]:
        plan.actions.append(f"Left out {counted(len(strays), 'shard')} of another save, such as {strays[0]}.")
    new_map: dict[str, str] = {}
    for outcome in plan.tensors[first:]:
        if outcome.status != "lost" and new_map.setdefault(outcome.name, outcome.file.name) != outcome.file.name:
            message = f"Both {outcome.file} and {new_map[outcome.name]} hold {outcome.name!r}: they are from two saves."
            raise MismatchError("bad_index", message, "Copy the shards again from one save.", outcome.file)
    # An index can be wrong about the file and still right about the name.
    plan.tensors[first:] = [t for t in plan.tensors[first:] if t.status != "lost" or t.name not in new_map]
    accounted = {outcome.name for outcome in plan.tensors[first:]}
    plan.tensors += [TensorOutcome(index, name, "lost", "in no shard") for name in old_map if name not in accounted]
    if new_map and new_map == old_map:
        plan.files[index.name] = plan_copy(SourceFile(index))
    elif new_map:
        plan.small_files[index.name] = index_bytes(new_map, sum(t.nbytes for t in plan.tensors[first:]))
        plan.actions.append(f"Rebuilt {index} from the shards.")


def _one_set_of_shards(index: Path, shard_names: list[str], indexed: set[str]) -> list[str]:
    """All the names of the set that the folder is meant to hold, present or not."""
    sets: dict[int, list[str]] = {}
    for name in shard_names:
        if match := _SHARD_NUMBERS.search(name):
            count, width = min(int(match[2]), 100_000), len(match[1])
            start = 0 if any(f"-{0:0{width}d}-of-{match[2]}" in other for other in shard_names) else 1
            numbers = range(start, max(start + count, int(match[1]) % 100_000 + 1))
            sets[count] = max(
                sets.get(count, []),
                [f"{name[: match.start(1)]}{number:0{width}d}{name[match.end(1) :]}" for number in numbers],
                key=len,
            )
    complete = [names for names in sets.values() if set(names) <= set(shard_names)]
    for candidates in (list(sets.values()), [names for names in sets.values() if indexed & set(names)], complete):
        if len(candidates) == 1:
            return candidates[0]
    if not sets:
        return sorted(name for name in indexed if "/" not in name and "\0" not in name)
    message = f"{index.parent} holds shards of {len(sets)} saves, and {index.name} does not say which is meant."
    raise MismatchError("bad_index", message, "Move the older shards (see `ls -lt`) to another folder.", index)
