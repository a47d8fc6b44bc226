"""Finding the saves of a run, from names alone where possible. Every command finds them here."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError, DamagedError, NotFoundError, StorageError
from ckpttools.layouts import Weights, find_weights
from ckpttools.models.file_roles import FileRole, file_role, is_open_to_us, is_ordinary
from ckpttools.runs.file_saves import counted_step, entries_of, epoch_of, kept_folders, optimizer_in, series_of, step_of
from ckpttools.runs.framework import Framework, step_in, tags_among
from ckpttools.runs.frameworks import FRAMEWORKS
from ckpttools.runs.frameworks.deepspeed import DEEPSPEED
from ckpttools.runs.frameworks.plain import PLAIN
from ckpttools.runs.latest import latest_path, read_latest
from ckpttools.storage.catalog import Folder
from ckpttools.storage.retry import is_denied
from ckpttools.wording import natural_order

# Accelerate's automatic naming, Lightning and many loops save one level down.
_SAVES_FOLDER = "checkpoints"
_NUMBERED = re.compile(r"(?P<series>(step|checkpoint|epoch|iter)[-_]|global_step_?)[0-9]+")
_BARE_TAG = re.compile(r"global_step[0-9]+")
_TORCH_SUFFIXES = (".pt", ".pth", ".pt.tar", ".pth.tar")
_LIGHTNING_KEY = "pytorch-lightning_version"


@dataclass(frozen=True)
class Save:
    """All that a training wrote at one step: a folder, or one file."""

    step: int
    path: Path
    framework: Framework
    folder: Folder | None = None
    """None for a file, and for a save that cannot be looked into."""
    weights: list[Weights] = field(default_factory=list)
    """Without the leftovers."""
    leftovers: list[Path] = field(default_factory=list)
    """What an earlier training left in the same folder."""
    tag_folder: Path | None = None
    failure: CkptError | None = None
    """Why it cannot be looked into."""
    lacks_optimizer: bool = False
    """True for a file that was meant to hold the weights alone."""

    @property
    def series(self) -> str | None:
        """The part of a numbered name that is not the number. Only the saves of one series are in a known order."""
        return match["series"] if (match := _NUMBERED.fullmatch(self.path.name)) else None


def find_saves(folder: Folder) -> list[Save]:
    """Return the saves of a run, oldest first, or the folder itself if it is one save."""
    if (own := as_save(folder)) is not None:
        return [own]
    saves = _saves_in(folder)
    if not saves and folder.has_folder(_SAVES_FOLDER):
        saves = _saves_in(inner := folder.child(_SAVES_FOLDER)) or _file_saves(inner, admits_any_name=True)
    if not saves and not find_weights(folder):  # Beside other saves or a model, such a file is part of those.
        saves = _file_saves(folder, admits_any_name=True)
    with suppress(DamagedError, NotFoundError):  # The findings about `latest` report these.
        if (named := read_latest(folder)) and not folder.holds(gone := folder.path_named(named, latest_path(folder))):
            message = f"{latest_path(folder)} names {gone.name}, but there is no such folder."
            failure = NotFoundError("missing_tag", message, "Restore that folder, if it was moved.", gone)
            step = step_in(named) or max((save.step + 1 for save in saves), default=0)
            saves.append(Save(step, gone, DEEPSPEED, tag_folder=gone, failure=failure))
    # Of two folders of one step the numbered one comes last, and so wins. The other is a copy that somebody kept.
    return sorted(saves, key=lambda save: (save.step, bool(save.series), natural_order(save.path.name)))


def as_save(folder: Folder) -> Save | None:
    """Return the save that a folder is, or None if it is a run, a model or anything else."""
    save = _recognised(folder, is_in_run=False)
    if save is not None and save.framework is PLAIN and is_open_to_us(folder.parent):
        siblings = (child for child in folder.parent.subfolders if _NUMBERED.fullmatch(child.name))
        return _like_its_siblings(save, (_child_save(child) for child in siblings))
    return save


def run_around(save: Folder) -> Folder:
    """Return the folder that was given to the training as its output."""
    is_automatic = save.parent.name == _SAVES_FOLDER and re.fullmatch(r"checkpoint_[0-9]+", save.name)
    is_logged = save.parent.name == _SAVES_FOLDER and re.match(r"version_[0-9]", save.parent.parent.name)
    return save.parent.parent if is_automatic or is_logged else save.parent


def numbered_folders(run: Folder) -> dict[int, Path]:
    """Return the subfolders that are named like a run's saves, by number, without looking into them."""
    children = (child for child in run.subfolders if _NUMBERED.fullmatch(child.name))
    return {_last_number(child.name): child.path for child in children if not _BARE_TAG.fullmatch(child.name)}


def _saves_in(run: Folder) -> list[Save]:
    # A mended copy stands in for a checkpoint only when the user names it.
    inside = (child for folder in (*kept_folders(run), run) for child in folder.subfolders)
    children = (child for child in inside if is_ordinary(child) and not child.name.startswith("repaired-"))
    saves = list(filter(None, map(_child_save, children)))
    saves = [_like_its_siblings(save, iter(saves)) if save.framework is PLAIN else save for save in saves]
    frameworks = {save.framework for save in saves}
    others = {path for framework in frameworks for path in (*framework.final_model(run), *framework.retired(run))}
    saves = [save for save in saves if save.path not in others]
    return saves + _file_saves(run, admits_any_name=False)


def _file_saves(run: Folder, *, admits_any_name: bool) -> list[Save]:
    """Return the files that are a save each, with the kept ones before those that replaced them."""

    def is_candidate(name: str) -> bool:
        is_plain = admits_any_name and name.endswith(_TORCH_SUFFIXES) and file_role(name) is FileRole.WEIGHTS
        return not name.startswith((".", "repaired-")) and (is_plain or _named_by(name) is not None)

    folders = (*kept_folders(run), run)
    files = [(folder, name) for folder in folders for name in folder.file_names if is_candidate(name)]
    read = [(folder.path / name, _entries_if_readable(folder, name)) for folder, name in files]
    whole = {series_of(path.name) for path, top in read if top and optimizer_in(top)}
    saves: list[Save] = []
    for path, top in read:
        entries = top or {}
        is_lightnings = _LIGHTNING_KEY in entries or "optimizer_states" in entries
        is_plain = optimizer_in(entries) is not None and not is_lightnings
        framework = PLAIN if is_plain else _named_by(path.name)
        # A file that cannot be read is a save that was cut short, if others of its series are saves.
        if framework or (top is None and series_of(path.name) in whole):
            recorded = step_of(entries)
            counted = counted_step(run, run.catalog.file(path)) if is_plain and recorded is None else None
            step = counted or step_in(path.name) or recorded or epoch_of(entries) or 0
            lacks_optimizer = _LIGHTNING_KEY in entries and "optimizer_states" not in entries
            save = Save(step, path, framework or PLAIN, lacks_optimizer=lacks_optimizer)
            saves.append(save if step or entries else replace(save, step=_step_of_unreadable(path, saves)))
    return saves


def _named_by(name: str) -> Framework | None:
    return next((framework for framework in FRAMEWORKS if framework.wrote_file(name)), None)


def _entries_if_readable(folder: Folder, name: str) -> dict[Any, Any] | None:
    try:
        return entries_of(folder, name)
    except StorageError as error:
        if step_in(name) or is_denied(error):  # Doctor reports that of this file, and goes on to the others.
            return None
        raise


def _step_of_unreadable(path: Path, earlier: list[Save]) -> int:
    """Return a step just after that of the files which this one overwrote, or else the number in its name."""
    steps = [save.step + 1 for save in earlier if save.path.name == path.name]
    return max(steps) if steps else 0 if _named_by(path.name) else _last_number(path.name)


def _child_save(child: Folder) -> Save | None:
    if not _NUMBERED.fullmatch(child.name):
        return _recognised(child, is_in_run=True) if is_open_to_us(child) else None
    try:
        return _recognised(child, is_in_run=True)
    except StorageError as error:
        tag = child.path if _BARE_TAG.fullmatch(child.name) else None
        return Save(_last_number(child.name), child.path, DEEPSPEED if tag else PLAIN, tag_folder=tag, failure=error)


def _recognised(folder: Folder, *, is_in_run: bool) -> Save | None:
    weights = find_weights(folder)
    framework = next((framework for framework in FRAMEWORKS if framework.wrote(folder, weights)), None)
    numbered = _NUMBERED.fullmatch(folder.name)
    is_tag = any(tag.path == folder.path for tag in tags_among(weights))
    # A folder of tags is a run, unless it is named as one save or lies among others.
    if framework is DEEPSPEED and not (is_tag or is_in_run or (numbered and "-" in folder.name)):
        return None
    if framework is None and _BARE_TAG.fullmatch(folder.name):  # A save that died before its first shard.
        return Save(_last_number(folder.name), folder.path, DEEPSPEED, folder, weights, tag_folder=folder.path)
    if framework is None and not numbered:
        return None
    return _save(folder, framework or PLAIN, weights)


def _save(folder: Folder, framework: Framework, weights: list[Weights]) -> Save:
    leftovers = framework.leftovers(folder, weights)
    weights = [found for found in weights if found.path not in leftovers]
    tag, name = _current_tag(folder, tags_among(weights)), folder.catalog.real_path(folder.path).name
    step = step_in(folder.name) or step_in(name) or framework.recorded_step(folder)
    step = step or (_step_of_tag(tag) if tag else _last_number(name))
    return Save(step, folder.path, framework, folder, weights, leftovers, tag.path if tag else None)


def _like_its_siblings(save: Save, siblings: Iterator[Save | None]) -> Save:
    """Give a save that was cut short before any telling file the framework of the others in its series."""
    alike = (other for other in siblings if other and other.series == save.series and other.framework is not PLAIN)
    return replace(save, framework=next(alike, save).framework)


def _current_tag(folder: Folder, tags: list[Weights]) -> Weights | None:
    named = None
    with suppress(DamagedError, NotFoundError):
        named = read_latest(folder)
    return next((tag for tag in tags if tag.path.name == named), tags[-1] if tags else None)


def _step_of_tag(tag: Weights) -> int:
    if (step := step_in(tag.folder.catalog.real_path(tag.path).name)) is not None:
        return step
    model_file = next((path.name for path in tag.files if path.name.endswith("mp_rank_00_model_states.pt")), None)
    return _step_in_file(tag.folder, model_file) if model_file else _last_number(tag.path.name)


def _step_in_file(folder: Folder, name: str) -> int:
    return step_of(entries_of(folder, name) or {}) or 0


def _last_number(name: str) -> int:
    return int([0, *re.findall(r"[0-9]{1,18}", name)][-1])
