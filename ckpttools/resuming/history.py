"""Finding the journal that a command goes on from."""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.resuming import inherited
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.choose import saved_in
from ckpttools.resuming.command import output_named_by
from ckpttools.resuming.hook.flags import flags_and_values
from ckpttools.resuming.journal import JOURNAL, WITHOUT_JOURNAL, Journal, read_journal
from ckpttools.resuming.record import IN_RUN, WHERE_STARTED, Record, read_record
from ckpttools.resuming.sameness import in_any_job, scheduler_job
from ckpttools.resuming.staging import steps_of_saves

# What Hydra, `date` and Lightning put into a folder's name at each launch.
_STAMP = re.compile(r"20\d\d([-_]?\d\d){2}[-_/T]?\d\d([-_:]?\d\d){1,2}|(?<=/version_)\d+")
_HYDRA_CONFIG = Path(".hydra", "config.yaml")
_ENDS_BY_ITSELF = ("finished", "interrupted")


def run_named_by(record: Record) -> Path | None:
    """Return the folder among the arguments that this command has trained in, or its script if that is the output."""
    words = [part for word in record.command for part in _words_in(word)]
    output = output_named_by(words, record.cwd)
    for _, value in flags_and_values(words[1:]):
        folder = Path(os.path.realpath(record.cwd / os.path.expanduser(value)))
        for earlier in (journal.record for journal in _journals([folder]) if journal.home == folder):
            if _is_same_command(earlier, record) or (folder == output and _scripts(earlier) & _scripts(record)):
                return folder
    return None


def _words_in(word: str) -> list[str]:
    """Return an argument, and its parts if it may be a line for `sh -c`."""
    with suppress(ValueError):
        return [word, *parts] if len(parts := shlex.split(word)) > 1 else [word]
    return [word]


def _scripts(record: Record) -> set[Path]:
    return {record.cwd / part for word in record.command for part in _words_in(word) if part.endswith((".py", ".sh"))}


def require_no_earlier_save_named(finished: Record, record: Record) -> None:
    """Raise if a changed command asks for one save of a finished training, since it would be given the newest."""
    runs = filter(None, (finished.run, *finished.earlier_runs))
    # A wrapper may name the newest save of the folder that it knows.
    earlier = {path for saves in map(steps_of_saves, runs) for path in saves if saves[path] < max(saves.values())}
    known = {value for _, value in flags_and_values(finished.command)}
    for _, value in flags_and_values(record.command):
        named = Path(os.path.realpath(record.cwd / os.path.expanduser(value)))
        if value not in known and named in earlier:
            raise CkptError(
                "other_training",
                f"The training in {finished.run} has finished, and this command asks for its earlier save {value}.",
                "Run an evaluation without ckpt. To train on from that save, use `ckpt resume` with `--step`.",
                named,
            )


def has_trained_in(run: Path, record: Record) -> bool:
    """Return whether a folder that the command loads from is its own."""
    with suppress(CkptError):
        found = read_journal(run) or read_record(run / IN_RUN)
        return found is not None and _is_same_command(found.record, record)
    return False


def likely_run(record: Record) -> Path | None:
    """Return the folder that the same command last trained in from here. Its environment may name another now."""
    with suppress(CkptError):
        found = read_record(record.cwd / WHERE_STARTED)
        if found and found.trusted and found.record.run and _is_same_command(found.record, record):
            return (found.record.run, *found.record.earlier_runs)[-1]
    return None


def run_of_an_earlier_date(run: Path, record: Record, warn: Callable[[str], None]) -> Path | None:
    """Return the folder that the same job trained in before, if the script names a newly stamped one each time."""
    stamps = [found.span() for found in _STAMP.finditer(str(run))]
    if not stamps:
        return None
    start, end = stamps[-1]
    pattern = (
        glob.escape(str(run)[:start]) + re.sub(r"\d+", "[0-9]*", str(run)[start:end]) + glob.escape(str(run)[end:])
    )
    unfinished = []
    for journal in _journals(map(Path, glob.glob(pattern))):
        if journal.home and journal.home != run and _is_same_command(journal.record, record):
            config, earlier_config = _hydra_config(run), _hydra_config(journal.home)
            is_same_job = journal.scheduler_job is not None and journal.scheduler_job == scheduler_job()
            # One job may run several configs, so its id counts only where there is no config to compare.
            if config == earlier_config and (config is not None or is_same_job):
                return journal.home
            if config is None and journal.outcome != "finished":
                unfinished.append(journal.record.run)
    if unfinished:
        warn(
            f"This is a new training in {run}, though the same command left one unfinished in {unfinished[0]}. "
            "To have a restart go on from the last, set CKPT_JOB_ID to the same word in both."
        )
    return None


def journal_to_go_on_from(run: Path, record: Record, *, adopts: bool) -> Journal | None:
    """Return the history of the folder that `ckpt run --auto` was about to train in, or None if it has none.

    With `adopts`, saves that were made without a journal count as a history too.
    """
    journal = read_journal(run)
    if journal is not None and not (journal.is_trusted and journal.home == run):
        _require_no_rollback(journal, run)
        adopts |= journal.home == run
        journal = None
    if journal is None and not (adopts and saved_in(run)):
        return None
    current = journal.record.run if journal and journal.record.run else run
    may_have_moved = adopts or (journal and journal.outcome not in _ENDS_BY_ITSELF)
    if may_have_moved and (later := resumed_from(current, record)):
        its_journal = next(_journals([later]), None)
        if journal is None or (its_journal and its_journal.training == journal.training):
            return its_journal or _adopted(later, record)
    return journal or _adopted(run, record)


def journal_of_request(request: str, source: Path, output: Path | None) -> Journal | None:
    """Return the journal of the newest `ckpt resume` with these arguments."""
    folders = [output] if output else [source, *_resumes_beside(source)]
    begun = (found for found in _journals(folders) if found.request == request and found.home in folders)
    return next((found for found in begun if found.home == source or not _holds_another_training(source, found)), None)


def _holds_another_training(source: Path, resumed: Journal) -> bool:
    """Return True if the run that a resume began from has since been trained anew."""
    is_another = training_in(source) not in (None, resumed.training)
    return is_another or inherited.is_replaced(resumed.origin, saved_in(source))


def training_in(folder: Path) -> str | None:
    return next((journal.training for journal in _journals([folder])), None)


def journal_about(run: Path, earlier_runs: Iterable[Path]) -> Journal | None:
    """Return the journal of the training that saves into `run`."""
    return next((journal for journal in _journals([run, *earlier_runs]) if journal.record.run == run), None)


def _journals(folders: Iterable[Path]) -> Iterator[Journal]:
    """Yield the trusted journals in these folders, newest first."""
    for folder in _newest_first(folders, JOURNAL):
        with suppress(CkptError):
            if (journal := read_journal(folder)) and journal.is_trusted:
                yield journal


def _newest_first(folders: Iterable[Path], file: Path) -> list[Path]:
    times = {}
    for folder in folders:
        with suppress(OSError):
            times[folder] = (folder / file).stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def _resumes_beside(run: Path) -> list[Path]:
    stem = re.sub(r"-resume-\d+$", "", run.name)
    return list(run.parent.glob(f"{glob.escape(stem)}-resume-*"))


def resumed_from(run: Path, record: Record) -> Path | None:
    """Return the newest folder in which the same command went on from `run`."""
    paths = [folder / IN_RUN for folder in _newest_first(_resumes_beside(run), IN_RUN)]
    for path in (record.cwd / WHERE_STARTED, *paths):
        with suppress(CkptError):
            found = read_record(path)
            later = found.record if found and found.trusted and _is_same_command(found.record, record) else None
            if later and later.run and later.run.is_dir() and run in later.earlier_runs:
                return later.run
    return None


def _adopted(run: Path, record: Record) -> Journal:
    found = read_record(run / IN_RUN)
    is_own = found and found.trusted and found.record.run == run
    return Journal(found.record if found and is_own else replace(record, run=run), home=run)


def _require_no_rollback(journal: Journal, run: Path) -> None:
    """Raise if a journal that cannot be obeyed cannot be ignored either: the run's newest saves may be the bad ones."""
    if journal.record.run == journal.home and journal.record.changes == Changes() and not journal.too_late:
        return
    if journal.is_trusted:
        cause, fix = f"was written for {journal.home}", "Move the run back."
    else:
        cause = "was not signed with your key on this machine"
        fix = "If each restart has a new home folder, set XDG_STATE_HOME to a folder that lasts."
    message = f"{run / JOURNAL} {cause}, and says that the training went on in {journal.record.run}"
    raise CkptError(
        "untrusted_record", f"{message} with {journal.record.changes}.", f"{fix} {WITHOUT_JOURNAL}", run / JOURNAL
    )


def _is_same_command(one: Record, other: Record) -> bool:
    return one.cwd == other.cwd and in_any_job(one.command) == in_any_job(other.command)


def _hydra_config(run: Path) -> bytes | None:
    for folder in (run, run.parent):
        with suppress(OSError):
            return (folder / _HYDRA_CONFIG).read_bytes()
    return None
