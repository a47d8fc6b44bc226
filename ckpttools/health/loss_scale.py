"""Judging fp16's dynamic loss scale. A run whose scale has collapsed skips its updates, yet every weight is finite."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckpttools.formats.scalars import scalar
from ckpttools.formats.tree import attributes_of, mapping_of

_USUAL_START = 65536.0
_RECENT_STEPS = 20
_SETTLED_STEPS = 10
_COLLAPSE_FACTOR = 16


@dataclass(frozen=True)
class LossScale:
    scale: float
    floor: float
    quiet_steps: float
    """The steps since the scale last changed or a step overflowed."""


def loss_scale_in(tree: Any) -> LossScale | None:
    """Find the loss scale in a `scaler.pt`, or in a file of DeepSpeed's, Lightning's or Megatron's."""
    top = mapping_of(tree)
    for state in (top, *(mapping_of(top.get(name)) for name in ("MixedPrecision", "MixedPrecisionPlugin"))):
        if "_growth_tracker" in state and (scale := scalar(state.get("scale"))) is not None:
            return LossScale(scale, 1.0, scalar(state["_growth_tracker"]) or 0)
    optimizer = mapping_of(top.get("optimizer_state_dict") or top.get("optimizer"))
    scaler = mapping_of(optimizer.get("grad_scaler"))
    if "hysteresis_tracker" in scaler and (scale := scalar(scaler.get("scale"))) is not None:
        return LossScale(scale, 1.0, scalar(scaler.get("growth_tracker")) or 0)
    state = attributes_of(optimizer.get("loss_scaler")) or optimizer
    scale, now, overflow = (scalar(state.get(key)) for key in ("cur_scale", "cur_iter", "last_overflow_iter"))
    if not optimizer.get("dynamic_loss_scale") or scale is None or now is None or overflow is None:
        return None
    return LossScale(scale, scalar(state.get("min_scale")) or 1.0, now - 1 - overflow)


class ScaleHistory:
    """The loss scale of a run's good saves so far. A start from 2**32 skips many steps, so only settled ones count."""

    def __init__(self) -> None:
        self.reference: float | None = None

    def has_collapsed(self, saved: LossScale) -> bool:
        if not saved.scale >= saved.floor:
            return True
        lowest_sound = max(saved.floor, (self.reference or 0) / _COLLAPSE_FACTOR)
        return saved.quiet_steps < _RECENT_STEPS and saved.scale <= lowest_sound

    def fell_recently(self, saved: LossScale) -> bool:
        return saved.quiet_steps < _RECENT_STEPS and saved.scale < (self.reference or 0)

    def accept(self, saved: LossScale) -> None:
        """Take the scale of a good save as the one to compare with."""
        if saved.quiet_steps >= _SETTLED_STEPS:
            self.reference = min(saved.scale, _USUAL_START)
