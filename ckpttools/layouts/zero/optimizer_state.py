"""Which optimizer state can move to other ranks: only what is known to lie element for element like the weights."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ckpttools.errors import UnsupportedError
from ckpttools.formats.flatten import flatten
from ckpttools.formats.scalars import scalar
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.zero.flat_ranks import share_length
from ckpttools.layouts.zero.states import ModelStates, OptimizerShard, Partitioning, read_shard
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.lazy import LazyTensor

# Of torch's and DeepSpeed's optimizers, then AdEMAMix, AdaBelief, Adan, Sophia, schedule-free and Kahan summation.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"),
    *("acc_delta", "sum", "ax", "prev", "step_size"),
    *("exp_avg_slow", "exp_avg_var", "exp_avg_diff", "neg_pre_grad", "hessian", "z", "kahan_comp", "compensation"),
}


def optimizer_states(file: SourceFile, model: ModelStates, groups: int) -> dict[int, Any]:
    """Return one rank's optimizer state by group. Raises if the file holds state that would not move with it."""
    outer = mapping_of(read_shard(file).tree)["optimizer_state_dict"]
    inner_key = "base_optimizer_state" if "base_optimizer_state" in outer else "optimizer_state_dict"
    inner = outer.get(inner_key)
    states = dict(enumerate(inner)) if isinstance(inner, list) else mapping_of(mapping_of(inner).get("state"))
    if Partitioning.BY_PARAMETER.value not in outer and _uses_muon(model, inner):
        raise refusal(file.path, "holds Muon's momentum, which stages 1 and 2 keep for whole matrices, not for slices")
    if strays := [key for key, state in states.items() if state and key not in range(groups)]:
        raise refusal(file.path, f"holds optimizer state under {strays[0]!r}, which is none of its parameter groups")
    moved = {inner_key, *(partitioning.value for partitioning in Partitioning)}
    rest = {key: value for key, value in outer.items() if key not in moved}
    rest |= {key: value for key, value in mapping_of(inner).items() if key != "state"}
    if unknown := [name for name, tensor in flatten(rest, file.path).tensors.items() if tensor.numel > 1]:
        raise refusal(file.path, f"holds {unknown[0]}, whose layout ckpt does not know")
    return states


def split_state(
    by_rank: Sequence[dict[Any, Any]], shards: Sequence[OptimizerShard], group: int
) -> tuple[dict[str, list[LazyTensor]], dict[Any, Any]]:
    """Split one group's optimizer state into each rank's part of every vector, and the scalars that all share."""
    vectors = [key for key, value in by_rank[0].items() if isinstance(value, LazyTensor) and value.shape]
    scalars = {key: value for key, value in by_rank[0].items() if key not in vectors}
    lengths = [shard.masters[group][0].numel for shard in shards]
    # Stages 1 and 2 save the padding of the moments, but not of the weights.
    is_padded = shards[0].partitioning is not Partitioning.BY_PARAMETER
    padded = share_length(sum(lengths), len(shards)) if is_padded else None
    for shard, state, length in zip(shards, by_rank, lengths, strict=True):
        if state.keys() != by_rank[0].keys():
            raise refusal(shard.path, f"lacks optimizer state that {shards[0].path.name} has, or has more")
        for key in vectors:
            is_like_weights = isinstance(state[key], LazyTensor) and state[key].shape in ((length,), (padded,))
            if key not in _ELEMENTWISE or not is_like_weights or not state[key].dtype.is_float:
                why = "is quantised or not known to be laid out like the weights"
                raise refusal(shard.path, f"holds optimizer state {key!r} that {why}")
        if own := [key for key, value in scalars.items() if not _is_same_number(value, state[key])]:
            raise refusal(shard.path, f"holds optimizer state {own[0]!r} that belongs to its own slice of the weights")
    return {key: [state[key] for state in by_rank] for key in vectors}, scalars


def refusal(path: Path, why: str) -> UnsupportedError:
    fix = "Resume on the same number of ranks, or take the weights alone with `ckpt zero-to-fp32`."
    return UnsupportedError("unsupported", f"{path} {why}, so it cannot be resharded.", fix, path)


def _uses_muon(model: ModelStates, inner: object) -> bool:
    groups = mapping_of(inner).get("param_groups")
    is_flagged = isinstance(groups, list) and any(mapping_of(group).get("use_muon") for group in groups)
    return is_flagged or "muon" in str(model.config("optimizer", "type")).lower()


def _is_same_number(first: object, second: object) -> bool:
    return first is second is None or (scalar(first) is not None and scalar(first) == scalar(second))
