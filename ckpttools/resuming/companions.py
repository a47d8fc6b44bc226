"""The files that a plain loop keeps beside its checkpoint and reads again: its weights, its best save, its settings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import UnsupportedError
from ckpttools.resuming.choose import folder_now, is_link_to_a_sibling
from ckpttools.resuming.hook.paths import TENSOR_SUFFIXES, rank_in
from ckpttools.runs.file_saves import COUNTED_STEPS, entries_of, has_weights_in, kept_folders, place_of, series_of
from ckpttools.wording import natural_order

_LOG_NAME = re.compile(r"\.(log|out|err|jsonl|csv|tsv)$|tfevents|^log")
_MODEL_NAME = re.compile(r".*\.safetensors|.*model.*\.(bin|pt|pth)")
_LARGEST_OTHER_BYTES = 50_000_000
_OLDER_NUMBERED_BYTES = 2_000_000_000
_LONGEST_SAVE_SECONDS = 600


@dataclass(frozen=True)
class Needs:
    """What a launch from one save needs done about the other files of its run."""

    carried: dict[Path, Path] = field(default_factory=dict)
    """The file to put in each place."""
    links: dict[Path, str] = field(default_factory=dict)
    """Each link such as `latest.pt`, with the name that it is to point at."""
    too_late: set[Path] = field(default_factory=set)
    """Tensor files that are no saves, and that the script must not find."""
    lost: list[str] = field(default_factory=list)
    """The names of the later files that have no earlier version."""
    cut_short: list[str] = field(default_factory=list)
    """The names of the files whose version for this save cannot be read, so that another stands in."""
    left_behind: list[str] = field(default_factory=list)
    """The names of ranks' files that were not written anew with this save, as the other ranks' were."""
    unrelated: set[Path] = field(default_factory=set)
    """Another training's saves under names of their own, which are in nobody's way."""


def needs_of(chosen: Path, step: int, saves: dict[Path, int], run: Path, others: set[Path], *, in_place: bool) -> Needs:
    """`others` are the saves that another training left in the run."""
    numbered = _later_weights(chosen, saves)
    too_late = numbered | _later_tensor_files(chosen, step, saves)
    links = _links_to_saves(chosen, step, saves)
    unrelated = {save for save in others if save.is_file() and series_of(save.name) != series_of(chosen.name)}
    versions, cut_short = _companions_of(chosen, step, saves, run)
    found = {
        place: file
        for place, file in versions.items()
        if too_late.isdisjoint((file, file.parent)) and place not in links
    }
    # Such as model_best.pt. Later numbered saves are missed by nobody.
    named_saves = {
        save for save, at in saves.items() if at > step and save.is_file() and not re.search("[0-9]", save.name)
    }
    withheld = {place_of(file) for file in (too_late | named_saves) - numbered - unrelated}
    lost = sorted(place.name for place in withheld - {*found, *links, place_of(chosen)})
    if in_place:
        found = {place: file for place, file in found.items() if file != place and saves.get(place, step + 1) > step}
    elif (counted := place_of(chosen).parent / COUNTED_STEPS).is_file():
        found[counted] = counted
    return Needs(found, links, too_late, lost, cut_short, _left_behind(chosen, step, saves, versions), unrelated)


def _left_behind(chosen: Path, step: int, saves: dict[Path, int], versions: dict[Path, Path]) -> list[str]:
    """Return those of a series like `rng_0.pt`, `rng_1.pt` that are of an earlier save, while another is new."""
    earlier = [path.stat().st_mtime for path, at in saves.items() if at < step and path.exists()]
    if not earlier:
        return []
    since = (max(earlier) + chosen.stat().st_mtime) / 2
    beside = {place: file for place, file in versions.items() if file not in saves and _is_beside(file, chosen)}
    kept = {name for holder in kept_folders(folder_now(place_of(chosen).parent)) for name in holder.file_names}
    renewed = {
        series_of(place.name) for place, file in beside.items() if place.name in kept and file.stat().st_mtime > since
    }
    return sorted(
        place.name
        for place, file in beside.items()
        if series_of(place.name) in renewed and file.stat().st_mtime < since
    )


def _later_weights(chosen: Path, saves: dict[Path, int]) -> set[Path]:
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


def _earlier_saves(chosen: Path, step: int, saves: dict[Path, int]) -> dict[Path, Path]:
    """Return, by the place that the script gave it, the last save of each other name up to `step`."""
    found = {place_of(path): path for path, at in saves.items() if at <= step and path.is_file()}
    found.pop(place_of(chosen), None)
    return found


def _later_tensor_files(chosen: Path, step: int, saves: dict[Path, int]) -> set[Path]:
    """Return the other tensor files beside the saves, such as averaged weights, that were written after `step`."""
    files, until = _loose_files(place_of(chosen).parent, saves), _end_of_its_time(chosen, step, saves)
    return {
        file
        for file in files
        if _is_beside(file, chosen) and file.suffix in TENSOR_SUFFIXES and file.stat().st_mtime > until
    }


def _links_to_saves(chosen: Path, step: int, saves: dict[Path, int]) -> dict[Path, str]:
    targets = {path: path.resolve() for path in saves if is_link_to_a_sibling(path)}
    return {link: (target if saves.get(target, 0) <= step else chosen).name for link, target in targets.items()}


def _is_beside(file: Path, chosen: Path) -> bool:
    return place_of(file).parent == place_of(chosen).parent


def _end_of_its_time(chosen: Path, step: int, saves: dict[Path, int]) -> float:
    """A file that tells no step belongs to the save that is nearest in time."""
    written = chosen.stat().st_mtime
    times = (path.stat().st_mtime for path, at in saves.items() if at > step and path.exists())
    later = [time for time in times if time >= written]  # Another training's may have later steps and be older.
    return written + min((min(later) - written) / 2, _LONGEST_SAVE_SECONDS) if later else float("inf")


def _companions_of(chosen: Path, step: int, saves: dict[Path, int], run: Path) -> tuple[dict[Path, Path], list[str]]:
    """Return, by place, what the script had written by `step`, and the names for which another version stands in."""
    until, written = _end_of_its_time(chosen, step, saves), chosen.stat().st_mtime
    loose = [file for folder in {run, place_of(chosen).parent} for file in _loose_files(folder, saves)]
    versions: dict[Path, list[Path]] = {}
    # A kill can fall between the files of one save, so the newest version need not be the chosen save's.
    for file in sorted(loose, key=lambda file: abs(file.stat().st_mtime - written)):
        if file.stat().st_mtime <= until:
            versions.setdefault(place_of(file), []).append(file)
    found = {place: _first_whole(files) for place, files in versions.items()}
    cut_short = sorted(place.name for place, file in found.items() if file != versions[place][0])
    found |= _earlier_saves(chosen, step, saves)
    series, spent, taken = set(), 0, {}
    for place, file in sorted(found.items(), key=lambda item: item[1].stat().st_mtime, reverse=True):
        name = (place.parent / series_of(place.name), rank_in(place.name))
        is_older = name in series and saves.get(file) != step and place.parent in (run, place_of(chosen).parent)
        series.add(name)
        spent += file.stat().st_size if is_older else 0
        if not is_older or spent <= _OLDER_NUMBERED_BYTES:
            taken[place] = file
    return taken, cut_short


def _first_whole(versions: list[Path]) -> Path:
    if len(versions) == 1:
        return versions[0]
    whole = (file for file in versions if entries_of(folder_now(file.parent), file.name) is not None)
    return next(whole, versions[0])


def _loose_files(folder: Path, saves: dict[Path, int]) -> Iterator[Path]:
    """Yield the files that are no saves, with their kept versions."""
    entries = (
        path
        for holder in (*(kept.path for kept in kept_folders(folder_now(folder))), folder)
        for path in holder.iterdir()
    )
    for path in (path for path in entries if path not in saves and not path.name.startswith(".")):
        if path.is_file():
            is_small = path.stat().st_size <= _LARGEST_OTHER_BYTES and not _LOG_NAME.search(path.name)
            yield from [path] if is_small or path.suffix in TENSOR_SUFFIXES else []
        elif path.is_dir() and not any(save.is_relative_to(path) for save in saves):
            files = [file for file in path.glob("*") if file.is_file()]
            yield from files if any(_MODEL_NAME.fullmatch(file.name) for file in files) else []
