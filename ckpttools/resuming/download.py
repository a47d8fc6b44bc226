"""A run in a bucket: it is judged there, and only the checkpoint to go on from is brought to a disk."""

from __future__ import annotations

import hashlib
import itertools
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import NotFoundError, UnsupportedError
from ckpttools.formats.plan import plan_copy
from ckpttools.health.last_good import with_picked_saves_read
from ckpttools.health.report import CheckpointReport, RunReport
from ckpttools.log import Log
from ckpttools.output.commit import Commit, claimed
from ckpttools.resuming.choose import Choice, examine_save, folder_now
from ckpttools.storage.address import Url
from ckpttools.storage.source import SourceFile
from ckpttools.storage.store import STAGING_MARK
from ckpttools.tensors.stream import Progress
from ckpttools.wording import format_size


@dataclass
class Download:
    """Puts the checkpoint into a run folder of its own in `parent`, which then stands for the run."""

    run: Url
    parent: Path
    log: Log
    say: Callable[[str], None]
    progress: Progress | None
    _made: list[Path] = field(default_factory=list)
    _spoilt: set[Path] = field(default_factory=set)

    def chosen(
        self, report: RunReport, choose: Callable[[RunReport], Choice], *, quick: bool, dry_run: bool
    ) -> tuple[Choice, RunReport]:
        """Return a choice that has passed a whole examination, and `report`, a quick one, with what that found.

        The data is examined on the disk, so that it is fetched once. A dry run examines it in the bucket.
        """
        copies: dict[Path, Path] = {}

        def fetched(save: Path) -> Path:
            files = self._files_of(save)
            copies[save] = copy = self._place_for(files)
            return save if dry_run else self._fetch(save, files, copy)

        def discard() -> None:
            copies.clear()
            while self._made:
                shutil.rmtree(self._made.pop())

        def examine_whole(save: CheckpointReport) -> RunReport:
            if copies:
                self.say(f"The data of {[*copies][-1]} is not sound, so an earlier checkpoint is tried.")
                discard()
            while True:
                found = examine_save(fetched(save.path), self.log, self.progress)
                if found.healthy or self._made or dry_run:
                    return found
                self._spoilt.add(copies[save.path])  # An earlier download proves nothing about the bucket.

        try:
            if not quick:
                report = with_picked_saves_read(report, lambda known: [choose(known).checkpoint], examine_whole)
        except (NotFoundError, UnsupportedError):  # No save is left to choose.
            discard()
            raise
        choice = choose(report)
        if choice.checkpoint.path not in copies:
            discard()
            fetched(choice.checkpoint.path)
        return choice.moved(copies[choice.checkpoint.path]), report

    def _files_of(self, save: Path) -> dict[str, SourceFile]:
        run = folder_now(self.run, self.log)
        place = run.catalog.open(save)
        if isinstance(place, SourceFile):
            return {run.name_of(save): place}
        paths = (folder.path / name for folder in place.walk(lambda _: True) for name in folder.file_names)
        return {run.name_of(path): run.catalog.file(path) for path in paths if STAGING_MARK not in path.name}

    def _place_for(self, files: dict[str, SourceFile]) -> Path:
        """Name the folder after the objects' versions, so that a whole copy from an earlier call is used again."""
        versions = repr([(str(file.path), file.status.version) for file in files.values()])
        stem = f"{self.run.name}-downloaded-{hashlib.sha256(versions.encode()).hexdigest()[:8]}"
        disk = folder_now(self.parent).catalog

        def is_whole(copy: Path) -> bool:
            return all((own := disk.status(copy / name)) and own.size == file.size for name, file in files.items())

        places = (self.parent / f"{stem}{-number or ''}" for number in itertools.count())
        return next(copy for copy in places if copy not in self._spoilt and (not disk.exists(copy) or is_whole(copy)))

    def _fetch(self, save: Path, files: dict[str, SourceFile], copy: Path) -> Path:
        disk = folder_now(copy, self.log).catalog
        with claimed(copy, disk, dry_run=False) as destination:
            if destination.folder is None:
                self.say(f"Downloading {save} ({format_size(sum(file.size for file in files.values()))}) to {copy}.")
                destination.commit(Commit({n: plan_copy(file) for n, file in files.items()}, progress=self.progress))
                self._made.append(copy)
        return copy / save.relative_to(self.run)


def with_local_run(words: Sequence[str], run: Url, choice: Choice) -> tuple[str, ...]:
    """Point the arguments that name the run in the bucket, or one of its checkpoints, at its copy."""
    saved = choice.checkpoint.path.relative_to(choice.run)

    def local(word: str) -> str:
        flag, url, rest = word.partition(str(run))
        if not url or flag[-1:] not in ("", "="):
            return word
        if not rest.strip("/"):
            return f"{flag}{choice.run}"
        is_checkpoint = re.sub(r"\d+", "0", rest.rstrip("/")) == re.sub(r"\d+", "0", f"/{saved}")
        return f"{flag}{choice.checkpoint.path}" if is_checkpoint else word

    return tuple(map(local, words))
