"""Base + adapter as one map of lazy tensors. Every adapter tensor is used, or the plan fails."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ckpttools.adapters.adapter import Contents, Update, sort_tensors
from ckpttools.adapters.architecture import (
    POOLER,
    TASK_HEAD,
    adopt_language_head,
    adopt_pooler,
    adopt_task_head,
    replicate_layers,
    require_task_head,
)
from ckpttools.adapters.checks import warn_of_doubts, warn_of_unsaved_modules
from ckpttools.adapters.draft import Change, Draft
from ckpttools.adapters.embeddings import Rows, merge_vocabulary, require_rows_in_base
from ckpttools.adapters.experts import merge_experts, targets_experts
from ckpttools.adapters.rearranged import as_in_memory
from ckpttools.adapters.sums import weighed
from ckpttools.adapters.updates import updated_bias, updated_weight
from ckpttools.errors import UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.models.config import HEAD, main_dtype
from ckpttools.models.families.precision import kept_in_fp32
from ckpttools.models.families.spellings import COMPUTED_BUFFERS
from ckpttools.models.vocabulary import find_vocabulary
from ckpttools.tensors.dtypes import FLOAT32, DType
from ckpttools.tensors.lazy import LazyTensor, TensorMap, cast


def plan_merge(draft: Draft, tokens: int) -> Rows | None:
    """Make `draft` the merged model, not yet rounded. Returns its vocabulary's size, if any."""
    contents = sort_tensors(draft.adapter)
    updates = list(contents.updates)
    warn_of_unsaved_modules(contents.copies, draft)
    draft.missing_prefix = draft.names.missing_prefix([*(f"{u.module}.weight" for u in updates), *contents.copies])
    rows = plan_outline(contents, draft, tokens)
    warn_of_doubts(updates, draft)
    with as_in_memory(replace(contents, updates=[]), draft):
        _replace_whole_tensors(contents, draft)
    starts = dict(draft.tensors)
    with as_in_memory(replace(contents, copies={}), draft):
        _apply_updates(contents, draft)
    for name, start in starts.items():
        original, result = draft.originals.get(name), draft.tensors[name]
        if result is not original and not (name in draft.by_name and result is start):
            draft.tensors[name] = result = weighed(start, result, draft)
            draft.by_name[name] = Change(original, None if start is original else start, start, result)
    return rows


def finish_merge(draft: Draft, base: TensorMap, prefix: str, dtype: DType | None) -> None:
    """Round the merged model to `dtype` or as `base` is. A bare base that got a head takes the `prefix`."""
    draft.tensors = _rounded(draft, base, dtype)
    # A new pooler has the adapter's name for it, prefix and all.
    is_head = {
        name: bool(HEAD.fullmatch(name) or TASK_HEAD.fullmatch(name) or (POOLER.fullmatch(name) and name not in base))
        for name in draft.tensors
    }
    if prefix and any(is_head[name] for name in draft.tensors.keys() - base.keys()):
        # transformers 4 loads a file as the bare model or as the model with its head, never as a mixture.
        draft.tensors = {name if is_head[name] else prefix + name: tensor for name, tensor in draft.tensors.items()}


def plan_outline(contents: Contents, draft: Draft, tokens: int) -> Rows | None:
    """Do the part of the merge that changes the config: layers, the task's head and the vocabulary."""
    replicate_layers(draft)
    adopt_language_head(draft)
    stored = {name: copies.in_use for name, copies in contents.copies.items()}
    if head := {name: tensor for name, tensor in stored.items() if tensor and TASK_HEAD.fullmatch(name)}:
        adopt_task_head(head, draft)
        adopt_pooler({name: tensor for name, tensor in stored.items() if tensor and POOLER.fullmatch(name)}, draft)
        draft.index_names()
    require_task_head(draft)
    vocabulary = find_vocabulary(draft.tensors, draft.config)
    if vocabulary is None:
        require_rows_in_base(tokens, draft)
        return None
    return merge_vocabulary(contents, vocabulary, tokens, draft)


def _replace_whole_tensors(contents: Contents, draft: Draft) -> None:
    for name, copies in contents.copies.items():
        if copies.in_use is None or (name.endswith(COMPUTED_BUFFERS) and not draft.names.find(name)):
            continue
        if draft.names.find(name) is None and any(part.startswith("lora_") for part in name.split(".")):
            path = draft.adapter.model.path
            message = f"The adapter in {path} has {name}, which belongs to no kind of LoRA that ckpt knows."
            raise UnsupportedError("needs_peft", message, UseOption("Add {}.", "use_peft"), path)
        found = draft.require(name)
        if copies.in_use.shape != draft.tensors[found].shape:
            raise draft.misshapen(found, copies.in_use.shape, draft.tensors[found].shape)
        draft.tensors[found] = copies.in_use


def _apply_updates(contents: Contents, draft: Draft) -> None:
    by_module: dict[str, list[Update]] = defaultdict(list)
    for update in contents.updates:
        by_module[update.module].append(update)
    claims: dict[str, str] = {}
    for module, updates in by_module.items():
        if targets_experts(module, draft):
            merge_experts(updates, draft)
            continue
        # nn.MultiheadAttention keeps its three input projections as one parameter of its own.
        stem = f"{module}.in_proj_" if draft.names.find(f"{module}.in_proj_weight") else f"{module}."
        weight, bias = draft.require(f"{stem}weight"), draft.names.find(f"{stem}bias")
        if claims.setdefault(weight, module) != module:
            raise draft.wrong_base(f"its {claims[weight]} and {module} would both be the base's {weight}")
        is_stored = f"{stem}weight" in contents.copies
        for update in updates:
            draft.tensors[weight] = updated_weight(
                draft.tensors[weight], weight, update, draft, is_residual=draft.rules.base_is_residual or is_stored
            )
            if (result := updated_bias(draft.tensors[bias] if bias else None, update, draft)) and bias:
                draft.tensors[bias] = result


def _rounded(draft: Draft, base: TensorMap, dtype: DType | None) -> TensorMap:
    """Round each tensor, for the only time in the merge. Names that hold one tensor still do."""
    tensors, usual = draft.tensors, main_dtype(base) or FLOAT32
    kept = kept_in_fp32(base, draft.config, dtype, draft.log) if dtype else set()
    casts: dict[LazyTensor, LazyTensor] = {}
    for name, tensor in tensors.items():
        if tensor.dtype.is_float and tensor not in casts:
            casts[tensor] = cast(
                tensor, dtype if dtype and name not in kept else base[name].dtype if name in base else usual
            )
    return {name: casts.get(tensor, tensor) for name, tensor in tensors.items()}
