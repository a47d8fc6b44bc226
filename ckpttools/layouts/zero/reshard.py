"""A ZeRO checkpoint for another number of ranks: the trees of its files, with lazy tensors in them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from ckpttools.errors import UsageError
from ckpttools.fixes import UseOption
from ckpttools.formats.plan import plan_copy
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.formats.tree import Size, mapping_of
from ckpttools.layouts.layout import Ranks, ReadOptions, Resharded
from ckpttools.layouts.zero.consolidate import Reading, checked_masters, checked_ranks, is_unsharded
from ckpttools.layouts.zero.files import RankFiles, TagFiles
from ckpttools.layouts.zero.flat_groups import FlatGroup, Slot, flat_groups
from ckpttools.layouts.zero.flat_ranks import WholeGroup, flat_rank_tree, flat_vector
from ckpttools.layouts.zero.nvme import is_on_nvme
from ckpttools.layouts.zero.optimizer_state import optimizer_states, refusal, split_state
from ckpttools.layouts.zero.read import has_experts, model_files
from ckpttools.layouts.zero.stage3 import frozen_parameters, stage3_masters
from ckpttools.layouts.zero.states import (
    ModelStates,
    OptimizerLayout,
    OptimizerShard,
    Partitioning,
    Shapes,
    read_model_states,
    read_shard,
    release,
    shapes_of,
)
from ckpttools.layouts.zero.stripes import Stripes
from ckpttools.layouts.zero.universal import is_universal
from ckpttools.log import Log
from ckpttools.tensors.lazy import LazyTensor, Shape, TensorMap, Window
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.striped import stripe_length, unstripe

_DEFAULT_SUB_GROUP_SIZE = 10**9
_ALIGNMENT_BYTES = 16

Trees = Iterator[tuple[str, Any]]
"""File names with their contents, one at a time."""


def reshard_tag(files: TagFiles, world_size: int, options: ReadOptions, log: Log) -> Resharded:
    """Plan the rank files for `world_size` processes. Only the number of data-parallel ranks changes."""
    models, reading = model_files(files, trust_shards=options.trust_shards), Reading(False, options.trust_shards, log)
    if has_experts(files, models[0]):
        raise refusal(files.path, "is an expert-parallel (MoE) checkpoint")
    if is_universal(files):
        raise refusal(files.path, "is a universal checkpoint, which DeepSpeed loads on any number of ranks as it is")
    if is_on_nvme(models[0], files.folder):
        raise refusal(files.path, "has its optimizer on NVMe")
    if world_size % len(models):
        message = f"{files.path} is split over {len(models)} model-parallel ranks, which stay as they are."
        raise UsageError(message, UseOption(f"Give a {{}} that is a multiple of {len(models)}.", "world_size"))
    plans = {path.name: plan_copy(files.folder.file(path.name)) for path in files.layers.values()}
    for rank, model in enumerate(models):
        for name, tree in _reshard_ranks(files.of_mp_rank(rank), model, world_size // len(models), reading):
            plans[name] = plan_torch_file(tree, keep_views=True)
    batch = _configured_batch(models[0], reading.data_ranks)
    return Resharded(plans, reading.stage, reading.data_ranks * len(models), len(models), batch)


def rank_facts(files: TagFiles) -> Ranks | None:
    first = next(iter(files.mp_ranks.values()), None)
    if first is None or not (first.optimizer and first.model):
        return None
    model = read_model_states(files.folder.file(next(iter(first.model.values())).name))
    samples, steps = model.count("global_samples"), model.count("global_steps")
    return Ranks(len(files.mp_ranks), samples // steps if samples and steps and samples % steps == 0 else None)


def _configured_batch(model: ModelStates, data_ranks: int) -> int | None:
    config = mapping_of(model.entries.get("ds_config"))
    total, micro = config.get("train_batch_size"), config.get("train_micro_batch_size_per_gpu")
    steps = config.get("gradient_accumulation_steps", 1)
    if type(total) is int:
        return total
    return micro * steps * data_ranks if type(micro) is int and type(steps) is int else None


def _reshard_ranks(files: RankFiles, model: ModelStates, data_ranks: int, reading: Reading) -> Trees:
    """Yield the files of one model-parallel rank."""
    if is_unsharded(files, model):
        reading.data_ranks = model.count("dp_world_size") or 1
        yield model.path.name, model.entries | {"dp_world_size": data_ranks}
        return
    shards, layout = checked_ranks(files, model, reading)
    template = mapping_of(read_shard(files.folder.file(shards[0].path.name)).tree)
    is_stage3 = shards[0].partitioning is Partitioning.BY_PARAMETER
    is_recent = release(layout.version) >= (0, 7)
    if not is_recent or not isinstance(model.entries.get("param_shapes"), list):
        raise refusal(shards[0].path, "is from a DeepSpeed release before 0.7, which partitions differently")
    rewrite = _reshard_stage3 if is_stage3 else _reshard_flat
    yield from rewrite(files, model, shards, layout, template, data_ranks, reading)


def _reshard_flat(
    files: RankFiles,
    model: ModelStates,
    shards: Sequence[OptimizerShard],
    layout: OptimizerLayout,
    template: dict[Any, Any],
    data_ranks: int,
    reading: Reading,
) -> Trees:
    groups = flat_groups(model, shards, layout)
    checked_masters(groups, model, reading)
    states = _optimizer_states(files, model, shards)
    # BF16_Optimizer, which has no loss scaler, ignores the option.
    is_round_robin = model.config("zero_optimization", "round_robin_gradients") and layout.stage is not None
    is_aligned = model.config("zero_optimization", "parameter_alignment") and layout.stage is not None
    alignment = _ALIGNMENT_BYTES // (2 if model.is_half_precision else 4) if is_aligned else 1
    wholes = []
    for index, group in enumerate(groups):
        order = _reordered(group.slots, len(shards), data_ranks) if is_round_robin else group.slots
        slots = _aligned(order, alignment)
        vectors, scalars = split_state([state.get(index, {}) for state in states], shards, index)
        moments = {
            key: FlatGroup(
                [(p, Window(v, 0, t.shape)) for (p, t), v in zip(group.pieces, by_rank, strict=True)], group.slots
            )
            for key, by_rank in vectors.items()
        }
        rearranged = {key: flat_vector(slots, moment.tensors()) for key, moment in moments.items()}
        wholes.append(WholeGroup(slots, flat_vector(slots, group.tensors()), rearranged, scalars))
    listing = [_listing({slot.name: slot.shape for slot in whole.slots}) for whole in wholes]
    yield model.path.name, model.entries | {"dp_world_size": data_ranks, "param_shapes": listing}
    for rank in range(data_ranks):
        yield files.optimizer_path(rank, bf16=model.is_bf16).name, flat_rank_tree(template, wholes, rank, data_ranks)


def _optimizer_states(files: RankFiles, model: ModelStates, shards: Sequence[OptimizerShard]) -> list[dict[int, Any]]:
    return read_each(
        shards, lambda shard: optimizer_states(files.folder.file(shard.path.name), model, len(shard.masters))
    )


def round_robin(count: int, ranks: int) -> list[int]:
    """Return which parameter stands at each position, once they have been dealt out to the ranks like cards."""
    return sorted(range(count), key=lambda index: index % ranks)


def _reordered(slots: Sequence[Slot], old_ranks: int, new_ranks: int) -> list[Slot]:
    by_index = dict(zip(round_robin(len(slots), old_ranks), slots, strict=True))
    return [by_index[index] for index in round_robin(len(slots), new_ranks)]


def _aligned(order: Sequence[Slot], alignment: int) -> list[Slot]:
    slots, offset = [], 0
    for slot in order:
        slots.append(Slot(slot.name, offset + -offset % alignment, slot.shape))
        offset = slots[-1].end
    return slots


def _reshard_stage3(
    files: RankFiles,
    model: ModelStates,
    shards: Sequence[OptimizerShard],
    layout: OptimizerLayout,
    template: dict[Any, Any],
    data_ranks: int,
    reading: Reading,
) -> Trees:
    masters = stage3_masters(model, shards, layout, files.folder)
    old = [shapes_of(shapes, model.path) for shapes in model.entries["param_shapes"]]
    states = _optimizer_states(files, model, shards)
    moments: dict[str, TensorMap] = {}
    scalars_of: dict[str, dict[Any, Any]] = {}
    for index, shapes in enumerate(old):
        vectors, scalars = split_state([state.get(index, {}) for state in states], shards, index)
        scalars_of |= dict.fromkeys(shapes, scalars)
        for key, by_rank in vectors.items():
            moments.setdefault(key, {}).update(unstripe(shapes, by_rank))
    if [shapes for group in _sub_groups(model, layout, old, len(shards)) for shapes in group] != old:
        raise refusal(shards[0].path, "has sub-groups that its sub_group_size does not explain")
    by_group = _sub_groups(model, layout, old, data_ranks)
    new = [shapes for group in by_group for shapes in group]
    frozen = frozen_parameters(model, files, len(shards), Log(), trust=reading.trust_shards)

    def stripes(tensors: TensorMap, shapes: Shapes) -> Stripes:
        return Stripes([tensors[name] for name in shapes], data_ranks)

    flat = [stripes(masters, shapes) for shapes in new]
    moving = [{key: stripes(t, shapes) for key, t in moments.items() if shapes.keys() <= t.keys()} for shapes in new]
    numbers = iter(range(len(new)))
    param_groups = [
        old | {"params": [next(numbers) for _ in own]} for old, own in zip(layout.param_groups, by_group, strict=True)
    ]
    for rank in range(data_ranks):
        # A copy of a scalar for each sub-group: an optimizer counts its steps in place.
        state = {
            index: _own_copies(scalars_of[next(iter(shapes))]) | {k: v.of_rank(rank) for k, v in moving[index].items()}
            for index, shapes in enumerate(new)
        }
        outer = template["optimizer_state_dict"]
        inner = outer["optimizer_state_dict"] | {
            "state": {i: s for i, s in state.items() if s},
            "param_groups": param_groups,
        }
        changes = {"partition_count": data_ranks, "optimizer_state_dict": inner}
        changes[Partitioning.BY_PARAMETER.value] = [vector.of_rank(rank) for vector in flat]
        yield files.optimizer_path(rank, bf16=model.is_bf16).name, template | {"optimizer_state_dict": outer | changes}
        # Client state and buffers can differ by rank, so each new rank inherits from an old one.
        source = files.model.get(rank % len(shards), model.path)
        entries = (model if source == model.path else read_model_states(files.folder.file(source.name))).entries
        changes = {"dp_world_size": data_ranks, "param_shapes": list(map(_listing, new))}
        if frozen:
            fragments = ((name, Stripes([tensor], data_ranks).of_rank(rank)) for name, tensor in frozen.items())
            changes["frozen_param_fragments"] = OrderedDict(fragments)
        yield files.model_path(rank, stage3=True).name, entries | changes


def _sub_groups(model: ModelStates, layout: OptimizerLayout, old: list[Shapes], ranks: int) -> list[list[Shapes]]:
    """Return the sub-groups that DeepSpeed forms of each optimizer group on this many ranks.

    Each has one dtype, and is closed once a rank's part of it reaches `sub_group_size`.
    """
    limit = model.config("zero_optimization", "sub_group_size") or _DEFAULT_SUB_GROUP_SIZE

    def dtype_of(shapes: Shapes) -> object:
        return getattr(model.module.get(next(iter(shapes))), "dtype", None)

    by_group = []
    for group in layout.param_groups:
        sub_groups: list[Shapes] = []
        for _, alike in groupby((old[index] for index in group["params"]), dtype_of):
            filled = float("inf")
            for name, shape in (item for shapes in alike for item in shapes.items()):
                if filled >= float(limit):
                    sub_groups.append({})
                    filled = 0
                sub_groups[-1][name] = shape
                filled += stripe_length(shape, ranks)
        by_group.append(sub_groups)
    return by_group


def _own_copies(scalars: dict[Any, Any]) -> dict[Any, Any]:
    return {key: Window(value, 0, ()) if isinstance(value, LazyTensor) else value for key, value in scalars.items()}


def _listing(shapes: dict[str, Shape]) -> OrderedDict[str, Size]:
    return OrderedDict((name, Size(shape)) for name, shape in shapes.items())
