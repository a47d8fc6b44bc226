"""The files that a plain loop keeps beside its checkpoint and reads again: its weights, its best save, its settings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ckpttools.errors import UnsupportedError
from ckpttools.resuming.choose import folder_now
from ckpttools.runs.file_saves import entries_of, has_weights_in, place_of, series_of
from ckpttools.wording import natural_order

_TENSOR_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
_LOG_NAME = re.compile(r"\.(log|out|err|jsonl|csv|tsv)$|tfevents|^log")
_MODEL_NAME = re.compile(r".*\.safetensors|.*model.*\.(bin|pt|pth)")
_LARGEST_OTHER_BYTES = 50_000_000
_OLDER_NUMBERED_BYTES = 2_000_000_000
_LONGEST_SAVE_SECONDS = 600


def later_weights(chosen: Path, saves: dict[Path, int]) -> set[Path]:
    """Return the numbered weights that came after a save which holds none. Raises if its own have been overwritten."""
    entries = entries_of(folder_now(chosen.parent), chosen.name) if chosen.is_file() else None
    if entries is None or has_weights_in(entries):
        return set()
    place, numbers = place_of(chosen), re.findall(r"[0-9]+", chosen.name)
    others = [path for path in place.parent.iterdir() if path not in saves]
    own = [path for path in others if numbers and re.findall(r"[0-9]+", path.name) == numbers]
    if place != chosen or (not own and max(saves.values(), default=0) > saves.get(chosen, 0)):
        raise UnsupportedError(
            "not_resumable",
            f"{chosen} holds an optimizer and no weights, and the weights of its step have been overwritten.",
            "Resume from the newest step. To allow a rollback, save the weights in the same file as the optimizer.",
            chosen,
        )
    alike = ((path, mine) for path in others for mine in own if series_of(path.name) == series_of(mine.name))
    return {path for path, mine in alike if natural_order(path.name) > natural_order(mine.name)}


def earlier_saves(chosen: Path, step: int, saves: dict[Path, int]) -> dict[Path, Path]:
    """Return, by the place that the script gave it, the last save of each other name up to `step`."""
    found = {place_of(path): path for path, at in saves.items() if at <= step and path.is_file()}
    found.pop(place_of(chosen), None)
    return found


def companions_of(chosen: Path, step: int, saves: dict[Path, int], run: Path) -> dict[Path, Path]:
    """Return, by place, what the script had written by `step`. What came later may be ruined."""
    written = chosen.stat().st_mtime
    later = [path.stat().st_mtime for path, at in saves.items() if at > step and path.exists()]
    # A file that tells no step belongs to the save that is nearest in time.
    until = written + min(max(min(later) - written, 0) / 2, _LONGEST_SAVE_SECONDS) if later else float("inf")
    loose = (file for folder in {run, place_of(chosen).parent} for file in _loose_files(folder, saves))
    found = {file: file for file in loose if file.stat().st_mtime <= until} | earlier_saves(chosen, step, saves)
    series, spent, taken = set(), 0, {}
    for place, file in sorted(found.items(), key=lambda item: item[1].stat().st_mtime, reverse=True):
        name = place.parent / series_of(place.name)
        is_older = name in series and place.parent in (run, place_of(chosen).parent)
        series.add(name)
        spent += file.stat().st_size if is_older else 0
        if not is_older or spent <= _OLDER_NUMBERED_BYTES:
            taken[place] = file
    return taken


def _loose_files(folder: Path, saves: dict[Path, int]) -> Iterator[Path]:
    for path in (path for path in folder.iterdir() if path not in saves and not path.name.startswith(".")):
        if path.is_file():
            is_small = path.stat().st_size <= _LARGEST_OTHER_BYTES and not _LOG_NAME.search(path.name)
            yield from [path] if is_small or path.suffix in _TENSOR_SUFFIXES else []
        elif path.is_dir() and not any(save.is_relative_to(path) for save in saves):
            files = [file for file in path.glob("*") if file.is_file()]
            yield from files if any(_MODEL_NAME.fullmatch(file.name) for file in files) else []
