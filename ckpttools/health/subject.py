"""What doctor is going to look at in one folder. Every file of weights or state is examined, or named as left alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ckpttools.errors import CkptError, NotFoundError
from ckpttools.fixes import RunCommand
from ckpttools.layouts import Weights, absent_parts, find_weights, part_folders
from ckpttools.log import Entry
from ckpttools.models.file_roles import FileRole, file_role, holds_weights, is_open_to_us, is_ordinary, is_tensor_file
from ckpttools.runs.find import Save
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import listed


@dataclass(frozen=True)
class Subject:
    folder: Folder
    is_in_save: bool
    weights: list[Weights] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """Those that are surveyed one by one."""
    parts: list[Subject] = field(default_factory=list)
    """The subfolders of a save or of a model that hold more weights."""
    findings: list[Entry] = field(default_factory=list)
    """What is already known, such as what will not be examined."""

    @property
    def is_empty(self) -> bool:
        return not (self.weights or self.files or self.parts)

    def sizes(self) -> Iterator[int]:
        def size(path: Path) -> int:
            with suppress(CkptError):  # The examination reports it.
                return self.folder.catalog.file(path).size
            return 0

        yield from read_each(list({*self.files, *(path for weights in self.weights for path in weights.files)}), size)
        for part in self.parts:
            yield from part.sizes()


def save_subject(save: Save, folder: Folder) -> Subject:
    # Other tags that are named by a step are other saves. Those of other names are this save's other models.
    weights = [
        w for w in save.weights if not w.layout.has_tags or w.path == save.tag_folder or "step" not in w.path.name
    ]
    leftovers = [*save.leftovers, *(path for found in weights for path in found.layout.leftovers(found))]
    weights = [replace(found, files=tuple(p for p in found.files if p not in leftovers)) for found in weights]
    other_saves = [found.path for found in save.weights if found.path not in (kept.path for kept in weights)]
    subject = _subject(folder, weights, {*leftovers, *other_saves}, is_in_save=True)
    if leftovers:
        names = listed(map(folder.name_of, leftovers))
        message = f"{folder.path} also holds {names}, which this save does not use and which was not checked."
        fix = "If an earlier training left that, move it to another folder."
        subject.findings.append(Entry("warning", "leftover", message, fix, leftovers[0]))
    subject.findings.extend(_unchecked_folders(other_saves))
    return subject


def loose_subject(folder: Folder, saves: Sequence[Save]) -> Subject:
    """Return what a folder holds beside its saves."""
    taken = {path for save in saves for path in (save.path, save.path.parent) if path != folder.path}
    retired = (path for framework in {save.framework for save in saves} for path in framework.retired(folder))
    taken |= {path for path in retired if not folder.catalog.folder(path).subfolders}
    weights = [found for found in find_weights(folder) if found.path not in taken]
    return _subject(folder, weights, taken, is_in_save=False)


def _subject(folder: Folder, weights: list[Weights], skipped: Collection[Path], *, is_in_save: bool) -> Subject:
    subject = Subject(folder, is_in_save, weights)
    holders = {folder.path: folder} | {found.folder.path: found.folder for found in weights}
    passed_over = {*skipped, *(path for found in weights if not found.layout.has_whole_files for path in found.files)}
    for holder in holders.values():
        paths = [path for name in holder.file_names if (path := holder.path / name) not in passed_over]
        answers = read_each(paths, partial(_ask_is_surveyed, holder))
        subject.files.extend(path for path, answer in zip(paths, answers, strict=True) if answer is True)
        subject.findings.extend(answer for answer in answers if isinstance(answer, Entry))
    others = (child for holder in holders.values() for child in holder.subfolders if child.path not in holders)
    inner = [c for c in others if c.path not in skipped and is_ordinary(c) and is_open_to_us(c) and holds_weights(c)]
    parts = part_folders(folder)
    subject.parts.extend(_subject(part, find_weights(part), (), is_in_save=is_in_save) for part in parts)
    subject.findings.extend(absent_parts(folder) if weights else ())
    for child in (c for c in inner if not any(part.path.is_relative_to(c.path) for part in parts)):
        if is_in_save and folder.catalog.link_target(child.path) is None:
            own = {found.path for found in weights}  # They may lie deeper than the child.
            further = [found for found in find_weights(child) if found.path not in own]
            subject.parts.append(_subject(child, further, own, is_in_save=True))
        else:
            subject.findings.extend(_unchecked_folders([child.path]))
    return subject


def _ask_is_surveyed(folder: Folder, path: Path) -> bool | Entry:
    try:
        return _is_surveyed(folder, path)
    except CkptError as error:
        return Entry.of(error)


def _is_surveyed(folder: Folder, path: Path) -> bool:
    role = file_role(path.name)
    if role not in (FileRole.SIDE, FileRole.WEIGHTS, FileRole.STATE):
        return False
    try:
        return is_tensor_file(folder.file(path.name))
    except NotFoundError:
        if role is FileRole.SIDE:
            return False
        raise


def _unchecked_folders(paths: Sequence[Path]) -> Iterator[Entry]:
    for path in paths:
        message = f"{path} holds more weights, which were not checked."
        yield Entry("warning", "unchecked", message, RunCommand("Run {}.", "doctor", (path,)), path)
