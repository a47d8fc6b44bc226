"""Signs, from small samples, that a merge which fits is still not what the user wants."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ckpttools.adapters.adapter import Copies, Update
from ckpttools.adapters.draft import Draft
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.tensors.dtypes import FLOAT32, Array, DType, from_float32, to_float32
from ckpttools.tensors.lazy import LazyTensor, cast
from ckpttools.tensors.matrices import row_length
from ckpttools.tensors.stream import blocks, peek
from ckpttools.wording import counted, listed

_SAMPLED_ROWS = 15
_SAMPLED_WEIGHTS = 8
_SAMPLE_ELEMENTS = 1 << 14
# A run in bf16 moves a row of an fp32 base by 0.2 % of its length.
_ROUNDING_DISTANCE = 0.01
# bf16 loses this share of an update that is half a percent of the weights.
_LARGE_ROUNDING_LOSS = 0.3
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def require_same_rows(name: str, copies: Copies, base: LazyTensor, draft: Draft) -> None:
    """Compare the adapter's frozen copy with the base. Nothing else tells a base from another of the same shape."""
    frozen = copies.original or copies.beneath
    if frozen and not draft.rules.trust_base and (distance := _distance(frozen, base)) > _ROUNDING_DISTANCE:
        evidence = f"its frozen copy of {name} differs from the base's by {distance:.0%}"
        raise draft.wrong_base(evidence, UseOption("To merge into this one all the same, add {}.", "trust_base"))
    if not frozen and copies.plain and (distance := _distance(copies.plain, base)) > _ROUNDING_DISTANCE:
        draft.log.warn(
            f"The adapter's {name} differs from the base's by {distance:.0%}, and replaces it. "
            "Unless it was trained outside `modules_to_save`, this is the wrong base."
        )


def warn_of_doubts(updates: Sequence[Update], draft: Draft) -> None:
    config = draft.adapter.config
    second_factors = [
        t for u in updates for part, t in u.parts.items() if part in ("lora_B.weight", "lora_embedding_A")
    ]
    warn_if_untrained(second_factors, draft.log)
    is_lora = config.peft_type == "LORA" and config.release < (0, 22) and config.tool is None
    if is_lora and (unsure := [u.module for u in updates if len(set(config.alphas(u.module))) > 1]):
        draft.log.warn(
            f"Several keys of alpha_pattern match {listed(unsure, 2)}, and the first is used. This PEFT release "
            f"sorted them on saving: check that {config.path} has them in the training script's order."
        )
    if not any(config.fields.get(field) for field in ("layers_to_transform", "exclude_modules")):
        _warn_of_skipped_layers(updates, draft)
    for name, frozen in list(draft.adapter.frozen.items())[:_SAMPLED_WEIGHTS]:
        if (found := draft.names.find(name)) and _distance(frozen, draft.tensors[found]) > _ROUNDING_DISTANCE:
            draft.log.warn(
                f"The checkpoint's frozen {name} differs from the base's, which is used. "
                "Either the LoRA had been folded into it before the save, or this is the wrong base."
            )
            break


def warn_if_untrained(second_factors: Sequence[LazyTensor], log: Log) -> None:
    if second_factors and not any(_values(t, *block).any() for t in second_factors for block in blocks(t)):
        log.warn("Every lora_B is zero, so the LoRA changes nothing: it was saved before any training.")


def measured_rounding(changes: dict[LazyTensor, LazyTensor], dtype: DType, log: Log) -> float | None:
    """Return the share of the update that rounding to `dtype` spoils, and warn if it is large."""
    loss = None if dtype is FLOAT32 else _rounding_loss(changes, dtype)
    if loss is not None and loss > _LARGE_ROUNDING_LOSS:
        log.warn(
            f"The update is small beside the weights, and rounding to {dtype} makes an error of {loss:.0%} of it.",
            UseOption("{} keeps all of it.", "dtype", "fp32"),
        )
    return loss


@np.errstate(all="ignore")
def _rounding_loss(changes: dict[LazyTensor, LazyTensor], dtype: DType) -> float | None:
    """Return the error of rounding to `dtype`, as a share of the update, in a few of the weights."""
    errors = updates = 0.0
    for result in list(changes)[:: -(-len(changes) // _SAMPLED_WEIGHTS) or 1]:
        sample = 0, min(result.numel, _SAMPLE_ELEMENTS)
        exact = _values(result, *sample)
        errors += float(np.square(to_float32(from_float32(exact, dtype), dtype) - exact).sum())
        updates += float(np.square(exact - _values(changes[result], *sample)).sum())
    return round((errors / updates) ** 0.5, 4) if updates and np.isfinite(errors + updates) else None


def warn_of_unsaved_modules(copies: dict[str, Copies], draft: Draft) -> None:
    config = draft.adapter.config
    saved = {name for name in config.names("modules_to_save") if any(f"{name}." in key for key in copies)}
    lacking = [name for name in config.names("modules_to_save") if name not in saved]
    if lost := [name for name in lacking if any(f".{name}." in f".{key}" for key in draft.tensors)]:
        draft.log.warn(
            f"modules_to_save lists {listed(lost)}, but the adapter has no tensors for that, so the base's are kept.",
            UseOption("If they were trained, pass the run's ZeRO checkpoint as {}.", "adapter"),
        )


def _warn_of_skipped_layers(updates: Sequence[Update], draft: Draft) -> None:
    """Warn of a base with layers to spare. A short name in `target_modules` reaches all, so it is a deeper model."""
    short_names = tuple(f".{name}.weight" for name in draft.adapter.config.names("target_modules") if "." not in name)
    adapted = {found for update in updates if (found := draft.names.find(f"{update.module}.weight"))}
    alike = defaultdict(list)
    for name in (name for name in draft.tensors if name.endswith(short_names)):
        alike[_NUMBER.sub("", name)].append(name)
    if skipped := [name for names in alike.values() if adapted & set(names) for name in names if name not in adapted]:
        draft.log.warn(
            f"target_modules covers {counted(len(skipped), 'weight')} of the base for which the adapter has nothing "
            f"({listed(skipped, 2)}). It may have been trained on a model with fewer layers."
        )


@np.errstate(all="ignore")
def _distance(first: LazyTensor, second: LazyTensor) -> float:
    """Return the median relative distance of some rows. A script may set a few by hand before training."""
    if not (first.numel and second.numel and first.shape and second.shape) or first.shape[1:] != second.shape[1:]:
        return 0.0
    columns, distances = row_length(first), []
    for row in np.linspace(0, min(first.shape[0], second.shape[0]) - 1, _SAMPLED_ROWS).astype(int).tolist():
        one, other = _values(first, row * columns, columns), _values(second, row * columns, columns)
        distances.append(float(np.linalg.norm(one - other) / (np.linalg.norm(other) or 1)))
    return sorted(distances)[len(distances) // 2]


def _values(tensor: LazyTensor, start: int, count: int) -> Array:
    return peek(cast(tensor, FLOAT32), start, count)
