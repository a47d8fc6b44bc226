"""Output to a bucket, which has no rename. An object appears whole or not at all, and that is all there is to build on.

Numbered shards appear as they are finished, but for the last of each series. That one, every other file, and whatever
replaces an old file stay unfinished until the commit. So what a dead writer leaves does not load, and a job that fails
has not touched the old files.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from ckpttools.errors import CkptError, OutputError
from ckpttools.log import Log
from ckpttools.storage.address import BUCKET_SCHEMES, Url
from ckpttools.storage.background import for_each, uninterrupted
from ckpttools.storage.sink import Sink
from ckpttools.storage.store import STAGING_MARK, Manifest, Share, completes_folder
from ckpttools.storage.stores.bucket.claim import Claim, Terms, lost_claim, read_claim
from ckpttools.storage.stores.bucket.objects import Objects
from ckpttools.storage.stores.bucket.upload import PartMemory, Upload, waits_in_memory
from ckpttools.wording import counted, listed


@dataclass(frozen=True)
class Ticket:
    folder: Url
    claim: Url
    writer: str
    early_names: frozenset[str]
    replaces_files: bool


class BucketShare:
    files_at_once = None

    def __init__(self, objects: Objects, ticket: Ticket) -> None:
        self.is_released = False
        self.published: list[str] = []
        self.unpublished: dict[str, Upload] = {}
        self._objects = objects
        self._ticket = ticket
        self._memory = PartMemory()

    def create(self, name: str, nbytes: int) -> Sink:
        ticket = self._ticket
        finished = partial(self._publish_early, name) if (is_early := name in ticket.early_names) else None
        # Old files go only once the bucket is known to hold what replaces them.
        is_confirmed = ticket.replaces_files and not is_early
        upload = Upload(
            self._objects, ticket.folder / name, nbytes, ticket.writer, self._memory, finished, is_confirmed
        )
        self.unpublished[name] = upload
        return upload

    def publish(self, names: Iterable[str]) -> None:
        """Make those files appear that are this share's, in the order that loaders need."""
        for group in _in_order(name for name in names if name in self.unpublished):
            terms, _ = read_claim(self._objects, self._ticket.claim)
            if terms is None or terms.writer != self._ticket.writer:
                raise lost_claim(self._ticket.folder)
            self.published += group
            for_each(group, self._publish_one)

    def _publish_one(self, name: str) -> None:
        self.unpublished[name].publish()
        del self.unpublished[name]

    def _publish_early(self, name: str) -> None:
        if _exists(self._objects, self._ticket.folder / name):
            raise _disturbed(self._ticket.folder, [name])
        self.publish([name])

    def release(self) -> None:
        self.is_released = True
        self.publish(list(self.unpublished))


@contextmanager
def sharing(objects: Objects, ticket: Ticket) -> Iterator[BucketShare]:
    share = BucketShare(objects, ticket)
    try:
        yield share
    finally:
        for_each(list(share.unpublished.values()), Upload.abort)
        if not share.is_released:  # The first rank may have cleared up before this one's last shard appeared.
            with suppress(OSError):
                _delete_own(Objects(is_patient=False), ticket.folder, share.published, ticket.writer)


class BucketTransaction:
    reads_back = True

    def __init__(self, objects: Objects, claim: Claim, folder: Url, log: Log, *, is_one_file: bool) -> None:
        self._is_one_file = is_one_file
        self._is_committed = self._has_deleted = self._has_ended = False
        self._log = log
        self.early_names: Collection[str] = ()
        self._objects = objects
        self._claim = claim
        self._folder = folder
        self._manifest = Manifest({})
        self._taken: set[str] = set()

    def prepare(self, manifest: Manifest) -> Ticket:
        self._manifest, names = manifest, sorted(manifest.sizes)
        self._taken = {
            *manifest.replacing,
            *(n for n in names if self._is_one_file and _exists(self._objects, self._folder / n)),
        }
        series = {re.sub(r"\d+", "", name): name for name in names}
        self.early_names = frozenset(names) - {*series.values()} - self._taken - set(filter(_is_entry, names))
        self._claim.amend(files=[name for name in names if name not in self._taken])
        return Ticket(self._folder, self._claim.url, self._claim.terms.writer, self.early_names, bool(self._taken))

    def read_back(self, own: Share) -> Path:
        """Publish all files. Only an output that replaces nothing is checked here, so they can be deleted again."""
        assert isinstance(own, BucketShare)
        assert not self._taken
        self.early_names = list(self._manifest.sizes)
        own.publish(self.early_names)
        return self._folder

    def commit(self, own: Share, others: Callable[[], Sequence[object]]) -> None:
        assert isinstance(own, BucketShare)
        sizes, writer = self._manifest.sizes, self._claim.terms.writer
        early = sorted(self.early_names)
        writers = for_each(early, lambda name: self._objects.writer_of(self._folder / name))
        if changed := [name for name, found in zip(early, writers, strict=True) if found != writer]:
            raise _disturbed(self._folder, changed)
        # Once old files go, the new ones are all that there is, and backups are among them.
        self._claim.amend(last=_in_order(sizes)[-1], **({"files": []} if self._taken else {}))
        own.is_released = True
        if not self._taken:
            self._put_in_place(own, others)
        else:
            try:
                uninterrupted(lambda: self._put_in_place(own, others))
            except (OSError, CkptError):
                if self._has_deleted:
                    message = (
                        f"The old weights in {self._folder} were deleted by then, and the new ones are incomplete."
                    )
                    self._log.warn(message, code="interrupted_commit")
                raise
        self.end()

    def end(self) -> None:
        """Clear up as far as the bucket lets us. A failure here must not hide the job's own result."""
        if self._has_ended:
            return
        self._has_ended, is_cleared = True, self._is_committed
        with suppress(OSError):
            if not is_cleared:
                _withdraw(self._claim.terms, Objects(is_patient=False), self._folder)
                is_cleared = True
        try:
            self._claim.release(is_cleared=is_cleared)
        except (OSError, CkptError):
            if self._is_committed:
                message = f"The output is complete, but {self._claim.url} could not be deleted."
                self._log.warn(message, "Delete it, or leave that to the next job.")

    def _put_in_place(self, own: BucketShare, others: Callable[[], Sequence[object]]) -> None:
        sizes = self._manifest.sizes
        side_files = [name for name in sizes if not any(completes_folder(name))]
        self._delete(self._old_weights())
        own.publish(name for name in side_files if name not in self._taken)
        own.publish(side_files)
        self._delete(name for name in self._taken - sizes.keys() if not any(completes_folder(name)))
        others()
        own.release()
        self._is_committed = True

    def _old_weights(self) -> list[str]:
        """Return what has to go first, so that no loader meets old files among new ones."""
        sizes = self._manifest.sizes
        if len(self._taken) == 1 and self._taken <= sizes.keys():
            return []  # One file is replaced in one step.
        old = [name for name in self._taken if any(completes_folder(name))]
        if BUCKET_SCHEMES[self._folder.scheme] == "az":  # Deleting a blob there drops the blocks that wait for it.
            return [name for name in old if name not in sizes or waits_in_memory(name, sizes[name])]
        return old

    def _delete(self, names: Iterable[str]) -> None:
        for group in reversed(_in_order(names)):
            for_each(group, lambda name: self._objects.delete(self._folder / name))
            self._has_deleted |= any(completes_folder(group[0]))


@contextmanager
def transacting(objects: Objects, destination: Url, log: Log, *, is_one_file: bool) -> Iterator[BucketTransaction]:
    folder = destination.parent if is_one_file else destination
    claim = Claim(objects, folder / f"{'.' + destination.name if is_one_file else ''}{STAGING_MARK}claim", destination)
    dead = claim.take()
    transaction = BucketTransaction(objects, claim, folder, log, is_one_file=is_one_file)
    try:
        if dead is not None and dead.files:
            deleted = counted(_withdraw(dead, objects, folder), "file")
            log.note(
                f"An earlier job was killed while it wrote {folder}; {deleted} of it deleted.",
                "Parts that it left unfinished are billed until a lifecycle rule of the bucket aborts them.",
                code="interrupted_commit",
            )
        yield transaction
    finally:
        transaction.end()


def _withdraw(terms: Terms, objects: Objects, folder: Url) -> int:
    """Delete what a writer has uploaded, unless it or somebody else completed the output. Returns the file count."""
    if terms.last and all(for_each(terms.last, lambda name: _exists(objects, folder / name))):
        return 0
    return _delete_own(objects, folder, terms.files, terms.writer)


def _exists(objects: Objects, url: Url) -> bool:
    try:
        objects.status(url)
    except FileNotFoundError:
        return False
    return True


def _disturbed(folder: Url, names: Sequence[str]) -> OutputError:
    message = f"Something else wrote or deleted {listed(names, 3)} in {folder} while this job ran. That stays."
    return OutputError("output_exists", message, "Choose another output, or run the command again.", folder)


def _delete_own(objects: Objects, folder: Url, names: Iterable[str], writer: str) -> int:
    def delete(name: str) -> bool:
        if is_own := objects.writer_of(folder / name) == writer:
            objects.delete(folder / name)
        return is_own

    return sum(sum(for_each(group, delete)) for group in reversed(_in_order(names)))


def _is_entry(name: str) -> bool:
    """Return True for an index, and for weights that load alone although their folder is numbered."""
    is_index, is_weights = completes_folder(name)
    return is_index or (is_weights and not re.search(r"\d", name.rpartition("/")[2]))


def _in_order(names: Iterable[str]) -> list[list[str]]:
    """Return the names in groups, of which the last completes the folder."""
    return [list(group) for _, group in groupby(sorted(names, key=completes_folder), completes_folder)]
