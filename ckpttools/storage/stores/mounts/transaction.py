"""Output on a bucket mount that loads whole or not at all.

Files are written to `new/` in a staging folder and then brought in one by one, with what loaders look for last. Where
that would take a copy, an output that replaces nothing is written under its final names instead, and some of its files
stay unfinished until the commit. Either way, a journal is stored before the destination is touched.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from ckpttools.errors import in_the_way
from ckpttools.log import Log
from ckpttools.storage.store import ExplainedFailure, Manifest, Share, completes_folder
from ckpttools.storage.stores.mounts.claim import STOP, Claim, claim, is_held, require_held
from ckpttools.storage.stores.mounts.files import names_in, put, status_of
from ckpttools.storage.stores.mounts.journal import JOURNAL, Journal, wrong_sizes
from ckpttools.storage.stores.mounts.receipts import RECEIPTS, Found
from ckpttools.storage.stores.mounts.share import MountShare, MountTicket, shows_early, waiting_files

# Marks a staging folder whose files are the user's to look at.
_KEPT = "kept"
# Other ranks' files can be neither read nor deleted until those ranks have closed them.
_UNDO_PAUSES_SECONDS = (0.0, 0.2, 0.5, 2.0)


class MountTransaction:
    reads_back = True

    def __init__(self, held: Claim, destination: Path, *, is_one_file: bool) -> None:
        self.early_names: Collection[str] = ()
        self._claim = held
        self._root = held.root
        self._destination = destination
        self._is_one_file = is_one_file
        self._journal: Journal | None = None
        self._is_in_place = False
        self._has_touched = False
        self._is_committed = False

    def prepare(self, manifest: Manifest) -> MountTicket:
        sizes = manifest.sizes
        if self._is_one_file and self._destination.name not in sizes:
            cause = f"it is a link to {self._destination}, which does not exist"
            raise ExplainedFailure(errno.ENOENT, cause, "Give that path as the output.", "write_failed")
        replacing = list(sizes) if self._is_one_file else manifest.replacing
        journal = Journal.plan(self._root, self._destination, sizes, replacing, is_one_file=self._is_one_file)
        self._journal = journal
        if self._claim.renames_files or journal.entries.replacing or manifest.is_read_back:
            return MountTicket(self._root, {name: self._root / "new" / name for name in sizes})
        self._is_in_place = True
        self._touch(journal)
        waiting = waiting_files(sizes)
        early = [Path(name) for name, size in sizes.items() if shows_early(name, size, waiting)]
        self.early_names = {str(path) for file in early for path in (file, *file.parents[:-1])}
        return MountTicket(self._root, {name: journal.folder / name for name in sizes}, waiting)

    def read_back(self, own: Share) -> Path:
        return self._root / "new"

    def commit(self, own: Share, others: Callable[[], Sequence[object]]) -> None:
        assert self._journal is not None
        assert isinstance(own, MountShare)
        journal, sizes = self._journal, self._journal.entries.sizes
        if self._is_in_place:
            own.release(lambda name: not any(completes_folder(name)))
            others()
            waiting = waiting_files(sizes)
            _require_stored(journal.folder, {name: size for name, size in sizes.items() if name not in waiting})
            own.release()
        else:
            others()
            _require_stored(self._root / "new", sizes)
            self._touch(journal)
            self._bring_in(journal)
        self._is_committed = True

    def settle(self) -> None:
        """Undo what a failed job did, and clear the staging folder away. What fails is left to the next writer."""
        with suppress(OSError):
            if not is_held(self._root):  # The files under our names may be those of the job that took over.
                return
            if not self._is_committed:
                with suppress(OSError):
                    self._claim.stop_ranks()
                if self._has_touched and not self._undo():
                    return
            _clear(self._root)

    def _require_free_names(self, journal: Journal) -> None:
        """Go by listings: for a while, a mount repeats that a name is free after another machine has taken it."""
        listed = cache(lambda folder: set(names_in(folder)))
        for name in journal.entries.sizes.keys() - journal.entries.replacing.keys():
            path = journal.folder / name
            above = [folder for folder in path.parents if folder.is_relative_to(self._destination)]
            unseen = [folder for folder in above if not status_of(folder) and folder.name in listed(folder.parent)]
            if taken := [path] if path.name in listed(path.parent) else unseen:
                raise in_the_way(taken[0], "has appeared while this job ran")

    def _touch(self, journal: Journal) -> None:
        self._require_free_names(journal)
        require_held(self._root)
        journal.store()
        self._has_touched = True

    def _bring_in(self, journal: Journal) -> None:
        try:
            journal.finish({})
        except BaseException as error:
            if not journal.entries.replacing:
                raise
            self._try_again(journal)  # Old files are gone, so there is no way back.
            if not isinstance(error, OSError):
                self._is_committed = True
                raise

    def _try_again(self, journal: Journal) -> None:
        try:
            found = journal.survey(reads_all=False)
            if not journal.can_finish(found):
                raise OSError(errno.EEXIST, "something else has changed the files there")
            journal.finish(found)
        except OSError as error:
            cause = f"{error.strerror}. Old files may be gone; the new ones that are not in place are in {self._root}"
            fix = "Run the command again, which first puts them in place."
            raise ExplainedFailure(error.errno or errno.EIO, cause, fix, "write_failed") from error

    def _undo(self) -> bool:
        assert self._journal is not None
        for pause in () if self._journal.entries.replacing else _UNDO_PAUSES_SECONDS:
            time.sleep(pause)
            with suppress(OSError):
                self._journal.undo(self._journal.survey(reads_all=False))
                return True
        return False


@contextmanager
def on_mount(
    destination: Path, stem: Path, staging_folders: Callable[[], Sequence[Path]], log: Log, *, is_one_file: bool
) -> Iterator[MountTransaction]:
    """Claim the destination with a staging folder whose path starts with `stem`, and clear up after killed writers."""
    held = claim(destination, stem, staging_folders, log)
    transaction = MountTransaction(held, destination, is_one_file=is_one_file)
    try:
        for root in staging_folders():
            if _KEPT not in names_in(root) and not is_held(root):
                _settle_killed(root, destination, log)
                with suppress(OSError):
                    root.rmdir()
        yield transaction
    finally:
        try:
            transaction.settle()
        finally:
            held.end()


def _settle_killed(root: Path, destination: Path, log: Log) -> None:
    """Finish a replacement and undo anything else, unless somebody has put other files in the output since."""
    try:
        journal = Journal.read(root, destination)
    except ValueError as error:
        log.warn(f"{root} is left from another run, and {error}.", "Take out what you need, and delete it.")
        return
    if journal and (journal.entries.replacing or not journal.has_all_files()):
        found = journal.survey(reads_all=True)
        if journal.entries.replacing and journal.can_finish(found):
            journal.finish(found)
        elif not journal.entries.replacing and Found.FOREIGN not in found.values():
            journal.undo(found)
        else:
            # Even a file with the job's own bytes may by now be part of somebody's model.
            journal.remove(name for name in found if found[name] is Found.CUT_SHORT)
            message = (
                f"An earlier job was killed while it wrote {destination}, whose files have changed since. They stay"
            )
            if journal.entries.replacing:
                put(root / _KEPT, b"The files in new/ were not put in place. Delete this folder when you wish.\n")
                log.warn(
                    f"{message}; the files that the job was moving are in {root / 'new'}.", code="interrupted_commit"
                )
                return
            log.warn(f"{message}.", code="interrupted_commit")
    (root / JOURNAL).unlink(missing_ok=True)
    with suppress(OSError):  # The mount may still be uploading what the killed job had open.
        _clear(root)


def _clear(root: Path) -> None:
    """Delete all but the claim's signs. The journal goes first, as it is wrong without the rest."""
    for name in (JOURNAL, "new", RECEIPTS, STOP):
        _remove_tree(root / name)


def _remove_tree(path: Path) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in names_in(path):
            _remove_tree(path / name)
        with suppress(OSError):  # On Mountpoint it goes with its last file.
            path.rmdir()
    else:
        path.unlink(missing_ok=True)


def _require_stored(folder: Path, sizes: Mapping[str, int]) -> None:
    if wrong := wrong_sizes(folder, sizes):
        cause = f"the mount does not show {folder / wrong[0]} as it was written"
        fix = "Check the mount's log and that nothing else deletes files there, and run the command again."
        raise ExplainedFailure(errno.EIO, cause, fix, "write_failed")
