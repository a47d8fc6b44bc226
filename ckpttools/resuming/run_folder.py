"""The new run folder: links to the chosen checkpoint, so that rotation there removes nothing of the old run."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import OutputError
from ckpttools.resuming.choose import folder_now
from ckpttools.resuming.journal import JOURNAL
from ckpttools.resuming.record import IN_RUN, OWN_FOLDER, WHERE_STARTED
from ckpttools.runs.frameworks.trainer import TRAINER_CHECKPOINT, TRAINER_STATE, trainer_state
from ckpttools.storage.text import json_bytes, open_text

_TENSOR_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".distcp")
_LARGEST_COPY_BYTES = 50_000_000


def absolute(path: Path) -> Path:
    return folder_now(path).catalog.real_path(path)


def default_output(run: Path) -> Path:
    stem = re.sub(r"-resume-\d+$", "", run.name)
    candidates = (run.parent / f"{stem}-resume-{number}" for number in itertools.count(1))
    return next(path for path in candidates if not folder_now(run).catalog.exists(path))


def require_usable(output: Path, runs: Sequence[Path], checkpoints: Iterable[Path]) -> None:
    fix = "Pass `--output` a new or empty folder."
    if output in runs or any(output.is_relative_to(checkpoint) for checkpoint in checkpoints):
        raise OutputError("output_is_source", f"{output} is part of the old run, which is never written.", fix, output)
    folder = folder_now(output)
    status = folder.catalog.status(output)
    if folder.catalog.exists(output) and (status is None or not status.is_folder or folder.names):
        raise OutputError("output_exists", f"{output} exists and is not an empty folder.", fix, output)
    require_on_python_path(output)


def require_on_python_path(output: Path) -> None:
    if os.pathsep in str(output):
        fix = "Train in a folder of another name."
        raise OutputError("bad_output", f"{output} has a {os.pathsep!r}, which PYTHONPATH cannot carry.", fix, output)


def link_checkpoint(source: Path, target: Path) -> None:
    """Make real folders, links to tensor files, and copies of the small files that a script might rewrite."""
    if source.is_file():  # A script overwrites such a save, which through a link would reach the original.
        shutil.copyfile(source, target)
        return
    for part in folder_now(source).walk(lambda _: True):
        folder = target / part.path.relative_to(source)
        folder.mkdir(parents=True, exist_ok=True)
        for file in (part.path / name for name in part.file_names):
            if file.suffix not in _TENSOR_SUFFIXES and file.is_file() and file.stat().st_size <= _LARGEST_COPY_BYTES:
                shutil.copyfile(file, folder / file.name)
            else:
                _link(file, folder / file.name)


def _link(file: Path, link: Path) -> None:
    try:
        link.symlink_to(file.resolve())
    except OSError:  # Bucket mounts have no links.
        shutil.copyfile(file, link)


def name_latest(tag_folder: Path) -> None:
    latest = tag_folder.with_name("latest")
    new = latest.with_name(".latest.tmp")
    new.write_text(tag_folder.name)
    new.replace(latest)


def carry_best_checkpoint(staged: Path, source: Path, cwd: Path) -> None:
    """Link Trainer's best checkpoint too. It remembers that by path, and expects it in the folder that it rotates."""
    if staged.is_file() or not isinstance(named := trainer_state(folder_now(staged)).get("best_model_checkpoint"), str):
        return
    with open_text(folder_now(staged).file(TRAINER_STATE)) as text:
        state = json.load(text)
    name = Path(named).name
    exists = TRAINER_CHECKPOINT.fullmatch(name) and (source.parent / name).is_dir()
    if exists and not (staged.parent / name).exists():
        link_checkpoint(source.parent / name, staged.parent / name)
        older = staged.stat().st_mtime - 60  # Rotation goes by modification time.
        os.utime(staged.parent / name, (older, older))
    elsewhere = str(cwd / named) if (cwd / named).is_dir() else None  # In the run that this one began from.
    state["best_model_checkpoint"] = str(staged.parent / name) if exists else elsewhere
    (new := staged / f".{TRAINER_STATE}.tmp").write_bytes(json_bytes(state))
    new.replace(staged / TRAINER_STATE)


class Undo:
    """Takes back what ckpt did for a resume whose first launch was refused, and leaves what the script wrote."""

    def __init__(self, output: Path, cwd: Path, *, keeps_contents: bool) -> None:
        self._output, self._keeps_contents = output, keeps_contents
        self._staged: list[Path] = []
        self._records: dict[Path, bytes | None] = dict.fromkeys(
            (cwd / WHERE_STARTED, output / IN_RUN, output / JOURNAL)
        )
        for path in self._records:
            with suppress(OSError):
                self._records[path] = path.read_bytes()

    def note_staged(self) -> None:
        if not self._keeps_contents:
            self._staged = [path for path in self._output.iterdir() if path.name != OWN_FOLDER]

    def take_back(self) -> None:
        for path, before in self._records.items():
            with suppress(OSError):
                path.unlink() if before is None else path.write_bytes(before)
        for path in () if self._keeps_contents else (*self._staged, self._output / OWN_FOLDER):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self._output.rmdir()
