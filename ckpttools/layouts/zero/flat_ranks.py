"""Stages 1 and 2 the other way: from whole groups to the optimizer file of one rank."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ckpttools.formats.tree import Global, Inert
from ckpttools.layouts.zero.flat_groups import Slot
from ckpttools.layouts.zero.states import Partitioning
from ckpttools.tensors.lazy import Joined, LazyTensor, TensorMap, Window
from ckpttools.tensors.strided import zeros

_FRAGMENT_ADDRESS = Global("deepspeed.utils.tensor_fragment", "fragment_address")


@dataclass(frozen=True)
class WholeGroup:
    slots: Sequence[Slot]
    master: LazyTensor
    vectors: TensorMap
    """Optimizer state that is laid out like the master weights, such as Adam's moments."""
    scalars: dict[Any, Any]
    """The rest of the optimizer state, such as the step."""


def flat_vector(slots: Sequence[Slot], tensors: TensorMap) -> LazyTensor:
    """Join the tensors at their slots, with zeros between."""
    parts: list[LazyTensor] = []
    end = 0
    for slot in slots:
        tensor = tensors[slot.name]
        parts += [zeros(tensor.dtype, slot.offset - end), tensor] if slot.offset > end else [tensor]
        end = slot.end
    return Joined(parts)


def share_length(length: int, world_size: int) -> int:
    """Return each rank's part of a group, which is padded to a multiple of twice the number of ranks."""
    return 2 * math.ceil(length / (2 * world_size))


def flat_rank_tree(
    template: dict[Any, Any], groups: Sequence[WholeGroup], rank: int, world_size: int
) -> dict[Any, Any]:
    """Build one rank's tree. What does not depend on the rank comes from `template`, any rank's tree of that save."""
    old = template["optimizer_state_dict"]
    is_elastic = isinstance(old["base_optimizer_state"], list)
    # BF16_Optimizer, which has no loss scaler, saves the padding and books all of it to the last rank.
    saves_padding = "loss_scaler" not in old
    masters, states, paddings, mappings = [], [], [], []
    for group in groups:
        share = share_length(group.master.numel, world_size)
        start = min(rank * share, group.master.numel)
        used = min(share, group.master.numel - start)
        masters.append(_cut(group.master, start, used, share if saves_padding else used))
        vectors = {key: _cut(v, start, used, used if is_elastic else share) for key, v in group.vectors.items()}
        states.append(group.scalars | vectors)
        total_padding = share * world_size - group.master.numel
        paddings.append(total_padding * (rank == world_size - 1) if saves_padding else share - used)
        mappings.append(_fragments(group.slots, start, used))
    by_group = {index: state for index, state in enumerate(states) if state}
    changes = {
        "base_optimizer_state": states if is_elastic else old["base_optimizer_state"] | {"state": by_group},
        Partitioning.BY_GROUP.value: masters,
        "group_paddings": paddings,
        "partition_count": [world_size] * len(groups),
        "param_slice_mappings": mappings,
        "param_alignment_paddings": [_gaps(group.slots) for group in groups],
    }
    return template | {"optimizer_state_dict": old | {key: value for key, value in changes.items() if key in old}}


def _cut(vector: LazyTensor, start: int, used: int, length: int) -> LazyTensor:
    return Joined([Window(vector, start, (used,)), zeros(vector.dtype, length - used)])


def _gaps(slots: Sequence[Slot]) -> list[int]:
    return [after.offset - slot.end for slot, after in pairwise(slots)] + [0]


def _fragments(slots: Sequence[Slot], start: int, length: int) -> OrderedDict[str, Inert]:
    fragments = OrderedDict()
    for slot in slots:
        first, last = max(slot.offset, start), min(slot.end, start + length)
        if first < last:
            state = {"numel": last - first, "start": first - start}
            fragments[slot.name] = Inert(_FRAGMENT_ADDRESS, via_new=True, state=state)
    return fragments
