"""Telling a training's own saves from those that an earlier one left in its folder.

A save's mark is its name and when its largest file was written. That lasts through a move, until it is saved over.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path


def marks_of(saves: Iterable[Path]) -> list[str]:
    return [f"{save.name}@{at}" for save in saves if (at := _written_at(save)) is not None]


def among(saves: Iterable[Path], marks: Collection[str]) -> set[Path]:
    """Return the saves that have not been written anew since `marks` were taken."""
    return {save for save in saves if marks and f"{save.name}@{_written_at(save)}" in marks}


def is_replaced(marks: Collection[str], saves: Iterable[Path]) -> bool:
    """Return True if one of the marked saves has been written anew."""
    names = {mark.rpartition("@")[0] for mark in marks}
    namesakes = [save for save in saves if save.name in names]
    return bool(namesakes) and not among(namesakes, marks)


def _written_at(save: Path) -> int | None:
    files = []
    for file in (save, *save.rglob("*")):
        with suppress(OSError):
            if file.is_file():
                files.append(file.stat())
    return max((file.st_size, file.st_mtime_ns) for file in files)[1] if files else None
