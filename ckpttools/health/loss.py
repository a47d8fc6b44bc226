"""Judging a loss curve: whether it ends badly, and since when. Doctor and the live watch share these rules."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import median

_FEWEST_IN_WINDOW, _MOST_IN_WINDOW, _ENTRIES_PER_WINDOW_ENTRY = 5, 50, 20
_NOISE_FACTOR = 4.0
# A policy's loss starts near zero, and rises with its KL term.
_NEARLY_ZERO = 0.01
_BLOW_UP_FACTOR, _BLOW_UP_ENTRIES, _UNLEARNT_SHARE = 3.0, 3, 0.75
_WIPE_OUT_FACTOR = 2.0


@dataclass(frozen=True)
class Bar:
    """How far the loss must stand above its best level to have diverged."""

    factor: float
    share_of_fall: float
    """Of the fall from the first level to the best. A factor alone means nothing once the loss is near zero."""


FOR_A_SAVE = Bar(1.5, 0.1)
FOR_A_STOP = Bar(2.0, 1 / 3)
"""Higher, since a false alarm stops a healthy training. After a wipe-out, the factor is that for a save."""


@dataclass(frozen=True)
class Divergence:
    """`best_index` and `onset` count the entries of the log."""

    level: float
    best: float
    best_index: int
    onset: int
    was_wiped_out: bool = False
    """The loss went far above where the training began. A new task takes it only back to about there."""


def window_for(entries: int) -> int:
    """Return how many entries make one level. A long log is usually a frequent one, and so a noisy one."""
    return min(max(entries // _ENTRIES_PER_WINDOW_ENTRY, _FEWEST_IN_WINDOW), _MOST_IN_WINDOW)


def find_divergence(losses: Sequence[float], bar: Bar = FOR_A_SAVE, since: int = 0) -> Divergence | None:
    """Return how the curve ends well above the best level that it has held from entry `since` on, if it does.

    A level is the median of a window of entries, so a spike that has subsided passes.
    """
    indices = [index for index, loss in enumerate(losses) if math.isfinite(loss)]
    values = [losses[index] for index in indices]
    if not values or values[0] < _NEARLY_ZERO or min(values) < 0:
        return None
    first = sum(index < since for index in indices)
    found = _rise(values, bar, first) or (None if first else _blow_up(values))
    return found and replace(found, best_index=indices[found.best_index], onset=indices[found.onset])


def find_nan_onset(losses: Sequence[float]) -> int | None:
    """Return the entry from which a log that ends in NaN is bad. One NaN is an ordinary skipped fp16 step."""
    end = len(losses)
    while end and not math.isfinite(losses[end - 1]):
        end -= 1
    if len(losses) - end < 2:
        return None
    # A loss may leap for too few entries to make a level before it overflows.
    for _ in range(_FEWEST_IN_WINDOW):
        before = [loss for loss in losses[max(0, end - 1 - _MOST_IN_WINDOW) : max(0, end - 1)] if math.isfinite(loss)]
        if len(before) < _FEWEST_IN_WINDOW or not stands_out(losses[end - 1], before):
            break
        end -= 1
    return end


def stands_out(loss: float, before: Sequence[float]) -> bool:
    """Return True if one entry is well above the finite entries just before it."""
    recent = before[-_MOST_IN_WINDOW:]
    if not recent or min(recent) < 0:
        return False
    level = median(recent[-2 * _FEWEST_IN_WINDOW :])
    return loss > level * max(FOR_A_SAVE.factor, _noise(recent) ** _NOISE_FACTOR)


def _rise(values: list[float], bar: Bar, first: int) -> Divergence | None:
    window = window_for(len(values))
    if not (earlier := list(_levels(values, first))):
        return None
    best, best_end = min(earlier)
    level, start = median(values[-window:]), median(values[:_BLOW_UP_ENTRIES])
    # The median of a longer window wanders less.
    by_chance = _noise(values[-max(2 * window, 20) :]) ** (_NOISE_FACTOR * (_FEWEST_IN_WINDOW / window) ** 0.25)
    was_wiped_out = max(values[best_end:]) > max(
        _WIPE_OUT_FACTOR * max(values[:_BLOW_UP_ENTRIES]), best * _BLOW_UP_FACTOR
    )
    factor = FOR_A_SAVE.factor if was_wiped_out else bar.factor
    limit = max(best * factor, best * by_chance, best + bar.share_of_fall * (start - best))
    if level <= limit:
        return None
    crossing = best_end + _start_of_stay_above(values[best_end:], min(limit, (best + level) / 2))
    onset = _foot_of_climb(values, min(crossing, len(values) - 1), best_end)
    return Divergence(level, best, best_end - 1, onset, was_wiped_out)


def _levels(values: list[float], first: int) -> Iterator[tuple[float, int]]:
    """Yield each level with the end of its window, which is as long as the log then called for."""
    end = first + (window_for(first) if first else _BLOW_UP_ENTRIES)
    while end <= len(values) - _BLOW_UP_ENTRIES:
        window = window_for(end)
        yield median(values[max(first, end - window) : end]), end
        end += window // 3


def _blow_up(values: list[float]) -> Divergence | None:
    """Find a loss that leapt before it had held any level, and has learnt little since."""
    for onset in range(1, min(_BLOW_UP_ENTRIES, len(values) - _BLOW_UP_ENTRIES + 1)):
        before, after = max(values[:onset]), values[onset:]
        level = median(after[-window_for(len(values)) :])
        limit = before * max(_BLOW_UP_FACTOR, _noise(after[-20:]) ** _NOISE_FACTOR)
        if min(after) > limit and level > _UNLEARNT_SHARE * median(after[:_FEWEST_IN_WINDOW]):
            return Divergence(level, before, onset - 1, onset)
    return None


def _noise(values: Sequence[float]) -> float:
    """Return the usual factor between neighbours. As a factor, it does not grow with a loss that explodes."""
    factors = [max(pair) / min(pair) for pair in pairwise(values) if min(pair) > 0]
    return min(median(factors), 1e6) if factors else 1.0


def _start_of_stay_above(values: list[float], limit: float) -> int:
    """Return the index from which entries above the limit outnumber the others the most."""
    leads = list(accumulate((1 if value > limit else -1 for value in reversed(values)), initial=0))
    return len(values) - leads.index(max(leads))


def _foot_of_climb(values: list[float], index: int, earliest: int) -> int:
    """Walk back for as long as each entry was already above the noise of those before it."""
    while index > earliest:
        before = values[max(0, index - 1 - 2 * window_for(index)) : index - 1]
        if values[index - 1] <= median(before) * max(_noise(before) ** 2, 1.05):
            break
        index -= 1
    return index
