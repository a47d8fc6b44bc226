"""Stage 3: each parameter is cut on its own, into one equal stripe per rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttools.errors import MismatchError, UnsupportedError, damaged
from ckpttools.fixes import UseOption
from ckpttools.formats.tree import SavedTensor, mapping_of
from ckpttools.formats.twins import Twin, Twins
from ckpttools.layouts.zero.files import RankFiles
from ckpttools.layouts.zero.nvme import is_on_nvme, swapped_vector
from ckpttools.layouts.zero.ranks import missing_ranks, require_one_save
from ckpttools.layouts.zero.states import (
    ModelStates,
    OptimizerLayout,
    OptimizerShard,
    Shapes,
    model_states_in,
    release,
    require_own_rank,
    shapes_of,
)
from ckpttools.log import Log
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.lazy import Joined, LazyTensor, TensorMap
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.striped import Striped, stripe_length, unstripe
from ckpttools.wording import listed

# Model files that nothing is needed from are read only to compare their step, and only up to this many tensors.
_TENSORS_READ_TO_COMPARE = 5000


def stage3_masters(
    model: ModelStates, shards: Sequence[OptimizerShard], layout: OptimizerLayout, folder: Folder
) -> TensorMap:
    listing = model.entries.get("param_shapes") or layout.param_shapes
    if isinstance(listing, list):
        sub_groups = [shapes_of(shapes, model.path) for shapes in listing]
        vectors = [[shard.masters[group][0] for shard in shards] for group in range(len(shards[0].masters))]
    else:
        _require_known_order(model, layout, listing)
        sub_groups = [shapes_of(listing, model.path)]
        vectors = [[Joined([group[0] for group in shard.masters]) for shard in shards]]
    if len(sub_groups) != len(vectors):
        message = f"{model.path} lists {len(sub_groups)} sub-groups, but {shards[0].path.name} has {len(vectors)}."
        raise MismatchError("stale_shard", message, "Copy the right file into place.", model.path)
    masters: TensorMap = {}
    for shapes, saved in zip(sub_groups, vectors, strict=True):
        by_rank = saved
        needed = sum(stripe_length(shape, len(shards)) for shape in shapes.values())
        if needed and is_on_nvme(model, folder):
            by_rank = [
                vector if vector.numel else swapped_vector(vector, needed, rank, len(shards), model, folder)
                for rank, vector in enumerate(saved)
            ]
        _require_lengths(needed, by_rank, shards, model)
        masters |= unstripe(shapes, by_rank)
    return masters


def frozen_parameters(model: ModelStates, files: RankFiles, world_size: int, log: Log, *, trust: bool) -> TensorMap:
    """Gather the frozen parameters, of which each rank's model file holds a stripe."""
    shapes = model.frozen_shapes
    paths = [files.model_path(rank, stage3=True) for rank in range(world_size)]
    present = [files.model[rank] for rank in range(world_size) if rank in files.model]
    if missing := [path for rank, path in enumerate(paths) if rank not in files.model]:
        if shapes:
            raise missing_ranks(missing, world_size)
        names = listed(path.name for path in missing)
        log.warn(f"The weights are complete, but training cannot resume without {names}.")
    if not shapes:
        present = present[: 1 + _TENSORS_READ_TO_COMPARE // max(1, len(model.module))]
    ranks = _read_model_files(model, files.folder, present, world_size)
    if not trust:
        require_one_save({path: {"step": rank.step} for path, rank in zip(present, ranks, strict=True)})
    return {
        name: Striped(_Fragments(ranks, name), 0, stripe_length(shape, world_size), shape)
        for name, shape in shapes.items()
    }


@dataclass(frozen=True)
class _ModelFile:
    step: int | None
    fragments: dict[str, SavedTensor]
    """For a twin, those of its original."""
    twin: Twin | None = None


class _Fragments(Sequence[LazyTensor]):
    """Each rank's stripe of one frozen parameter. They are made when needed, since there are tensors times ranks."""

    def __init__(self, ranks: list[_ModelFile], name: str) -> None:
        self._ranks = ranks
        self._name = name

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, index: Any) -> Any:
        rank = self._ranks[index]
        return rank.fragments[self._name] if rank.twin is None else rank.twin.counterpart(rank.fragments[self._name])


def _read_model_files(model: ModelStates, folder: Folder, paths: list[Path], world_size: int) -> list[_ModelFile]:
    shapes, twins, parsed = model.frozen_shapes, Twins(), {}

    def digest(states: ModelStates) -> _ModelFile:
        return _ModelFile(states.count("global_steps"), _fragments(states, model, shapes, world_size))

    def read(path: Path) -> _ModelFile:
        if path == model.path:
            return digest(model)
        found = twins.read(folder.file(path.name))
        require_own_rank(path, found.saved_as)
        saved = found.original if isinstance(found, Twin) else found
        if saved.file not in parsed:
            parsed[saved.file] = digest(model_states_in(saved.tree, saved.file.path, has_crcs=saved.has_crcs))
        return replace(parsed[saved.file], twin=found if shapes and isinstance(found, Twin) else None)

    return read_each(paths, read)


def _fragments(states: ModelStates, first: ModelStates, shapes: Shapes, world_size: int) -> dict[str, SavedTensor]:
    fragments, firsts = (mapping_of(file.entries.get("frozen_param_fragments")) for file in (states, first))
    for name, shape in shapes.items():
        fragment = fragments.get(name)
        if not isinstance(fragment, SavedTensor):
            raise damaged(states.path, f"lacks its part of the frozen parameter {name!r}")
        if fragment.dtype is not firsts[name].dtype:
            message = (
                f"{states.path} holds {name!r} as {fragment.dtype}, but {first.path.name} as {firsts[name].dtype}."
            )
            raise MismatchError("stale_shard", message, "Copy the right file into place.", states.path)
        if fragment.numel != stripe_length(shape, world_size):
            raise UnsupportedError(
                "unsupported",
                f"{states.path} holds {fragment.numel:,} elements of the frozen parameter {name!r} {list(shape)}, "
                f"not one part in {world_size}: it is quantised, or partitioned in an unknown way.",
                (
                    UseOption(
                        "Pass {}.",
                        "exclude_frozen_parameters",
                        otherwise="Use `ckpt zero-to-fp32 --exclude-frozen-parameters`.",
                    ),
                    "Then take the frozen weights from the base model.",
                ),
                states.path,
            )
    return fragments


def _require_known_order(model: ModelStates, layout: OptimizerLayout, listing: object) -> None:
    if listing is None or (release(layout.version) < (0, 4, 4) and len(layout.param_groups) > 1):
        raise UnsupportedError(
            "unsupported",
            f"{model.path.parent} is a stage 3 checkpoint from before DeepSpeed 0.4.4, "
            "whose files do not say which slice belongs to which parameter.",
            "Load it in its training script with that release, and save it with `save_fp16_model`.",
            model.path,
        )


def _require_lengths(
    needed: int, by_rank: Sequence[LazyTensor], shards: Sequence[OptimizerShard], model: ModelStates
) -> None:
    for shard, vector in zip(shards, by_rank, strict=True):
        if vector.numel == needed and vector.dtype is by_rank[0].dtype:
            continue
        raise MismatchError(
            "stale_shard",
            f"{shard.path} holds {vector.numel:,} {vector.dtype} elements where the parameters "
            f"of {model.path.name} need {needed:,}.",
            "One of them is from another model. Copy the right file into place, or use another checkpoint.",
            shard.path,
        )
