"""The newest good saves of a run, found without reading the older ones through."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from ckpttools.errors import NotFoundError, StorageError
from ckpttools.fixes import RunCommand
from ckpttools.health.report import CheckpointReport, RunReport, errors_in
from ckpttools.health.run import examine_run, with_whole_examination
from ckpttools.log import Log
from ckpttools.storage.catalog import Place
from ckpttools.wording import counted, listed


def with_picked_saves_read(
    report: RunReport,
    pick: Callable[[RunReport], Iterable[CheckpointReport]],
    examine_whole: Callable[[CheckpointReport], RunReport],
) -> RunReport:
    """Add to a quick report what the data of the picked saves shows, and pick again until all of those were read."""
    read: set[Path] = set()
    while save := next((save for save in pick(report) if save.path not in read), None):
        read.add(save.path)
        report = with_whole_examination(report, save, examine_whole(save))
    return report


def last_good_saves(run: Place, count: int, log: Log) -> list[Place]:
    """Return that many saves, oldest first. The newer ones that are passed over are named."""

    def newest(report: RunReport) -> list[CheckpointReport]:
        # Lightning's last.ckpt repeats a step.
        by_step = {save.step: save for save in report.checkpoints if save.status == "good"}
        return [*reversed(by_step.values())][:count]

    quick = examine_run(run, log, quick=True)
    report = with_picked_saves_read(quick, newest, lambda save: examine_run(run.catalog.open(save.path), log))
    chosen = newest(report)[::-1]
    oldest = report.checkpoints.index(chosen[0]) if chosen and len(chosen) == count else 0
    for save in reversed(report.checkpoints[oldest:]):
        errors = errors_in(save.findings)
        if unreadable := next((error for error in errors if error.code == "read_failed"), None):
            raise StorageError(unreadable.code, unreadable.message, "Check its permissions and its mount.", save.path)
        if errors:
            log.warn(f"Step {save.step} is passed over. {errors[0].message}")
    if len(chosen) < count:
        message = f"{run.path} has {counted(len(chosen), 'good checkpoint')}, fewer than {count}."
        raise NotFoundError(
            "no_good_checkpoint", message, RunCommand("{} lists them.", "doctor", (run.path,)), run.path
        )
    log.note(f"Using steps {listed((save.step for save in chosen), 20)} of {run.path}.")
    return [run.catalog.open(save.path) for save in chosen]
