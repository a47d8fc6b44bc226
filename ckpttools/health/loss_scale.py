"""Judging fp16's dynamic loss scale. A run whose scale has collapsed skips its updates, yet every weight is finite."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckpttools.formats.tree import attributes_of, mapping_of
from ckpttools.layouts.zero.states import scalar

_USUAL_START = 65536.0
_RECENT_STEPS = 20
_SETTLED_STEPS = 10
_COLLAPSE_FACTOR = 16


@dataclass(frozen=True)
class LossScale:
    scale: float
    floor: float
    quiet_steps: float
    """Since the scale last changed or a step overflowed."""


def loss_scale_in(tree: Any) -> LossScale | None:
    """From the tree of a `scaler.pt`, a ZeRO optimizer file, a stage 0 model file or a Lightning file."""
    top = mapping_of(tree)
    for state in (top, *(mapping_of(top.get(name)) for name in ("MixedPrecision", "MixedPrecisionPlugin"))):
        if "_growth_tracker" in state and (scale := scalar(state.get("scale"))) is not None:
            return LossScale(scale, 1.0, scalar(state["_growth_tracker"]) or 0)
    optimizer = mapping_of(top.get("optimizer_state_dict") or top.get("optimizer"))
    state = attributes_of(optimizer.get("loss_scaler")) or optimizer
    scale, now, overflow = (scalar(state.get(key)) for key in ("cur_scale", "cur_iter", "last_overflow_iter"))
    if not optimizer.get("dynamic_loss_scale") or scale is None or now is None or overflow is None:
        return None
    return LossScale(scale, scalar(state.get("min_scale")) or 1.0, now - 1 - overflow)


class ScaleHistory:
    """Feed it a run's checkpoints in order. A start from 2**32 skips many steps, so only settled scales count."""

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
        """Call for a good checkpoint."""
        if saved.quiet_steps >= _SETTLED_STEPS:
            self.reference = min(saved.scale, _USUAL_START)
