"""How the training went: the saves that its log or the watch condemns, and the curves to draw."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import CkptError, StorageError
from ckpttools.health.loss import FOR_A_SAVE, FOR_A_STOP, Bar, find_divergence, find_nan_onset
from ckpttools.health.watched import WATCH_FILE, Point, SeenSave, Watched, read_watched
from ckpttools.log import Entry
from ckpttools.runs.find import Save, run_around
from ckpttools.runs.framework import History
from ckpttools.storage.catalog import Folder
from ckpttools.storage.retry import is_denied

GO_BACK = "Go back to an earlier checkpoint."
_LOOK = "If no change of data or of the rate explains it, go back to a checkpoint from before the rise."


@dataclass(frozen=True)
class _BadEnd:
    code: str
    entry: int
    step: int
    message: str


@dataclass
class SaveCourse:
    """What the course of the training says of one save."""

    findings: list[Entry] = field(default_factory=list)
    seen: SeenSave | None = None
    last: Point | None = None
    """The watch's last point before the save."""


class Course:
    """Takes a run's saves in order. Each is judged by the longest log that continues its own.

    With `as_the_watch`, a rise that the watch saw and let pass must be as large as one that would stop a training.
    """

    def __init__(self, place: Folder, *, is_one_save: bool, as_the_watch: bool) -> None:
        self._catalog = place.catalog
        self._as_the_watch = as_the_watch
        self._watched, self.findings = _watched_around(place, is_one_save)
        self._saves: list[tuple[Save, SaveCourse]] = []
        self._log = History()
        self._sharing_log: list[tuple[Save, SaveCourse, int, _BadEnd | None]] = []
        self._onsets: dict[Path, int] = {}

    def add(self, save: Save, history: History) -> SaveCourse:
        """Return the save's part, whose findings are complete after `finish`."""
        seen = self._watched.recognise(self._catalog, save.path, is_folder=save.folder is not None)
        course = SaveCourse(seen=seen)
        self._saves.append((save, course))
        if seen and _is_on_curve(seen):
            course.last = next((point for point in reversed(self._watched.points) if point.step <= seen.step), None)
        if history.losses:
            if not _continues(history, self._log):
                self._judge_by_log()
            self._log = history
            own_end = self._bad_end(history, FOR_A_STOP, is_watched=seen is not None)
            spike = own_end if own_end and own_end.code == "loss_spike" else None
            self._sharing_log.append((save, course, len(history.losses), spike))
        return course

    def finish(self) -> None:
        if self._log.losses:
            self._judge_by_log()
        else:
            self._judge_by_watch()
        for save, course in self._saves:
            if course.seen and (fault := course.seen.fault):
                # The watch dates an overflow to the step. A rise keeps the step that its finding names.
                if fault.code != "loss_spike" or save.path not in self._onsets:
                    self._onsets[save.path] = min(fault.onset, self._onsets.get(save.path, fault.onset))
                if all(entry.level != "error" for entry in course.findings):
                    message = f"{save.path} was saved after the training began to die at step {fault.onset}: "
                    course.findings = [Entry("error", fault.code, f"{message}{fault.message}.", GO_BACK, save.path)]

    @property
    def losses(self) -> list[tuple[int, float]]:
        return self._log.losses or [(point.step, point.loss) for point in self._points if point.loss is not None]

    @property
    def loss_scales(self) -> list[tuple[int, float]]:
        return [(point.step, point.scale) for point in self._points if point.scale is not None]

    @property
    def onset(self) -> int | None:
        """The step from which the training of the newest save went wrong, perhaps after that save."""
        onset = self._onsets.get(self._saves[-1][0].path) if self._saves else None
        return self._watched.fault.onset if onset is None and self._points and self._watched.fault else onset

    @property
    def _points(self) -> list[Point]:
        """The watch's curve, unless it is of another training that used this folder."""
        is_ours = any(course.seen and _is_on_curve(course.seen) for _, course in self._saves)
        return self._watched.points if is_ours else []

    def _judge_by_log(self) -> None:
        sharing, self._sharing_log = self._sharing_log, []
        is_watched = bool(sharing) and sharing[-1][1].seen is not None
        for level, end in self._bad_ends(self._log, is_watched):
            for save, course, entries, _ in sharing if level == "error" else sharing[-1:]:
                if entries > end.entry:
                    self._blame(save, course, level, end, self._log.file)
        # The run got over these, but they hold the weights of a high spike.
        for save, course, _, spike in sharing[:-1]:
            if spike and not course.findings:
                self._blame(save, course, "error", spike, save.path)

    def _judge_by_watch(self) -> None:
        for level, end in self._bad_ends(History(self.losses), True):
            for save, course in self._saves if level == "error" else self._saves[-1:]:
                if course.seen and course.seen.shared_until >= end.step:
                    self._blame(save, course, level, end, save.path)

    def _blame(self, save: Save, course: SaveCourse, level: str, end: _BadEnd, file: Path | None) -> None:
        if level == "error":
            self._onsets[save.path] = end.step
            course.findings.append(Entry("error", end.code, end.message, GO_BACK, file))
        else:
            message = f"{end.message} The watch let the training go on."
            course.findings.append(Entry("warning", "loss_shift", message, _LOOK, file))

    def _bad_ends(self, log: History, is_watched: bool) -> Iterator[tuple[str, _BadEnd]]:
        """Yield at most one, as an error or a warning."""
        bar = FOR_A_STOP if is_watched and self._as_the_watch else FOR_A_SAVE
        if end := self._bad_end(log, bar, is_watched=is_watched):
            yield "error", end
        elif is_watched and self._watched.judges_level and (end := self._bad_end(log, FOR_A_SAVE, is_watched=False)):
            yield "warning", end

    def _bad_end(self, log: History, bar: Bar, *, is_watched: bool) -> _BadEnd | None:
        """Judge a log, from the last level on that the watch took as normal."""
        judges_level = not log.is_reinforcement and (self._watched.judges_level or not is_watched)
        reached = log.losses[-1][0] if log.losses else 0
        since = max((step for step in self._watched.new_levels if is_watched and step <= reached), default=0)
        return _find_bad_end(log, bar if judges_level else None, since)


def _find_bad_end(log: History, bar: Bar | None, since: int) -> _BadEnd | None:
    steps, values = [step for step, _ in log.losses], [loss for _, loss in log.losses]
    rise = bar and find_divergence(values, bar, bisect_left(steps, since) if since else 0)
    if (entry := find_nan_onset(values)) is not None:
        entry = min(entry, len(values) - log.nan_gradients_at_end, rise.onset if rise else entry)
        masked = ", which Trainer logs as 0.0" if log.file else ""
        message = f"The training went wrong at step {steps[entry]}, and by step {steps[-1]} the loss was NaN{masked}."
        return _BadEnd("nan_loss", entry, steps[entry], message)
    if not rise:
        return None
    message = (
        f"The loss rose from step {steps[rise.onset]} on: it was {rise.best:.3g} at step {steps[rise.best_index]}, "
        f"and {rise.level:.3g} by step {steps[-1]}."
    )
    return _BadEnd("loss_spike", rise.onset, steps[rise.onset], message)


def _is_on_curve(seen: SeenSave) -> bool:
    return seen.shared_until == seen.step


def _continues(later: History, earlier: History) -> bool:
    """Return True if the one log begins with the other, and so is not from before a rollback."""
    return len(later.losses) >= len(earlier.losses) and all(
        ours == theirs or (ours[0] == theirs[0] and math.isnan(ours[1]) and math.isnan(theirs[1]))
        for ours, theirs in zip(later.losses, earlier.losses, strict=False)
    )


def _watched_around(place: Folder, is_one_save: bool) -> tuple[Watched, Sequence[Entry]]:
    """Read the record of the run that the place is, is a save of, or was moved aside in."""
    own = WATCH_FILE.parent.name
    run = run_around(place) if is_one_save else place
    owner = next((folder.parent for folder in run.path.parents if folder.name == own), run.path)
    try:
        return read_watched(place.catalog, owner), []
    except StorageError as error:
        if owner != place.path and is_denied(error):  # What lies around may be closed to this user.
            return Watched(), []
        raise  # The record may be sound, and condemn a save.
    except CkptError as error:
        message = f"{error.message} The checkpoints are judged without what the watch saw."
        return Watched(), [Entry("warning", "unchecked", message, "Delete it, or upgrade ckpttools.", error.path)]
