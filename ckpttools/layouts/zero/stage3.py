"""Stage 3: each parameter is cut on its own, into one equal stripe per rank."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ckpttools.errors import MismatchError, UnsupportedError, damaged
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.zero.files import RankFiles
from ckpttools.layouts.zero.ranks import missing_ranks, require_one_save
from ckpttools.layouts.zero.states import (
    ModelStates,
    OptimizerLayout,
    OptimizerShard,
    Shapes,
    read_model_states,
    release,
    shapes_of,
)
from ckpttools.tensors.lazy import Joined, LazyTensor, Striped, TensorMap
from ckpttools.wording import listed

# Model files that nothing is needed from are read only to compare their step, and only up to this many tensors.
_TENSORS_READ_TO_COMPARE = 5000


def stripe_length(shape: Sequence[int], world_size: int) -> int:
    return -(-math.prod(shape) // world_size)


def stage3_masters(model: ModelStates, shards: Sequence[OptimizerShard], layout: OptimizerLayout) -> TensorMap:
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
    for shapes, by_rank in zip(sub_groups, vectors, strict=True):
        _require_lengths(shapes, by_rank, shards, model)
        masters |= unstripe(shapes, by_rank)
    return masters


def unstripe(shapes: Shapes, by_rank: Sequence[LazyTensor]) -> TensorMap:
    tensors: TensorMap = {}
    offset = 0
    for name, shape in shapes.items():
        stripe = stripe_length(shape, len(by_rank))
        tensors[name] = Striped(by_rank, offset, stripe, shape)
        offset += stripe
    return tensors


def frozen_parameters(
    model: ModelStates, files: RankFiles, world_size: int, warnings: list[str], *, trust: bool
) -> TensorMap:
    """Each rank's model file holds its stripe of every frozen parameter."""
    shapes = model.frozen_shapes
    paths = [files.model_path(rank, stage3=True) for rank in range(world_size)]
    present = [files.model[rank] for rank in range(world_size) if rank in files.model]
    if missing := [path for rank, path in enumerate(paths) if rank not in files.model]:
        if shapes:
            raise missing_ranks(missing, world_size)
        names = listed(path.name for path in missing)
        warnings.append(f"The weights are complete, but training cannot resume without {names}.")
    if not shapes:
        present = present[: 1 + _TENSORS_READ_TO_COMPARE // max(1, len(model.module))]
    steps, fragments = {}, []
    for path in present:
        states = model if path == model.path else read_model_states(path)
        steps[path] = {"step": states.count("global_steps")}
        fragments.append(_fragments(states, shapes, world_size))
    if not trust:
        require_one_save(steps)
    return {name: unstripe({name: shape}, [rank[name] for rank in fragments])[name] for name, shape in shapes.items()}


def _fragments(states: ModelStates, shapes: Shapes, world_size: int) -> TensorMap:
    fragments = mapping_of(states.entries.get("frozen_param_fragments"))
    for name, shape in shapes.items():
        fragment = fragments.get(name)
        if not isinstance(fragment, LazyTensor):
            raise damaged(states.path, f"lacks its part of the frozen parameter {name!r}")
        if fragment.numel != stripe_length(shape, world_size):
            raise UnsupportedError(
                "unsupported",
                f"{states.path} holds {fragment.numel:,} elements of the frozen parameter {name!r} {list(shape)}, "
                f"not one part in {world_size}: it is quantised, or partitioned in an unknown way.",
                "Pass `--exclude-frozen-parameters`, and take the frozen weights from the base model.",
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
    shapes: Shapes, by_rank: Sequence[LazyTensor], shards: Sequence[OptimizerShard], model: ModelStates
) -> None:
    needed = sum(stripe_length(shape, len(shards)) for shape in shapes.values())
    for shard, vector in zip(shards, by_rank, strict=True):
        if vector.numel == needed and vector.dtype is by_rank[0].dtype:
            continue
        if not vector.numel and (shard.path.parent / "offloaded_tensors").is_dir():
            raise UnsupportedError(
                "unsupported",
                f"{shard.path} holds no master weights: NVMe offload left them in offloaded_tensors/.",
                "Resume the run and save with `save_16bit_model`, or with `offload_optimizer.device` set to cpu.",
                shard.path,
            )
        raise MismatchError(
            "stale_shard",
            f"{shard.path} holds {vector.numel:,} {vector.dtype} elements where the parameters "
            f"of {model.path.name} need {needed:,}.",
            "One of them is from another model. Copy the right file into place, or use another checkpoint.",
            shard.path,
        )
