"""Telling from each step's loss and loss scale that a training is dying."""

from __future__ import annotations

import math
import os
import secrets
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from ckpttools.health.loss import FOR_A_SAVE, FOR_A_STOP, Divergence, find_divergence, stands_out, window_for
from ckpttools.health.watched import Point

_NAN_WINDOW, _NAN_LIMIT = 20, 10
_NAN_AT_THE_END = 3
# Stricter than doctor's rule for a checkpoint: a false alarm here stops a healthy run.
_QUIET_STEPS, _COLLAPSE_FACTOR, _HIGHEST_REFERENCE = 10, 256, 65536.0
_STEPS_PER_POINT, _RECENT_POINTS, _OLDER_POINTS = 5, 500, 500
_FEWEST_POINTS_TO_STOP, _POINTS_TO_TELL, _POINTS_TO_ACCEPT = 8, 40, 200
_RELAPSE_STEPS = 200
_RECOVERING_SHARE, _GAP_TO_CLOSE = 0.98, 0.2
_NEW_LEVELS_KEPT = 100


@dataclass(frozen=True)
class Death:
    """`onset` is the first step that looked wrong; nothing saved from then on is trusted."""

    kind: str
    onset: int
    message: str
    sudden_nan_step: int | None = None
    """The first step with a non-finite loss or gradient, if all looked healthy until then."""


@dataclass(frozen=True)
class Rise:
    """The loss stands well above its best, which may be by design."""

    onset: int
    message: str
    has_lasted: bool


class Watch:
    """Follows one launch, which begins after step `began_at` and inherits the `points` until then."""

    def __init__(
        self,
        points: Iterable[Point] = (),
        new_levels: Iterable[int] = (),
        *,
        began_at: int = 0,
        judges_level: bool = True,
        diverged_at: int | None = None,
    ) -> None:
        self.launch = secrets.token_hex(4)
        self.began_at = began_at
        self.judges_level = judges_level and os.environ.get("CKPT_WATCH_LOSS", "").strip() != "0"
        self.points = [point for point in points if point.step <= began_at]
        self.new_levels = [step for step in new_levels if step <= began_at]
        """The steps from which a higher loss was taken as normal, as after a change of data."""
        self.diverged_at = diverged_at
        """The onset of the divergence that an earlier launch died of."""
        self.rise: Rise | None = None
        self.death: Death | None = None
        """The first death seen, until the training recovers from it."""
        self._outlived = -1
        self._step = began_at
        self._recent: deque[tuple[int, float]] = deque(maxlen=_NAN_WINDOW)
        self._unfinished: list[float | None] = []
        self._scale: float | None = None
        self._reference: float | None = None
        self._quiet_steps = 0
        self._first_drop: int | None = None
        self._sudden_nan: int | None = None
        self._leap_since: int | None = None
        self._hopeless_points = 0

    def rolled_back(self, step: int) -> Watch:
        """A watch for the next attempt, which remembers how low the loss had come by `step`."""
        onset = self.death.onset if self.death and self.death.kind == "diverged" else self.diverged_at
        return Watch(self.points, self.new_levels, began_at=step, judges_level=self.judges_level, diverged_at=onset)

    def ignore_loss_level(self) -> None:
        """Judge by NaN and loss scale alone from now on, as for reinforcement learning."""
        self.judges_level = False
        self.rise = self._leap_since = None

    @property
    def is_in_doubt(self) -> bool:
        """True while something looks wrong that may yet pass."""
        return bool(self._first_signs())

    @property
    def sound_until(self) -> int:
        """The last step that is known to be good. The newest few never are, since a rise takes some steps to show."""
        return max(0, min([self._step - 2 * _STEPS_PER_POINT, *(step - 1 for step in self._first_signs())]))

    def has_outlived(self, death: Death) -> bool:
        """Return True if the training was left to go on after that death, and recovered."""
        return death.onset <= self._outlived and death != self.death

    def see(self, step: int, loss: float | None, scale: float | None) -> Death | None:
        self._step = step
        deaths = (
            None if scale is None else self._see_scale(step, scale),
            None if loss is None else self._see_loss(step, loss),
            self._add_to_curve(step, loss),
        )
        death = next(filter(None, deaths), None)
        if self.death and not death and not self._has_signs() and not self._is_scale_stuck():
            self._outlived, self.death = self.death.onset, None
        self.death = self.death or death
        return death

    def at_the_end(self, *, overflowed: bool) -> Death | None:
        """A death that the training's end cut short. `overflowed`: it raised an error about its loss scale."""
        if overflowed:
            onset = self._first_drop or (self._recent[-1][0] if self._recent else 0)
            return Death("loss_scale", onset, "the loss scale reached its minimum")
        if any(math.isfinite(loss) for _, loss in list(self._recent)[-_NAN_AT_THE_END:]):
            return None
        return self._lasting_nan(_NAN_AT_THE_END)

    def _nan_steps(self) -> list[int]:
        return [step for step, loss in self._recent if not math.isfinite(loss)]

    def _has_signs(self) -> bool:
        return bool(self._first_drop or self.rise or self._leap_since or self._nan_steps())

    def _first_signs(self) -> list[int]:
        signs = (self._first_drop, self._leap_since, *(sign.onset for sign in (self.rise, self.death) if sign))
        return [*(step for step in signs if step is not None), *self._nan_steps()[:1]]

    def _is_scale_stuck(self) -> bool:
        """A scale at its floor stops falling, though every update is still skipped."""
        return self._scale is not None and self._scale <= 1

    def _see_scale(self, step: int, scale: float) -> Death | None:
        dropped, self._scale = self._scale is not None and scale < self._scale, scale
        if not dropped:
            self._quiet_steps += 1
            # A scale that starts high and backs off is healthy, so only a settled one is a reference.
            if self._quiet_steps >= _QUIET_STEPS:
                self._reference, self._first_drop = min(scale, _HIGHEST_REFERENCE), None
            return None
        self._quiet_steps, self._first_drop = 0, self._first_drop or step
        if scale >= 1 and (self._reference is None or scale > self._reference / _COLLAPSE_FACTOR):
            return None
        fall = f"from {self._reference:g} " if self._reference else ""
        return Death("loss_scale", self._first_drop, f"the loss scale fell {fall}to {scale:g} by step {step}")

    def _see_loss(self, step: int, loss: float) -> Death | None:
        if not math.isfinite(loss) and (not self._recent or math.isfinite(self._recent[-1][1])):
            last = _mean([value for _, value in self._recent][-_STEPS_PER_POINT:])
            was_rising = self.rise or (self.judges_level and stands_out(last, self._finite_losses()[:-1]))
            self._sudden_nan = None if was_rising or (self._first_drop or step) < step else step
        self._recent.append((step, loss))
        return None if math.isfinite(loss) else self._lasting_nan(_NAN_LIMIT)

    def _lasting_nan(self, limit: int) -> Death | None:
        steps = self._nan_steps()
        if len(steps) < limit:
            return None
        sudden = self._sudden_nan if self._sudden_nan in steps[: len(steps) - _NAN_AT_THE_END + 1] else None
        message = f"the loss was not finite on {len(steps)} steps from {steps[0]} to {steps[-1]}"
        return Death("nan_loss", steps[0] if sudden else min(self._first_signs()), message, sudden)

    def _add_to_curve(self, step: int, loss: float | None) -> Death | None:
        self._unfinished.append(loss)
        if len(self._unfinished) < _STEPS_PER_POINT:
            return None
        losses, self._unfinished = [value for value in self._unfinished if value is not None], []
        self.points.append(Point(step, _mean(losses) if losses else None, self._scale))
        if len(self.points) > _RECENT_POINTS + _OLDER_POINTS:
            self.points[:-_RECENT_POINTS] = _thinned(self.points[:-_RECENT_POINTS], _OLDER_POINTS * 3 // 4)
        return self._judge_level() if self.judges_level and math.isfinite(_mean(losses)) else None

    def _finite_losses(self) -> list[float]:
        return [point.loss for point in self.points if point.loss is not None and math.isfinite(point.loss)]

    def _judge_level(self) -> Death | None:
        steps = [point.step for point in self.points if point.loss is not None and math.isfinite(point.loss)]
        losses, since = self._finite_losses(), bisect_left(steps, max(self.new_levels, default=0))
        self._follow_leap(steps, losses)
        rise = find_divergence(losses, since=since)
        if rise is None:
            self.rise, self._hopeless_points = None, 0
            return None
        lasted = len(losses) - rise.onset
        self.rise = Rise(*_dated(rise, steps), has_lasted=lasted >= _POINTS_TO_TELL)
        # A run that has diverged here before is known not to be healthy, and a remedy often only softens the blow.
        is_relapse = self.diverged_at is not None and abs(self.rise.onset - self.diverged_at) <= _RELAPSE_STEPS
        # A climb that takes longer may be a curriculum.
        first = max(since, len(losses) - _POINTS_TO_ACCEPT)
        divergence = find_divergence(losses, FOR_A_SAVE if is_relapse else FOR_A_STOP, first)
        if not divergence and not self.death and lasted >= _POINTS_TO_ACCEPT:
            self.new_levels = [*self.new_levels, steps[rise.onset]][-_NEW_LEVELS_KEPT:]
        is_hopeless = divergence and not _is_recovering(losses, divergence, is_relapse=is_relapse)
        self._hopeless_points = self._hopeless_points + 1 if is_hopeless else 0
        if not divergence or self._hopeless_points < max(_FEWEST_POINTS_TO_STOP, window_for(len(losses))):
            return None
        return Death("diverged", *_dated(divergence, steps))

    def _follow_leap(self, steps: list[int], losses: list[float]) -> None:
        """Doubt a sudden rise at once, for as long as a whole window needs to tell whether it lasts."""
        first = len(steps) - 1 if self._leap_since is None else bisect_left(steps, self._leap_since + 1)
        if len(steps) - first > window_for(len(steps)) or not stands_out(losses[-1], losses[:first]):
            self._leap_since = None
        elif self._leap_since is None:
            self._leap_since = steps[-2]


def _mean(losses: list[float]) -> float:
    """Return the mean of the finite losses, or NaN unless they are the majority."""
    finite = [loss for loss in losses if math.isfinite(loss)]
    return sum(loss / len(finite) for loss in finite) if 2 * len(finite) > len(losses) else math.nan


def _dated(rise: Divergence, steps: list[int]) -> tuple[int, str]:
    """Return the first step of a rise, and a description."""
    # A point's first loss comes from the weights of the step before it.
    onset = max(1, steps[rise.onset] - _STEPS_PER_POINT)
    return onset, f"the loss rose from {rise.best:.3g} to {rise.level:.3g} and was still up at step {steps[-1]}"


def _is_recovering(losses: list[float], divergence: Divergence, *, is_relapse: bool) -> bool:
    """Return True if the last third of a rise lies below the third before it."""
    if not (third := (len(losses) - divergence.onset) // 3):
        return False
    before, now = median(losses[-2 * third : -third]), median(losses[-third:])
    # A ruined model learns anew, so its loss falls too, but far too slowly to come back.
    if (is_relapse or divergence.was_wiped_out) and before - now < _GAP_TO_CLOSE * (before - divergence.best):
        return False
    return now < _RECOVERING_SHARE * before


def _thinned(points: list[Point], count: int) -> list[Point]:
    """Keep at most about `count` points, evenly spread. The first few stay: they tell how large a rise matters."""
    stride = 1 << ((points[-1].step - points[0].step) // count).bit_length()
    kept = {point.step // stride: point for point in points[_STEPS_PER_POINT:]}
    return [*points[:_STEPS_PER_POINT], *kept.values()]
