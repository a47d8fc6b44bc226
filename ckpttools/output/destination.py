"""What is already at the output path, and what may happen to it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ckpttools.errors import OutputError, in_the_way
from ckpttools.fixes import UseOption
from ckpttools.formats.plan import FilePlan, plan_bytes, plan_copy
from ckpttools.layouts import MODEL_FILES, entry_file, weight_files
from ckpttools.log import Log
from ckpttools.models.side_files import Content
from ckpttools.output.commit import Destination
from ckpttools.storage.catalog import Catalog
from ckpttools.storage.source import SourceFile
from ckpttools.storage.store import STAGING_MARK
from ckpttools.wording import listed

_COMPARED_BYTES = 1 << 22


def require_free_file(output: Destination, sources: Iterable[Path], log: Log, *, overwrite: bool) -> None:
    path, catalog = output.path, output.catalog
    if output.folder is not None:
        message = f"{path} is a folder, but its name asks for one file."
        raise OutputError("output_exists", message, "Choose another name, or move that folder away.", path)
    if catalog.exists(path):
        _require_replaceable([path], sources, catalog, overwrite=overwrite)
    if path.name in MODEL_FILES and catalog.exists(path.parent):
        names = [name for name in catalog.folder(path.parent).names if name != path.name]
        if other := entry_file(names, MODEL_FILES):
            winner = entry_file([other, path.name], MODEL_FILES)
            log.warn(f"{path.parent / other} lies beside {path.name}; of the two, transformers loads {winner}.")


def require_apart(output: Path, source: Path, disk: Catalog) -> None:
    """Raise if the copy of a whole checkpoint would lie inside it, and so become its own input."""
    if disk.real_path(output).is_relative_to(disk.real_path(source)):
        message = f"{output} is {source} or lies inside it, and the source is never changed."
        raise OutputError("output_is_source", message, "Choose an output beside it.", output)


def require_new(output: Destination, *, is_folder: bool) -> None:
    """Raise unless the output is absent or, for a folder, empty."""
    folder = output.folder if is_folder else None
    is_empty = folder is not None and all(STAGING_MARK in name for name in folder.names)
    if output.catalog.exists(output.path) and not is_empty:
        raise OutputError("output_exists", f"{output.path} already exists.", "Choose a new output.", output.path)


def plan_folder_changes(
    output: Destination,
    families: Collection[str],
    side_files: Mapping[str, Content | None],
    sources: Collection[Path],
    log: Log,
    *,
    overwrite: bool,
    inner_weights: Collection[str] = (),
) -> tuple[list[str], dict[str, FilePlan]]:
    """Return the names to remove from the output folder, and the side files to write.

    Old weights go, if that is allowed. Any other file that is displaced, or whose content is None, stays as a backup.
    """
    path, catalog, folder = output.path, output.catalog, output.folder
    if folder is None and catalog.status(path) is not None:
        message = f"{path} is a file, but a folder is to be written."
        fix = "Choose another output. For one file, end its name in .safetensors, .bin, .pt or .pth."
        raise OutputError("output_exists", message, fix, path)
    replacing = [*weight_files(folder.names, families), *inner_weights] if folder else []
    _require_replaceable([path / name for name in replacing], sources, catalog, overwrite=overwrite)
    files: dict[str, FilePlan] = {}
    for name, content in side_files.items():
        new = {} if content is None else {name: _plan(content)}
        if folder is None or name in replacing or not folder.holds(path / name):
            files |= new
        elif (status := catalog.status(path / name)) is None or not status.is_file:
            raise in_the_way(path / name, "is neither a file nor a link to one, and the output has a file of that name")
        elif not _is_same(old := catalog.file(path / name), content):
            _require_replaceable([old.path], sources, catalog, overwrite=True)
            numbered = (f"{name}.bak{number or ''}" for number in itertools.count())
            backup = next(candidate for candidate in numbered if not folder.holds(path / candidate))
            replacing.append(name)
            files |= new | {backup: plan_copy(old)}
            log.warn(f"{old.path} {'is replaced' if new else 'does not fit the new model'}; it is kept as {backup}.")
    return replacing, files


def _plan(content: Content) -> FilePlan:
    return plan_bytes(content) if isinstance(content, bytes) else plan_copy(content)


def _is_same(file: SourceFile, content: Content | None) -> bool:
    if not isinstance(content, SourceFile):
        return content is not None and file.size == len(content) and file.head(file.size) == content
    spans = ((start, min(_COMPARED_BYTES, file.size - start)) for start in range(0, file.size, _COMPARED_BYTES))
    is_one_file = file.status.identity == content.status.identity
    return is_one_file or (file.size == content.size and all(file.read(*s) == content.read(*s) for s in spans))


def _require_replaceable(paths: list[Path], sources: Iterable[Path], catalog: Catalog, *, overwrite: bool) -> None:
    read = {status.identity for status in map(catalog.status, sources if paths else ()) if status}
    for path, status in zip(paths, map(catalog.status, paths), strict=True):
        if status and status.identity in read:
            message = f"Writing there would replace {path}, which this job reads."
            raise OutputError("output_is_source", message, "Choose another output.", path)
        if status and status.is_folder and catalog.link_target(path) is None:
            raise in_the_way(path, "is a folder, where a file of weights must go")
    if paths and not overwrite:
        message = f"{paths[0].parent} already holds {listed((path.name for path in paths), 3)}."
        raise OutputError(
            "output_exists", message, UseOption("Pass {}, or choose another output.", "overwrite"), paths[0]
        )
