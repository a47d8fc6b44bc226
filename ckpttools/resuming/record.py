"""The record of a launch, which lets `ckpt resume` do without a command. One that is not signed is not run unasked."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttools.errors import DamagedError, UnsupportedError
from ckpttools.log import Log
from ckpttools.models.file_roles import is_open_to_us
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.signed import is_signed, read_fields, write_signed
from ckpttools.storage.address import Url
from ckpttools.storage.stores import disk_catalog

RECORD_VERSION = 1
# Trainer's `push_to_hub` leaves out names that start with an underscore.
OWN_FOLDER = "_ckpt"
IN_RUN = Path(OWN_FOLDER, "run.json")
WHERE_STARTED = Path(".ckpt-last-run.json")
_REPLACE = "Delete it, and give the training command after `--`."


@dataclass(frozen=True)
class Record:
    """How a run was launched.

    `command` is as the user typed it, so it may name any of `earlier_runs`, which are listed newest first.
    `world_size` is the rank count that the run trains on, where that was seen or stated.
    """

    command: tuple[str, ...]
    cwd: Path
    run: Path | None = None
    earlier_runs: tuple[Path, ...] = ()
    changes: Changes = dataclasses.field(default_factory=Changes)
    world_size: int | None = None


@dataclass(frozen=True)
class FoundRecord:
    record: Record
    path: Path
    trusted: bool


def write_record(record: Record, path: Path) -> None:
    write_signed(_fields(record), path)


def remember(record: Record, warn: Callable[[str], None]) -> None:
    """Write the record where the training starts, and in its run if that is known."""
    for path in (record.cwd / WHERE_STARTED, *([record.run / IN_RUN] if record.run else [])):
        try:
            if record.run:  # The script may not have made it yet.
                record.run.mkdir(parents=True, exist_ok=True)
            write_record(record, path)
        except OSError as error:
            warn(f"The command could not be recorded in {path}: {error.strerror}.")


def read_record(path: Path) -> FoundRecord | None:
    if (fields := read_fields(path)) is None:
        return None
    version = fields.get("version")
    if version != RECORD_VERSION:
        message = f"{path} is a record of version {version!r}, and this ckpt reads version {RECORD_VERSION}."
        raise UnsupportedError("record_version", message, f"Upgrade ckpttools. Or: {_REPLACE}", path)
    try:
        record = parse_record(fields)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DamagedError("bad_record", f"{path} is not a valid record ({error}).", _REPLACE, path) from error
    return FoundRecord(record, path, is_signed(_fields(record) | {"signature": fields.get("signature")}))


def record_for(run: Path) -> FoundRecord | None:
    """Return the run's own record, or else that of a launch from here or of a resume beside it."""
    if own := read_record(run / IN_RUN):
        return own
    if isinstance(run, Url):
        return None
    around = disk_catalog(Log()).folder(run.parent)
    later = (folder for folder in around.subfolders if "-resume-" in folder.name) if is_open_to_us(around) else ()
    beside = [folder.path / IN_RUN for folder in later if is_open_to_us(folder) and folder.holds(folder.path / IN_RUN)]
    for path in (WHERE_STARTED, *sorted(beside, key=os.path.getmtime, reverse=True)):
        with suppress(DamagedError, UnsupportedError):
            found = read_record(path)
            if found and found.record.run == run:
                return found
            if found and run in found.record.earlier_runs:
                # The changes belong to the later run.
                earlier = found.record.earlier_runs[found.record.earlier_runs.index(run) + 1 :]
                return dataclasses.replace(
                    found, record=dataclasses.replace(found.record, run=run, earlier_runs=earlier, changes=Changes())
                )
    return None


def _fields(record: Record) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(record), default=str))
    return {"version": RECORD_VERSION} | fields


def parse_record(fields: dict[str, Any]) -> Record:
    changes, world_size = Changes(**fields["changes"]), fields["world_size"]
    counts = (changes.split_batch, changes.global_batch or 1, changes.precision_until_step or 1, world_size or 1)
    if not (
        all(type(count) is int and count > 0 for count in counts)
        and math.isfinite(changes.lr_scale)
        and changes.lr_scale > 0
        and changes.precision in (None, "fp32", "bf16")
    ):
        raise ValueError("changes are out of range")
    command, run = _texts(fields["command"]), fields["run"]
    if not command:
        raise ValueError("command is empty")
    cwd, *runs = map(Path, _texts([fields["cwd"], *([] if run is None else [run])]))
    return Record(
        command, cwd, next(iter(runs), None), tuple(map(Path, _texts(fields["earlier_runs"]))), changes, world_size
    )


def _texts(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) and "\0" not in item for item in value):
        raise TypeError("expected a list of strings")
    return tuple(value)
