"""The loss and the loss scale of a run, drawn in ASCII on one axis of steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckpttools import RunReport

_COLUMNS, _MARGIN = 68, 10
_LOSS_ROWS, _SCALE_ROWS = 8, 4
_WIDE_RANGE = 30
_MEANINGS = {"o": "good checkpoint", "X": "bad checkpoint", "!": "NaN"}

_Curve = Sequence[tuple[int, float | None]]


def plot_run(report: RunReport) -> list[str]:
    """Return the lines of the plot, at most 78 columns wide. There are none unless some curve spans two steps."""
    saves = [(save.watched_step or save.step, save) for save in report.checkpoints]
    curves = [(title, curve, rows) for title, curve, rows in _curves(report) if len({step for step, _ in curve}) > 1]
    if not curves:
        return []
    steps = [step for _, curve, _ in curves for step, _ in curve] + [step for step, _ in saves]
    steps += [] if report.onset is None else [report.onset]
    first, last = min(steps), max(steps)

    def column_of(step: int) -> int:
        return (step - first) * (_COLUMNS - 1) // (last - first)

    onset = None if report.onset is None else column_of(report.onset)
    lines = [line for title, curve, rows in curves for line in _panel(title, curve, rows, column_of, onset)]
    axis = ["-"] * _COLUMNS
    for step, save in sorted(saves, key=lambda item: item[1].status == "bad"):
        axis[column_of(step)] = "X" if save.status == "bad" else "o"
    lines.append(f"{'+':>{_MARGIN}}{''.join(axis)}")
    drawn = {mark for line in lines if not line.startswith("loss") for mark in line}
    legend = [f"{mark} {meaning}" for mark, meaning in _MEANINGS.items() if mark in drawn]
    legend += [] if report.onset is None else [f": onset at {report.onset}"]
    left = f"step {first}"
    lines.append(f"{'':{_MARGIN}}{left}{last:>{max(1, _COLUMNS - len(left))}}")
    return [*lines, f"{'':{_MARGIN}}{'  '.join(legend)}"] if legend else lines


def _curves(report: RunReport) -> list[tuple[str, _Curve, int]]:
    return [("loss", report.losses, _LOSS_ROWS), ("loss scale", report.loss_scales, _SCALE_ROWS)]


def _panel(title: str, curve: _Curve, height: int, column_of: Callable[[int], int], onset: int | None) -> list[str]:
    """Each column spans its lowest and its highest value, so that no spike hides."""
    spans: dict[int, tuple[float, float]] = {}
    not_finite = set()
    for step, value in curve:
        column = column_of(step)
        if value is None:
            not_finite.add(column)
        else:
            low, high = spans.get(column, (value, value))
            spans[column] = (min(low, value), max(high, value))
    values = [value for span in spans.values() for value in span]
    low, high = min(values, default=0.0), max(values, default=0.0)
    is_log = low > 0 and high > _WIDE_RANGE * low
    height = height if high > low else 1 + bool(spans and not_finite)

    def row_of(value: float) -> int:
        # Halved, so that the difference of two huge numbers is finite.
        top, here, bottom = (math.log(number) if is_log else number / 2 for number in (high, value, low))
        return round((top - here) / (top - bottom) * (height - 1)) if top > bottom else height - 1

    rows = [[":" if column == onset else " " for column in range(_COLUMNS)] for _ in range(height)]
    for column, (lowest, highest) in spans.items():
        for row in range(row_of(highest), row_of(lowest) + 1):
            rows[row][column] = "*"
    for column in not_finite:
        rows[0][column] = "!"
    labels = {0: _label(high) if high > low else "", height - 1: _label(low)} if spans else {}
    drawn = (f"{labels.get(number, ''):>{_MARGIN - 2}} |{''.join(row)}".rstrip() for number, row in enumerate(rows))
    return [f"{title}{' (log axis)' if is_log else ''}", *drawn]


def _label(value: float) -> str:
    if float(value).is_integer() and abs(value) < 1e7:
        return f"{value:.0f}"
    return next(text for digits in (3, 2, 1) if len(text := f"{value:.{digits}g}") <= _MARGIN - 2)
