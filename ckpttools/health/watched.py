"""The record of what the watch of `ckpt run` saw: the curve, and each save with the death that it came too late for."""

from __future__ import annotations

import hashlib
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ckpttools.errors import CkptError, DamagedError, UnsupportedError
from ckpttools.storage.catalog import Catalog, Folder, Place
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import read_json_object

WATCH_VERSION = 1
WATCH_FILE = Path("_ckpt", "watch.json")
_CODES = {"loss_scale": "loss_scale", "nan_loss": "nan_loss", "diverged": "loss_spike"}
_SAMPLED_FILES, _SAMPLE_BYTES = 3, 2048
_Value = TypeVar("_Value")


class Point(NamedTuple):
    """The mean loss of a few steps, and the loss scale after them. None is what the training does not have."""

    step: int
    loss: float | None
    scale: float | None


@dataclass(frozen=True)
class Fault:
    kind: str
    onset: int
    message: str

    @property
    def code(self) -> str:
        """That of doctor's finding."""
        return _CODES.get(self.kind, "loss_spike")


@dataclass(frozen=True)
class SeenSave:
    """A save that is known by its content, since a later one may take its name and its step."""

    name: str
    """Its path in the run."""
    step: int
    launch: str
    shared_until: int
    """The last step of its past that the stored curve describes. It is below `step` after a rollback."""
    samples: dict[str, str]
    """A digest of parts of its largest files, by their names. A save that is one file has the name "."."""
    fault: Fault | None = None


@dataclass(frozen=True)
class Watched:
    points: list[Point] = field(default_factory=list)
    new_levels: list[int] = field(default_factory=list)
    judges_level: bool = True
    saves: list[SeenSave] = field(default_factory=list)
    """In the order in which they were made."""
    fault: Fault | None = None
    """What the last launch died of."""
    diverged_at: int | None = None
    """The onset of the last divergence that any launch died of."""

    def recognise(self, catalog: Catalog, path: Path, *, is_folder: bool) -> SeenSave | None:
        """Return what is known of the save that is now at this path."""
        digests: dict[str, str | None] = {}
        for seen in reversed(self.saves):
            # A loop's one file is renamed when the next is written.
            if Path(seen.name).name == path.name if is_folder else "." in seen.samples:
                digests |= {name: _digest_at(catalog, path / name) for name in seen.samples.keys() - digests.keys()}
                matches = [digests[name] == digest for name, digest in seen.samples.items() if digests[name]]
                if matches and all(matches):
                    return seen
        return None

    def as_json(self) -> dict[str, Any]:
        points = [[step, _stored(loss), _stored(scale)] for step, loss, scale in self.points]
        return {"version": WATCH_VERSION} | asdict(self) | {"points": points}


def samples_of(save: Place) -> dict[str, str]:
    if not isinstance(save, Folder):
        return {".": _digest(save)}
    files = (folder.file(name) for folder in save.walk(lambda _: True) for name in folder.file_names)
    # A resume rewrites the small text files of its copy.
    binary = [file for file in files if file.path.suffix != ".json" and file.path.name != "latest"]
    return {save.name_of(file.path): _digest(file) for file in sorted(binary, key=lambda f: -f.size)[:_SAMPLED_FILES]}


def read_watched(catalog: Catalog, run: Path) -> Watched:
    """Return the run's record, which is empty if it has none. Raises if that cannot be used."""
    path = run / WATCH_FILE
    if catalog.status(path) is None:
        return Watched()
    fields = read_json_object(catalog.file(path))
    if (version := fields.get("version")) != WATCH_VERSION:
        message = f"{path} is of version {version!r}, and this ckpt reads version {WATCH_VERSION}."
        raise UnsupportedError("record_version", message, "Upgrade ckpttools.", path)
    try:
        return _parse(fields)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DamagedError("bad_record", f"{path} is not a valid record ({error!r}).", "Delete it.", path) from error


def _digest_at(catalog: Catalog, path: Path) -> str | None:
    with suppress(CkptError):  # The findings about the save's files report this.
        return _digest(catalog.file(path))
    return None


def _digest(file: SourceFile) -> str:
    """Hash the middle and the end, where a torch file lists the CRCs of its records."""
    length = min(_SAMPLE_BYTES, file.size)
    parts = (file.read(offset, length) for offset in ((file.size - length) // 2, file.size - length))
    return hashlib.sha256(b"".join([str(file.size).encode(), *parts])).hexdigest()[:16]


def _stored(number: float | None) -> float | str | None:
    if number is None:
        return None
    return float(f"{number:.7g}") if math.isfinite(number) else "nan"


def _parse(fields: dict[str, Any]) -> Watched:
    points = [
        Point(_step(step), *(None if number is None else float(number) for number in (loss, scale)))
        for step, loss, scale in fields["points"]
    ]
    saves = [
        SeenSave(
            _name(save["name"]),
            _step(save["step"]),
            _typed(save["launch"], str),
            _step(save["shared_until"]),
            {_name(name): _typed(digest, str) for name, digest in _typed(save["samples"], dict).items()},
            _fault(save["fault"]),
        )
        for save in fields["saves"]
    ]
    levels = list(map(_step, fields["new_levels"]))
    diverged_at = None if fields.get("diverged_at") is None else _step(fields["diverged_at"])
    return Watched(points, levels, _typed(fields["judges_level"], bool), saves, _fault(fields["fault"]), diverged_at)


def _fault(fields: Any) -> Fault | None:
    if fields is None:
        return None
    return Fault(_typed(fields["kind"], str), _step(fields["onset"]), _typed(fields["message"], str))


def _name(value: object) -> str:
    name = _typed(value, str)
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise ValueError(f"{name} is not inside the run")
    return name


def _step(value: object) -> int:
    if not 0 <= (step := _typed(value, int)) < 2**63:
        raise ValueError("a step is out of range")
    return step


def _typed(value: object, kind: type[_Value]) -> _Value:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}")
    return value
