"""The newest good saves of a run, found without reading the older ones through."""

from __future__ import annotations

from ckpttools.errors import NotFoundError, StorageError
from ckpttools.fixes import RunCommand
from ckpttools.health.report import errors_in
from ckpttools.health.run import examine_run
from ckpttools.log import Log
from ckpttools.storage.catalog import Place
from ckpttools.wording import counted, listed


def last_good_saves(run: Place, count: int, log: Log) -> list[Place]:
    """Return that many saves, oldest first. The newer ones that are passed over are named."""
    chosen: dict[int, Place] = {}
    for save in reversed(examine_run(run, log, quick=True).checkpoints):
        if len(chosen) == count:
            break
        errors = errors_in(save.findings)
        if not errors:
            whole = examine_run(place := run.catalog.open(save.path), log)
            errors = errors_in([*whole.findings, *(f for report in whole.checkpoints for f in report.findings)])
        if unreadable := next((error for error in errors if error.code == "read_failed"), None):
            raise StorageError(unreadable.code, unreadable.message, "Check its permissions and its mount.", save.path)
        if errors:
            log.warn(f"Step {save.step} is passed over. {errors[0].message}")
        else:
            chosen.setdefault(save.step, place)  # Lightning's last.ckpt repeats a step.
    if len(chosen) < count:
        message = f"{run.path} has {counted(len(chosen), 'good checkpoint')}, fewer than {count}."
        raise NotFoundError(
            "no_good_checkpoint", message, RunCommand("{} lists them.", "doctor", (run.path,)), run.path
        )
    log.note(f"Using steps {listed(reversed(chosen), 20)} of {run.path}.")
    return list(reversed(chosen.values()))
