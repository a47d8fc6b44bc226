"""Mending the weights of a model folder or an adapter folder."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import DamagedError, MismatchError
from ckpttools.formats.plan import plan_bytes, plan_copy
from ckpttools.formats.salvage import TensorOutcome
from ckpttools.layouts.hf.files import index_names, read_weight_map, weight_files
from ckpttools.layouts.hf.plan import index_bytes, plan_weights
from ckpttools.layouts.layout import Mending
from ckpttools.layouts.mending import add_refilled, surveyed
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.lazy import cast_floats
from ckpttools.wording import counted

_SHARD_NUMBERS = re.compile(r"-(\d+)-of-(\d+)")


def mend_family(folder: Folder, whole_name: str, mending: Mending) -> None:
    """Plan the file of that name, its shards and their index, as far as the folder has any."""
    names = weight_files(folder.file_names, [whole_name])
    if whole_name in names:
        _mend_file(folder.path / whole_name, None, mending)
    shard_names = [name for name in names if _SHARD_NUMBERS.search(name)]
    index = next((name for name in index_names(whole_name) if name in names), None)
    if shard_names or index:
        _mend_shards(folder, folder.path / (index or index_names(whole_name)[0]), shard_names, mending)


def _mend_file(path: Path, indexed: list[str] | None, mending: Mending) -> None:
    """Plan one file of weights. `indexed` is what an index says that it holds."""
    survey, spare, plan = surveyed(path, mending), mending.spare(), mending.plan
    if survey is not None and survey.tensors:
        add_refilled(survey, mending, spare)
        return
    tensors = cast_floats(spare.tensors, spare.dtype)
    tensors = tensors if indexed is None else {name: tensors[name] for name in indexed if name in tensors}
    plan.tensors += [TensorOutcome(path, n, "exact", f"from {spare.source}", t.nbytes) for n, t in tensors.items()]
    plan.tensors += [TensorOutcome(path, n, "lost", "its file is gone") for n in indexed or () if n not in tensors]
    if tensors:
        plan.files |= plan_weights(tensors, mending.root.name_of(path), None, safetensors=path.suffix == ".safetensors")
        plan.actions.append(f"Rewrote {path} from {spare.source}.")
    else:
        plan.lost_files.append(path)


def _mend_shards(folder: Folder, index: Path, shard_names: list[str], mending: Mending) -> None:
    plan, old_map = mending.plan, {}
    with suppress(DamagedError):
        old_map = read_weight_map(folder.file(index.name)) if index.name in folder else {}
    expected = _one_set_of_shards(index, shard_names, set(old_map.values()))
    first = len(plan.tensors)
    for name in expected:
        _mend_file(folder.path / name, [tensor for tensor, file in old_map.items() if file == name], mending)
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
        plan.files[mending.root.name_of(index)] = plan_copy(folder.file(index.name))
    elif new_map:
        total = sum(outcome.nbytes for outcome in plan.tensors[first:])
        plan.files[mending.root.name_of(index)] = plan_bytes(index_bytes(new_map, total))
        plan.actions.append(f"Rebuilt {index} from the shards.")


def _one_set_of_shards(index: Path, shard_names: list[str], indexed: set[str]) -> list[str]:
    """Return all the names of the set that the folder is meant to hold, present or not."""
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
