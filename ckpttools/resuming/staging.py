"""Making the chosen checkpoint the newest in the folder that the next launch trains in.

Each step is one rename, so after a kill the same checkpoint is chosen again and the rest is done.
"""

from __future__ import annotations

import filecmp
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from ckpttools.resuming import companions, run_folder
from ckpttools.resuming.choose import Choice, folder_now
from ckpttools.resuming.hook.paths import TENSOR_SUFFIXES
from ckpttools.resuming.inherited import among
from ckpttools.resuming.journal import SaveAt
from ckpttools.resuming.plan import Plan
from ckpttools.resuming.record import OWN_FOLDER
from ckpttools.runs.find import find_saves
from ckpttools.runs.frameworks.plain import PLAIN
from ckpttools.wording import listed

_WORK, _READY = Path(OWN_FOLDER, "staging"), Path(OWN_FOLDER, "staged")
_LARGEST_LOG_BYTES = 50_000_000
_LOG_SUFFIXES, _TABLE_SUFFIXES = (".log", ".out", ".err"), (".csv", ".tsv", ".jsonl", ".txt")


class Aside:
    """The folder in a run that takes what an attempt left. Nothing that is put there is ever deleted or replaced."""

    def __init__(self, run: Path, attempt: int) -> None:
        folders = (run / OWN_FOLDER / f"attempt-{number}" for number in itertools.count(max(attempt, 1)))
        self.run, self.path = run, next(folder for folder in folders if not os.path.lexists(folder))
        self.moved: list[Path] = []
        self.replaced: set[Path] = set()
        """Places that now hold a mere copy of an earlier file."""

    def take(self, saves: Iterable[Path]) -> None:
        for save in saves:
            self._place_of(save).parent.mkdir(parents=True, exist_ok=True)
            save.rename(self._place_of(save))
            self.moved.append(save)

    def copy_loose_files(self, saves: set[Path], since: float) -> None:
        """Copy what the next launch may write over: logs, and a final model. The originals may be its inputs."""
        for file in (entry for entry in self.run.iterdir() if entry.is_file() and entry not in saves):
            status = file.stat()
            if (status.st_size <= _LARGEST_LOG_BYTES or status.st_mtime >= since) and not self._has_a_copy(file):
                self.path.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, self._place_of(file))

    def _has_a_copy(self, file: Path) -> bool:
        """Return True for weights that an earlier attempt's folder holds already."""
        copies = (folder / file.name for folder in self.path.parent.glob("attempt-*"))
        is_weights = file.suffix in TENSOR_SUFFIXES
        return is_weights and any(copy.is_file() and filecmp.cmp(file, copy) for copy in copies)

    def copy_logs(self) -> None:
        with suppress(OSError):
            for file in (entry for entry in self.run.iterdir() if _is_log(entry)):
                self.path.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, self._place_of(file))

    def put_logs_back(self) -> None:
        """Undo a start from scratch that began them anew. One that the script appended to stays."""
        with suppress(OSError):
            for copy in filter(_is_log, self.path.iterdir()):
                log, length = self.run / copy.name, copy.stat().st_size
                if not log.exists() or log.stat().st_size < length:
                    shutil.copyfile(copy, log)

    def put_back(self) -> None:
        """Return the saves of a launch that was refused before its first step."""
        for save in self.moved:
            with suppress(OSError):
                if save in self.replaced:
                    self._place_of(save).replace(save)
                elif not os.path.lexists(save):
                    self._place_of(save).rename(save)
        with suppress(OSError):
            shutil.copyfile(self.path / "latest", self.run / "latest")

    def _place_of(self, path: Path) -> Path:
        return self.path / path.relative_to(self.run)


def _is_log(file: Path) -> bool:
    """A large table is more likely the data."""
    is_table = file.suffix in _TABLE_SUFFIXES and file.is_file() and file.stat().st_size <= _LARGEST_LOG_BYTES
    return is_table or (file.suffix in _LOG_SUFFIXES and file.is_file())


def steps_of_saves(run: Path) -> dict[Path, int]:
    """Return the saves that are on the disk, oldest first."""
    saves = find_saves(folder_now(run)) if run.is_dir() else []
    return {save.path: save.step for save in saves if save.path != run and os.path.lexists(save.path)}


def saves_after(run: Path, step: int) -> set[SaveAt]:
    return {save for save in steps_of_saves(run).items() if save[1] > step}


def stage(
    plan: Plan,
    aside: Aside,
    reshard: Callable[[Path, Path, int], None],
    others: Collection[str],
    warn: Callable[[str], None],
) -> None:
    """`others` are the marks of the saves that another training left in the run."""
    source, staged, run = plan.choice.checkpoint.path, plan.staged, plan.output
    saves = steps_of_saves(run)
    needs = needs_of_choice(plan.choice, others, in_place=plan.choice.run == run)
    aside.copy_loose_files(set(saves) | needs.too_late, source.stat().st_mtime)
    later = [path for path, step in saves.items() if step > plan.choice.checkpoint.step and path != staged]
    # Oldest first, since the newest one's log may be what condemns the others.
    aside.take(path for path in later if path not in needs.unrelated)
    aside.take(path for path in needs.too_late if plan.choice.run == run)
    for place, file in needs.carried.items():
        _carry(file, run / place.relative_to(plan.choice.run), aside)
    if needs.lost:
        holder = aside.path if plan.choice.run == run else plan.choice.run
        warn(
            f"The script will not find {listed(needs.lost)}: written after step {plan.choice.checkpoint.step}, and "
            f"ckpt has no earlier version. The later one is in {holder}."
        )
    if needs.cut_short:
        warn(f"{listed(needs.cut_short)} cannot be read, so the script gets the version of another step.")
    if behind := sorted(set(needs.left_behind) - set(needs.cut_short)):
        warn(f"{listed(behind)} was not written with this checkpoint, so the script gets an older one.")
    if source != staged and plan.choice.run == run:  # The hook kept this file when the script saved over it.
        aside.take([staged] if os.path.lexists(staged) else [])
        source.rename(staged)
    elif source != staged or plan.reshards:
        try:
            built = _build(plan, reshard)
            (run / _READY).mkdir(exist_ok=True)
            built.rename(run / _READY / quote(str(staged.relative_to(run)), safe=""))
        finally:
            shutil.rmtree(run / _WORK, ignore_errors=True)
        aside.take([staged] if os.path.lexists(staged) else [])
        finish_staging(run)
        run_folder.carry_best_checkpoint(staged, source, plan.record.cwd)
    for link, name in needs.links.items():
        _point(run / link.relative_to(plan.choice.run), name, aside)
    if plan.staged_tag:
        run_folder.name_latest(plan.staged_tag)


def needs_of_choice(choice: Choice, others: Collection[str], *, in_place: bool) -> companions.Needs:
    save, run = choice.checkpoint, choice.run
    if save.framework != PLAIN.name or save.path == run:
        return companions.Needs()
    saves = steps_of_saves(run)
    return companions.needs_of(save.path, save.step, saves, run, among(saves, others), in_place=in_place)


def _point(link: Path, name: str, aside: Aside) -> None:
    if link.is_symlink() and link.resolve() == link.with_name(name):
        return
    aside.take([link] if os.path.lexists(link) else [])
    aside.replaced.add(link)
    link.symlink_to(name)


def _carry(file: Path, place: Path, aside: Aside) -> None:
    """Copy, since the script may write into the file, which through a link would reach the original."""
    if place.is_file() and filecmp.cmp(file, place):
        return
    work = aside.run / _WORK
    work.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copyfile(file, work / file.name)
        with suppress(OSError):  # A script may find its newest save by time. Bucket mounts can set neither of these.
            (work / file.name).chmod(file.stat().st_mode & 0o777 | 0o200)
            os.utime(work / file.name, ns=(file.stat().st_atime_ns, file.stat().st_mtime_ns))
        aside.take([place] if os.path.lexists(place) else [])
        place.parent.mkdir(parents=True, exist_ok=True)
        (work / file.name).rename(place)
        aside.replaced.add(place)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def finish_staging(run: Path) -> None:
    """Put a whole staged checkpoint into its place, unless the one that it was made from is still there."""
    for ready in (run / _READY).glob("*"):
        place = run / unquote(ready.name)
        if not os.path.lexists(place) and Path(os.path.realpath(place)).is_relative_to(run):
            place.parent.mkdir(parents=True, exist_ok=True)
            ready.rename(place)
    shutil.rmtree(run / _READY, ignore_errors=True)


def _build(plan: Plan, reshard: Callable[[Path, Path, int], None]) -> Path:
    """Reshard by way of links, so that a bare tag does not bring along the files of the run around it."""
    save, work = plan.choice.checkpoint, plan.output / _WORK
    shutil.rmtree(work, ignore_errors=True)
    links, resharded = work / "links" / save.path.name, work / "resharded"
    links.parent.mkdir(parents=True)
    run_folder.link_checkpoint(save.path, links)
    if not (plan.reshards and plan.world_size):
        return links
    reshard(links, resharded, plan.world_size)
    return resharded / save.path.name if save.tag_folder == save.path else resharded
