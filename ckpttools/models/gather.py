"""Collecting a model's side files. Every file is carried unless its role says otherwise, and the rest are named."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ckpttools.errors import DamagedError, NotFoundError, StorageError, extend_fix
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import Config
from ckpttools.models.file_roles import FileRole, file_role, folder_role, holds_weights, is_tensor_file
from ckpttools.models.model import Model
from ckpttools.models.needed_files import needed_tensor_files
from ckpttools.models.parts import MODULE_LIST, PIPELINE_INDEX, listed_parts
from ckpttools.models.side_files import CONFIG, SideFiles, is_loaded_with_model
from ckpttools.storage.catalog import Folder
from ckpttools.storage.source import SourceFile
from ckpttools.storage.store import STAGING_MARK
from ckpttools.storage.stores.request import Fetch
from ckpttools.storage.text import read_json, read_json_object
from ckpttools.wording import format_size, listed

_TEMPLATE_FOLDER = "additional_chat_templates"
_SURPRISING_BYTES = 10**9


def with_side_files(model: Model, output: Path, exclude: Sequence[str], log: Log) -> Model:
    """Give the model all the files in its home that should travel with it. `exclude` holds shell patterns."""
    if (home := model.origin.home) is None:
        return model
    real_home, real_output = map(home.catalog.real_path, (home.path, output))
    inner_output = [home.path / real_output.relative_to(real_home)] if real_home in real_output.parents else []
    # The shards' own folder may be spelled another way than a child of the home.
    holders = {path.parent: home.path / path.parent.name for path in model.origin.files if path.parent != home.path}
    used = {*model.origin.files, *holders.values(), *inner_output, home.path}
    for holder in (holder for holder in holders if holder == model.path):
        if rest := [name for name in home.catalog.folder(holder).names if holder / name not in used]:
            log.note(f"Not copied from {holder}: {listed(rest, 8)}.", code="left_out")
    used -= {home.path / PIPELINE_INDEX, home.path / MODULE_LIST}
    parts = {name: part for name, part in model.parts.items() if not _is_part_excluded(name, exclude)}
    used |= {path for part in parts.values() for path in part.origin.files}
    return replace(model, parts=parts, side_files=_gather(home, used, parts, exclude, log))


def _is_excluded(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.removesuffix("/"), pattern.removesuffix("/")) for pattern in patterns)


def _is_part_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Return True if a pattern names the part's folder, or one around it."""
    return any(_is_excluded(str(path), patterns) for path in (PurePosixPath(name), *PurePosixPath(name).parents[:-1]))


def _gather(
    folder: Folder, used: Collection[Path], parts: Collection[str], exclude: Sequence[str], log: Log
) -> SideFiles:
    carried: dict[str, SourceFile] = {}
    left_out: dict[str, list[str]] = defaultdict(list)
    needed = needed_tensor_files(folder.file_names, folder.file)
    inner = list(listed_parts(folder.names, folder.file))
    modules = [entry.name for entry in inner if not entry.is_component]
    around_parts = {str(path) for part in parts for path in (PurePosixPath(part), *PurePosixPath(part).parents)}
    accounted = {*used, *(parent for path in used for parent in path.parents)}

    def leaves_out(name: str, role: FileRole) -> bool:
        is_excluded = _is_excluded(name, exclude)
        # The weights of a module that were not read, such as those beside an adapter, travel as they are.
        is_read = name.rpartition("/")[0] in parts
        if role is FileRole.WEIGHTS and PurePosixPath(name).parts[0] in modules and not is_read:
            role = FileRole.SIDE
        role = FileRole.SIDE if name in needed else role
        if (is_excluded or role is not FileRole.SIDE) and STAGING_MARK not in name:
            left_out["as asked" if is_excluded else role.value].append(name)
        return is_excluded or role is not FileRole.SIDE

    def enter(child: Folder) -> bool:
        name = f"{folder.name_of(child.path)}/"
        if name[:-1] in around_parts:
            return True
        if child.path in accounted or leaves_out(name, folder_role(child.name)):
            return False
        return not (holds_weights(child) and leaves_out(name, FileRole.WEIGHTS))

    try:
        for part in folder.walk(enter):
            for path in (part.path / name for name in part.file_names if part.path / name not in accounted):
                name = folder.name_of(path)
                if not leaves_out(name, file_role(path.name)) and (file := _open(part, path, name, log)):
                    is_weights = not is_loaded_with_model(name) and is_tensor_file(file)
                    if not (is_weights and leaves_out(name, FileRole.WEIGHTS)):
                        carried[name] = file
    except StorageError as error:
        if error.path and error.path.is_relative_to(folder.path) and error.path != folder.path:
            pattern = glob.escape(folder.name_of(error.path))
            extend_fix(error, UseOption("To do without it, pass {}.", "exclude_files", pattern))
        raise
    _report(folder, carried, left_out, log)
    files = SideFiles.of(carried)
    for name in (name for name in carried if name.endswith(".json") and is_loaded_with_model(name)):
        _warn_if_cut(carried[name], log)
    return files


def _warn_if_cut(file: SourceFile, log: Log) -> None:
    """Parse a JSON file only if its end is odd, since a tokenizer has tens of megabytes."""
    if not file.read(start := max(0, file.size - 64), file.size - start).rstrip().endswith(b"}"):
        try:
            read_json(file)
        except DamagedError as error:
            log.warn(f"{error.message} The output will not load with it.", error.fix, code=error.code, path=file.path)


def loaded_files(folder: Folder) -> SideFiles:
    """Return only the configs, the tokenizer and the code and data that they need, of a folder that may hold more."""
    templates = folder.child(_TEMPLATE_FOLDER).file_names if folder.has_folder(_TEMPLATE_FOLDER) else []
    names = [*folder.file_names, *(f"{_TEMPLATE_FOLDER}/{name}" for name in templates)]
    names = [name for name in names if file_role(PurePosixPath(name).name) is FileRole.SIDE]
    files = SideFiles.of({name: folder.file(name) for name in names if is_loaded_with_model(name)})
    has_code = any(b'"auto_map"' in files.data(name) for name in files if name.endswith("config.json"))
    code = [name for name in names if has_code and name.endswith(".py")]
    needed = sorted(needed_tensor_files(folder.file_names, folder.file))
    return files | SideFiles({name: folder.file(name) for name in (*code, *needed)})


def config_of(model: Model) -> Config:
    """Return the model's config, from its home if it was given no side files. It is empty if there is none."""
    home = model.origin.home
    if CONFIG in model.side_files or home is None or CONFIG not in home:
        return model.side_files.json(CONFIG)
    with suppress(DamagedError, NotFoundError):  # This job does not need it.
        return read_json_object(home.file(CONFIG))
    return {}


def side_files_to_fetch(names: Sequence[str], fetch: Fetch) -> list[str]:
    """Return the names in a repository that `with_side_files` would carry."""
    inner = list(listed_parts(names, fetch))
    modules = [entry.name for entry in inner if not entry.is_component]
    paths = [PurePosixPath(name) for name in names]
    tensors = (path for path in paths if file_role(path.name) in (FileRole.WEIGHTS, FileRole.STATE))
    other_models = {path.parts[0] for path in tensors if path.parts[1:]}.difference(entry.name for entry in inner)

    def is_carried(path: PurePosixPath) -> bool:
        roles = {file_role(path.name), *map(folder_role, path.parts[:-1])}
        allowed = {FileRole.SIDE, FileRole.WEIGHTS} if path.parts[0] in modules else {FileRole.SIDE}
        return roles <= allowed and path.parts[0] not in other_models

    needed = needed_tensor_files(names, fetch)
    return [str(path) for path in paths if is_carried(path) or str(path) in needed]


def _open(folder: Folder, path: Path, name: str, log: Log) -> SourceFile | None:
    try:
        return folder.file(path.name)
    except NotFoundError as error:
        if is_loaded_with_model(name):
            raise
        log.warn(f"{error.message} It is left out.", code="left_out", path=path)
        return None


def _report(folder: Folder, carried: dict[str, SourceFile], left_out: dict[str, list[str]], log: Log) -> None:
    others = {name: file.size for name, file in carried.items() if not is_loaded_with_model(name)}
    if others:
        names = listed(_by_top_level(sorted(others, key=lambda name: -others[name])), 10)
        message = f"Copied from {folder.path} beside the config and tokenizer: {names}."
        if sum(others.values()) < _SURPRISING_BYTES:
            log.note(message, code="carried")
        else:
            fix = UseOption("{} leaves files out.", "exclude_files", "GLOB")
            log.warn(f"{message} That is {format_size(sum(others.values()))}.", fix, code="carried")
    if left_out:
        groups = "; ".join(f"{listed(names, 8)} ({reason})" for reason, names in left_out.items())
        log.note(f"Not copied from {folder.path}: {groups}.", code="left_out")


def _by_top_level(names: Sequence[str]) -> Iterator[str]:
    yield from dict.fromkeys("".join(name.partition("/")[:2]) for name in names)
