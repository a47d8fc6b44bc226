"""Telling from each step's loss and loss scale that a training is dying."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from ckpttools.health.loss import find_divergence

_NAN_WINDOW, _NAN_LIMIT = 20, 10
_NAN_AT_THE_END = 3
# Stricter than doctor's rule for a checkpoint: a false alarm here stops a healthy run.
_QUIET_STEPS, _COLLAPSE_FACTOR, _HIGHEST_REFERENCE = 10, 256, 65536.0
_STEPS_PER_ENTRY, _ENTRIES_KEPT, _DIVERGED_ENTRIES = 5, 200, 8
_ENTRIES_TO_NOTICE = 5


@dataclass(frozen=True)
class Death:
    """`onset` is the first step that looked wrong; nothing saved from then on is trusted."""

    kind: str
    onset: int
    message: str
    sudden_nan_step: int | None = None
    """The first step with a non-finite loss or gradient, if all looked healthy until then."""


class Watch:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, bool]] = deque(maxlen=_NAN_WINDOW)
        self._scale: float | None = None
        self._reference: float | None = None
        self._quiet_steps = 0
        self._first_drop: int | None = None
        self._entry: list[float] = []
        self._entries: list[tuple[int, float]] = []
        self._diverged = 0
        self._judges_level = True

    def ignore_loss_level(self) -> None:
        """Judge by NaN and loss scale alone from now on, as for reinforcement learning."""
        self._judges_level = False

    @property
    def is_in_doubt(self) -> bool:
        """True while something looks wrong that may yet pass."""
        return bool(self._diverged or self._first_drop) or not all(finite for _, finite in self._recent)

    @property
    def sound_until(self) -> int:
        """The last step that is known to be good."""
        return self._entries[max(-len(self._entries), -self._diverged - 6)][0] if self._entries else 0

    def rolled_back(self, step: int) -> Watch:
        """A watch for the next attempt, which remembers how low the loss had come by `step`."""
        watch = Watch()
        watch._entries.extend(entry for entry in self._entries if entry[0] <= step)
        return watch

    def see(self, step: int, loss: float | None, scale: float | None) -> Death | None:
        death = None if scale is None else self._see_scale(step, scale)
        if loss is None:
            return death
        self._recent.append((step, math.isfinite(loss)))
        if math.isfinite(loss):
            return death or self._see_finite_loss(step, loss)
        return death or self._lasting_nan(_NAN_LIMIT)

    def at_the_end(self, *, overflowed: bool) -> Death | None:
        """A death that the training's end cut short. `overflowed`: it raised an error about its loss scale."""
        if overflowed:
            onset = self._first_drop or (self._recent[-1][0] if self._recent else 0)
            return Death("loss_scale", onset, "the loss scale reached its minimum")
        if any(finite for _, finite in list(self._recent)[-_NAN_AT_THE_END:]):
            return None
        return self._lasting_nan(_NAN_AT_THE_END)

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

    def _lasting_nan(self, limit: int) -> Death | None:
        steps = [step for step, finite in self._recent if not finite]
        if len(steps) < limit:
            return None
        onset = min(steps[0], self._first_drop or steps[0])
        return Death("nan_loss", onset, f"the loss was not finite on {len(steps)} steps from {steps[0]} to {steps[-1]}")

    def _see_finite_loss(self, step: int, loss: float) -> Death | None:
        self._entry.append(loss)
        if len(self._entry) < _STEPS_PER_ENTRY:
            return None
        self._entries.append((step, fmean(self._entry)))
        self._entry.clear()
        if len(self._entries) > _ENTRIES_KEPT:  # The first entries stay: they tell how large a rise matters.
            del self._entries[_ENTRIES_TO_NOTICE]
        divergence = find_divergence([mean for _, mean in self._entries])
        # A spike that subsides is no death.
        self._diverged = self._diverged + 1 if divergence else 0
        if not self._judges_level or divergence is None or self._diverged < _DIVERGED_ENTRIES:
            return None
        onset = self._entries[max(-len(self._entries), -self._diverged - _ENTRIES_TO_NOTICE)][0]
        message = f"the loss rose from {divergence.best:.3g} to {divergence.level:.3g} and was still up at step {step}"
        return Death("diverged", onset, message)
