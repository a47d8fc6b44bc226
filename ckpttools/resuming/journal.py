"""All that ckpt must know to go on with a training after it was itself stopped: launches, remedies and rollbacks.

The journal lies in the folder that the script names, or for `ckpt resume` in the new run folder. It is replaced whole,
and before each step that it describes, so a kill at any moment leaves one that can be acted on.
"""

from __future__ import annotations

import dataclasses
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttools.errors import DamagedError, OutputError, UnsupportedError
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.record import OWN_FOLDER, Record, parse_record
from ckpttools.resuming.result import Attempt
from ckpttools.resuming.signed import is_signed, read_fields, write_signed

JOURNAL_VERSION = 1
JOURNAL = Path(OWN_FOLDER, "journal.json")
WITHOUT_JOURNAL = "Or delete it, which forgets every rollback and remedy, and use `ckpt resume`."
SaveAt = tuple[Path, int]
"""A save and its step. A path alone would not do for a file that is saved over."""


@dataclass(frozen=True)
class Launched:
    """One launch, with what the next one is decided by."""

    attempt: Attempt
    precision: str | None = None
    micro_batch: int | None = None
    can_checkpoint_activations: bool = False
    has_trained: bool = False
    death: str | None = None
    """The kind of death that the watch saw, even if a signal then ended the launch."""
    sudden_nan_step: int | None = None
    is_answered: bool = False
    """Its remedy is among the record's changes."""


@dataclass
class Journal:
    """`record.run` is the folder that the training now saves into."""

    record: Record
    home: Path | None = None
    """The folder that holds the journal. None until the training has named one."""
    request: str | None = None
    """A digest of the arguments of the `ckpt resume` that began it."""
    in_place: bool = False
    launches: list[Launched] = field(default_factory=list)
    budget_from: int = 0
    """The launches before this one were of another command or config, and are not counted."""
    too_late: set[SaveAt] = field(default_factory=set)
    """Saves that are never gone back to, however sound they look."""
    asked_for: SaveAt | None = None
    """A save that the user chose, whatever doctor says of it."""
    skipped_steps: list[int] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    """The training's settings, as the hook last reported them."""
    files: dict[str, str] = field(default_factory=dict)
    """A digest of each script and config file that the command names."""
    began_empty: bool = False
    """The run held no save when this journal began."""
    inherited: list[str] = field(default_factory=list)
    """The marks of the saves that the run held already, unless the training went on from them."""
    training: str = field(default_factory=lambda: secrets.token_hex(8))
    """Shared with the resumes of this training, and with no other that later takes its folder's name."""
    origin: list[str] = field(default_factory=list)
    """The mark of the save that a `ckpt resume` began from."""
    resume_flag: str | None = None
    """The script and its own flag for resuming, if the command lacks that."""
    resume_flag_takes: str | None = None
    """What that flag was set to when the script loaded: the `checkpoint`, its `folder`, or `nothing`."""
    scheduler_job: str | None = None
    hook: Path | None = None
    """The hook folder of a launch that has not been seen to end."""
    is_trusted: bool = field(default=True, compare=False)

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return tuple(launched.attempt for launched in self.launches)

    @property
    def outcome(self) -> str | None:
        return self.launches[-1].attempt.outcome if self.launches else None

    @property
    def has_finished(self) -> bool:
        """True if the training ran to its end, and no launch has trained since."""
        outcomes = [
            one.attempt.outcome for one in self.launches if one.has_trained or one.attempt.outcome == "finished"
        ]
        return outcomes[-1:] == ["finished"]

    def store(self) -> None:
        if self.home is None:
            return
        fields = dataclasses.asdict(self) | {"version": JOURNAL_VERSION, "too_late": sorted(self.too_late)}
        del fields["is_trusted"]
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            write_signed(fields, self.home / JOURNAL)
        except OSError as error:
            raise cannot_write(self.home / JOURNAL, error) from error

    def forget(self) -> None:
        """Take the journal out of its folder."""
        if self.home is not None:
            with suppress(OSError):
                (self.home / JOURNAL).unlink()
        self.home = None


def cannot_write(path: Path, error: OSError) -> OutputError:
    fix = "Free some space or mend its permissions, and run the same command again: it goes on from here."
    return OutputError("write_failed", f"{path} cannot be written: {error.strerror or error}.", fix, path)


def read_journal(folder: Path) -> Journal | None:
    path = folder / JOURNAL
    if (fields := read_fields(path)) is None:
        return None
    if (version := fields.get("version")) != JOURNAL_VERSION:
        message = f"{path} is a journal of version {version!r}, and this ckpt reads version {JOURNAL_VERSION}."
        raise UnsupportedError("record_version", message, f"Upgrade ckpttools. {WITHOUT_JOURNAL}", path)
    try:
        return _parse(fields)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        message = f"{path} is not a valid journal ({error})."
        raise DamagedError("bad_record", message, f"Restore it. {WITHOUT_JOURNAL}", path) from error


def _parse(fields: dict[str, Any]) -> Journal:
    own = {name: value for name, value in fields.items() if name not in ("version", "signature")}
    own.setdefault("training", "")
    own |= {name: _path(fields[name]) for name in ("home", "hook")}
    own |= {
        "record": parse_record(fields["record"]),
        "launches": [Launched(**entry | {"attempt": _attempt(entry["attempt"])}) for entry in fields["launches"]],
        "too_late": {(Path(path), step) for path, step in fields["too_late"]},
        "asked_for": (asked := fields["asked_for"]) and (Path(asked[0]), asked[1]),
    }
    return Journal(**own, is_trusted=is_signed(fields))


def _attempt(fields: dict[str, Any]) -> Attempt:
    typed: dict[str, Any] = {name: tuple(fields[name]) for name in ("command", "skipped_steps")}
    typed |= {"checkpoint": _path(fields["checkpoint"]), "changes": Changes(**fields["changes"])}
    return Attempt(**fields | typed)


def _path(text: str | None) -> Path | None:
    return None if text is None else Path(text)
