"""Scaling what an adapter adds to a tensor, and adding up what several adapters do to one base."""

from __future__ import annotations

from collections.abc import Sequence

from ckpttools.adapters.draft import Change, Draft
from ckpttools.errors import UnsupportedError
from ckpttools.models.config import Config
from ckpttools.models.vocabulary import with_rows
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.tensors.low_rank import LowRankSum
from ckpttools.tensors.matrices import append_rows, row_length, slice_rows
from ckpttools.tensors.stream import same_values
from ckpttools.tensors.strided import zeros
from ckpttools.tensors.weighted import WeightedSum

_UNSET = object()


def weighed(start: LazyTensor, result: LazyTensor, draft: Draft) -> LazyTensor:
    """Return `start` plus the adapter's weight times what its update added."""
    weight = draft.rules.weight
    if weight == 1 or result is start:
        return result
    if isinstance(result, LowRankSum) and result.base is start:
        scaled: LazyTensor = LowRankSum(start, [product.times(weight) for product in result.products])
    else:
        scaled = WeightedSum([(1 - weight, start), (weight, result)])
    if draft.changes.pop(result, None) is not None:
        draft.changes[scaled] = start
    return scaled


def add_up(drafts: Sequence[Draft], base_config: Config, rows: int | None) -> None:
    """Make the last draft the base plus the changes of all. `rows` is the vocabulary's size, if one changed it."""
    last = drafts[-1]
    for draft in drafts:
        if draft.adapter.config.fields.get("layer_replication") != last.adapter.config.fields.get("layer_replication"):
            raise cannot_be_summed(draft, last, "they differ in layer_replication")
    config = _merged_config(base_config, [(draft, draft.config) for draft in drafts])
    if config.get("scale_decoder_outputs") != base_config.get("scale_decoder_outputs"):
        _require_untouched_if_tied(drafts)
    removed = {name: draft for draft in drafts for name in draft.originals.keys() - draft.tensors.keys()}
    tensors: TensorMap = {name: t for draft in drafts for name, t in draft.tensors.items() if name not in removed}
    sums: dict[tuple[LazyTensor, ...], LazyTensor] = {}
    for name in [*tensors, *removed]:
        changes = [(draft, draft.by_name[name]) for draft in drafts if name in draft.by_name]
        if name in removed:
            if idle := [draft for draft, change in changes if change.is_trained and draft is not removed[name]]:
                raise cannot_be_summed(idle[0], removed[name], f"one changes {name}, which the other's model lacks")
        elif changes:
            # Names that are tied in every draft stay tied.
            if (key := tuple(change.result for _, change in changes)) not in sums:
                total = _summed(name, changes, last)
                sums[key] = with_rows(total, rows) if rows and changes[0][1].has_token_rows else total
            tensors[name] = sums[key]
    last.tensors, last.config = tensors, config


def cannot_be_summed(first: Draft, second: Draft, reason: str) -> UnsupportedError:
    one, other = first.adapter.model.path, second.adapter.model.path
    return UnsupportedError(
        "unsummable",
        f"The adapters in {one} and {other} cannot be summed: {reason}.",
        "If one was trained on top of the other, merge that one second, with the first merge as its base.",
        other,
    )


def _summed(name: str, changes: list[tuple[Draft, Change]], into: Draft) -> LazyTensor:
    saved = [(draft, change, change.saved) for draft, change in changes if change.saved and change.replaces_base]
    for draft, _, tensor in saved[1:]:
        if not same_values(tensor, saved[0][2]):
            raise cannot_be_summed(saved[0][0], draft, f"each has a {name} of its own")
    lead = saved[0][1] if saved else max((change for _, change in changes), key=lambda change: change.start.numel)
    total = lead.result
    for _, change in changes:
        if change is not lead and change.result is not change.start:
            total = _plus(total, change)
    if total is not lead.start:
        into.changes.pop(lead.result, None)
        into.changes[total] = lead.start
    return total


def _plus(total: LazyTensor, change: Change) -> LazyTensor:
    start, result = change.start, change.result
    if start.shape != total.shape:  # An update adds nothing to the rows of tokens that its training did not have.
        start, result = (_cut_or_padded(tensor, total.shape[0]) for tensor in (start, result))
    if not (isinstance(result, LowRankSum) and result.base is start):
        return WeightedSum([(1, total), (1, result), (-1, start)])
    if isinstance(total, LowRankSum):
        return LowRankSum(total.base, [*total.products, *result.products])
    return LowRankSum(total, result.products)


def _cut_or_padded(tensor: LazyTensor, rows: int) -> LazyTensor:
    if rows <= tensor.shape[0]:
        return slice_rows(tensor, 0, rows)
    return append_rows(tensor, zeros(FLOAT32, row_length(tensor)), rows - tensor.shape[0])


def _merged_config(base: Config, configs: list[tuple[Draft, Config]]) -> Config:
    """Return the base's config with every draft's changes. Two different changes to one setting are an error."""
    merged = {}
    for key in dict.fromkeys(key for _, config in configs for key in config):
        values = [(draft, config.get(key, _UNSET)) for draft, config in configs]
        changed = [(draft, value) for draft, value in values if value != base.get(key, _UNSET)]
        if isinstance(base.get(key), dict) and key.endswith("_config") and changed:
            merged[key] = _merged_config(base[key], changed)
        elif odd := [(draft, value) for draft, value in changed if value != changed[0][1]]:
            raise cannot_be_summed(changed[0][0], odd[0][0], f"they need different values of {key} in the config")
        elif (value := changed[0][1] if changed else base[key]) is not _UNSET:
            merged[key] = value
    return merged


def _require_untouched_if_tied(drafts: Sequence[Draft]) -> None:
    """T5's head is scaled when it is untied, so an update of the tied one no longer fits it."""
    untied = next(draft for draft in drafts if draft.config.get("scale_decoder_outputs") is False)
    for draft in drafts:
        if draft is not untied and any(c.has_token_rows and c.is_trained for c in draft.by_name.values()):
            raise cannot_be_summed(untied, draft, "both change T5's embedding or head, and one unties them")
