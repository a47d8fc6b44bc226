"""What is already at the output path, and what may happen to it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import OutputError
from ckpttools.layouts.model_folder import MODEL_FILES, entry_file, weight_files
from ckpttools.storage.source import SourceFile, list_folder
from ckpttools.wording import listed


@dataclass
class FolderChanges:
    replacing: list[str] = field(default_factory=list)
    small_files: dict[str, bytes] = field(default_factory=dict)
    """Those that need writing, with a backup of each that they displace."""
    warnings: list[str] = field(default_factory=list)


def require_free_file(output: Path, sources: Iterable[Path], *, overwrite: bool) -> None:
    if output.is_dir():
        message = f"{output} is a folder, but its name asks for one file."
        raise OutputError("output_exists", message, "Choose another name, or move that folder away.", output)
    if os.path.lexists(output):
        _require_replaceable([output], _identities(sources), overwrite)


def shadowing_warnings(output: Path) -> list[str]:
    """One file of weights can hide others in its folder from `from_pretrained`, or be hidden by them."""
    names = [path.name for path in list_folder(output.parent)] if output.parent.is_dir() else []
    other = entry_file([name for name in names if name != output.name], MODEL_FILES)
    if other is None or output.name not in MODEL_FILES:
        return []
    winner = entry_file([other, output.name], MODEL_FILES)
    return [f"{output.parent / other} lies beside {output.name}; of the two, transformers loads {winner}."]


def require_new_output(output: Path, source: Path, *, is_folder: bool) -> None:
    """For a copy of a whole checkpoint, which replaces nothing and would be its own input if it lay inside."""
    if output.resolve().is_relative_to(source.resolve()):
        message = f"{output} is {source} or lies inside it, and the source is never changed."
        raise OutputError("output_is_source", message, "Choose an output beside it.", output)
    if os.path.lexists(output) and not (is_folder and output.is_dir() and not list_folder(output)):
        raise OutputError("output_exists", f"{output} already exists.", "Choose a new output.", output)


def plan_folder_changes(
    output: Path,
    families: Collection[str],
    small_files: Mapping[str, bytes | None],
    sources: Iterable[Path],
    *,
    overwrite: bool,
) -> FolderChanges:
    """Old weights go, if allowed. Any other file that is displaced, or whose content is None, stays as a backup."""
    if not output.exists():
        return FolderChanges(small_files={name: data for name, data in small_files.items() if data is not None})
    if not output.is_dir():
        message = f"{output} is a file, but a folder is to be written."
        fix = "Choose another output. For one file, end its name in .safetensors, .bin, .pt or .pth."
        raise OutputError("output_exists", message, fix, output)
    read = _identities(sources)
    old_weights = weight_files((path.name for path in list_folder(output)), families)
    _require_replaceable([output / name for name in old_weights], read, overwrite)
    changes = FolderChanges(list(old_weights))
    for name, data in small_files.items():
        path = output / name
        new = {} if data is None else {name: data}
        if name in old_weights or not os.path.lexists(path):
            changes.small_files |= new
            continue
        file = SourceFile(path)
        if (old := bytes(file.read(0, file.size))) == data:
            continue
        _require_replaceable([path], read, overwrite=True)
        numbered = (f"{name}.bak{number or ''}" for number in range(1 << 20))
        backup = next(candidate for candidate in numbered if not os.path.lexists(output / candidate))
        changes.replacing.append(name)
        changes.small_files |= new | {backup: old}
        fate = "is replaced" if new else "belongs to another tokenizer"
        changes.warnings.append(f"{path} {fate}; the old one is kept as {backup}.")
    return changes


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    found = set()
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            found.add((status.st_dev, status.st_ino))
    return found


def _require_replaceable(paths: list[Path], read: set[tuple[int, int]], overwrite: bool) -> None:
    for path in paths:
        if _identities([path]) & read:
            message = f"Writing there would replace {path}, which this job reads."
            raise OutputError("output_is_source", message, "Choose another output.", path)
        if path.is_dir() and not path.is_symlink():
            message = f"{path} is a folder, where a file of weights must go."
            raise OutputError("output_exists", message, "Move it away, or choose another output.", path)
    if paths and not overwrite:
        message = f"{paths[0].parent} already holds {listed((path.name for path in paths), 3)}."
        raise OutputError("output_exists", message, "Pass `--overwrite`, or choose another output.", paths[0])
