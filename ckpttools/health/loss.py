"""Judging a loss curve."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

_LEVEL_ENTRIES = 5
_NOISE_ENTRIES = 50
_FEWEST_ENTRIES = 10
_WELL_ABOVE_ZERO = 0.01


@dataclass(frozen=True)
class Divergence:
    level: float
    best: float
    best_index: int


def find_divergence(losses: Sequence[float]) -> Divergence | None:
    """Whether the curve now stands well above the best level that it has held. A spike that has subsided passes."""
    finite = [(index, loss) for index, loss in enumerate(losses) if math.isfinite(loss)]
    values = [loss for _, loss in finite]
    if len(values) < _FEWEST_ENTRIES:
        return None
    levels = {end: median(values[end - _LEVEL_ENTRIES : end]) for end in range(_LEVEL_ENTRIES, len(values) + 1)}
    best_end = min(levels, key=levels.__getitem__)
    level, best = levels[len(values)], levels[best_end]
    noise = median(abs(b - a) for a, b in pairwise(values[max(0, best_end - _NOISE_ENTRIES) : best_end]))
    # Half of the best level means nothing once that is near zero, so the rise must also show on the whole curve.
    visible = 0.05 * (levels[_LEVEL_ENTRIES] - best)
    if level <= best + max(0.5 * abs(best), 4 * noise, visible):
        return None
    return Divergence(level, best, finite[best_end - 1][0])


def logged_losses(log_history: Any) -> list[tuple[int, float]]:
    """(step, loss) from Trainer's log. By default Trainer logs a NaN loss as 0.0, which `grad_norm` betrays.

    Where none is logged, a fall to exactly 0.0 from well above it does.
    """
    losses, last_nonzero = [], 0.0
    for entry in log_history if isinstance(log_history, list) else ():
        if isinstance(entry, dict) and "loss" in entry and type(entry.get("step")) is int:
            loss = _number(entry["loss"])
            norm = entry.get("grad_norm")
            is_masked = last_nonzero > _WELL_ABOVE_ZERO if norm is None else not math.isfinite(_number(norm))
            losses.append((entry["step"], math.nan if loss == 0 and is_masked else loss))
            last_nonzero = loss or last_nonzero
    return losses


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
