"""Judging a loss curve."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LEVEL_ENTRIES = 5
_NOISE_ENTRIES = 50
_FEWEST_ENTRIES = 10


@dataclass(frozen=True)
class Divergence:
    level: float
    best: float
    best_index: int


@np.errstate(all="ignore")
def find_divergence(losses: Sequence[float]) -> Divergence | None:
    """Return how the curve now stands well above the best level that it has held, if it does.

    A level is the median of a few entries, so a spike that has subsided passes.
    """
    curve = np.asarray(losses, np.float64)
    indices = np.flatnonzero(np.isfinite(curve))
    values = curve[indices]
    if len(values) < _FEWEST_ENTRIES:
        return None
    levels = np.median(np.lib.stride_tricks.sliding_window_view(values, _LEVEL_ENTRIES), axis=1)
    best_end = int(levels.argmin()) + _LEVEL_ENTRIES
    level, best = float(levels[-1]), float(levels.min())
    noise = float(np.median(np.abs(np.diff(values[max(0, best_end - _NOISE_ENTRIES) : best_end]))))
    # Half of the best level means nothing once that is near zero, so the rise must also show on the whole curve.
    visible = 0.05 * (float(levels[0]) - best)
    if level <= best + max(0.5 * abs(best), 4 * noise, visible):
        return None
    return Divergence(level, best, int(indices[best_end - 1]))
