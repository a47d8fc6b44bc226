"""The one way to write an output: claim it, plan, write beside it, look again, and put it in place."""

from __future__ import annotations

import errno
import hashlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import LIMIT_ADVICE, MORE_MEMORY, CkptError, MismatchError, OutputError, in_the_way
from ckpttools.fixes import UseOption
from ckpttools.formats.plan import FilePlan, plan_copy
from ckpttools.output.rank_group import RankGroup, joined
from ckpttools.output.shares import divide, verify_together
from ckpttools.output.writer import write_files
from ckpttools.storage.address import Url
from ckpttools.storage.catalog import Catalog, Folder
from ckpttools.storage.records import ReadLedger
from ckpttools.storage.remote import require_all_unchanged
from ckpttools.storage.sink import Sink
from ckpttools.storage.store import STAGING_MARK, ExplainedFailure, Manifest, Share, Transaction
from ckpttools.storage.stores.local import FolderShare
from ckpttools.tensors.stream import Progress
from ckpttools.wording import format_size, listed

_MORE_SPACE = "Free some space or choose an output on another disk."


@dataclass(frozen=True)
class Commit:
    """Everything that goes into one output."""

    files: Mapping[str, FilePlan]
    """The bulk, which ranks share and progress counts."""
    extras: Mapping[str, FilePlan] = field(default_factory=dict)
    """Side files, which the first rank writes before the rest."""
    replacing: Sequence[str] = ()
    """The files to remove from an output folder that exists."""
    is_rival: Callable[[str], bool] = lambda _: True
    """Says which other names in that folder would clash with the output, if they appeared meanwhile."""
    allow_non_finite: bool = False
    may_be_infinite: Callable[[str], bool] = lambda _: False
    progress: Progress | None = None
    before_commit: Callable[[Folder], None] | None = None
    """Given the new files, on one rank. If it raises, there is no output."""
    checks_on_disk: bool = False
    """`before_commit` hands the files to a library that reads only local ones."""
    source: object = None
    """Facts about the input that all ranks must agree on. A run that is still saving can give each another one."""

    @property
    def sizes(self) -> dict[str, int]:
        return {name: plan.nbytes for name, plan in {**self.files, **self.extras}.items()}


class Destination:
    """An output that this job alone may write. `catalog` shows it as it was when claimed."""

    def __init__(
        self, path: Path, catalog: Catalog, ranks: RankGroup, transaction: Transaction | None, *, dry_run: bool
    ) -> None:
        self.path = path
        self.catalog = catalog
        self.ranks = ranks
        self.dry_run = dry_run
        self._transaction = transaction

    @property
    def folder(self) -> Folder | None:
        """The output, if it is a folder already."""
        status = self.catalog.status(self.path)
        return self.catalog.folder(self.path) if status and status.is_folder else None

    def require_space(self, nbytes: int) -> None:
        with _failures_explained(self.path):
            free = self.catalog.store.free_bytes(self.path)
        if free is not None and free < nbytes:
            message = f"{self.path} needs {format_size(nbytes)}, but its disk has only {format_size(free)} free."
            fix = (_MORE_SPACE, UseOption("From fp32, {} halves the size.", "dtype", "bf16"))
            raise OutputError("no_space", message, fix, self.path)

    def commit(self, commit: Commit) -> list[str]:
        """Write the output, unless this is a dry run. Returns the tensors with NaN or infinity, where allowed."""
        ranks, transaction = self.ranks, self._transaction
        if ranks.rank == 0:
            self.require_space(sum(commit.sizes.values()))
            self._require_subfolders(commit)
        if self.dry_run:
            ranks.exchange(None)
            return []
        before = self._look(self.catalog, commit) if transaction else {}
        with _failures_explained(self.path), ExitStack() as stack:
            ticket, must_spool = self._agree(commit)
            share = stack.enter_context(self.catalog.store.join(self.path, ticket, self.catalog.log))
            non_finite = self._write_through_disk(commit, share) if must_spool else _write(commit, share, ranks)
            if transaction:
                if commit.before_commit and not must_spool:
                    commit.before_commit(self.catalog.fresh().folder(transaction.read_back(share)))
                self._require_as_before(before, commit, transaction.early_names)
                transaction.commit(share, lambda: self._released(None)[1:])
            else:
                self._released(share)
            ranks.exchange(None)
        return non_finite

    def _released(self, share: Share | None) -> list[object]:
        """Wait for the first rank's word, and return what each of the others says of the files that it released."""
        self.ranks.exchange(None)
        return self.ranks.exchange(share.release() if share else None)

    def _write_through_disk(self, commit: Commit, share: Share) -> list[str]:
        """Write and check the output in a temporary folder, and then copy it. The first rank does all of it."""
        if self.ranks.rank or commit.before_commit is None:
            return []
        with tempfile.TemporaryDirectory(prefix="ckpt-") as name:
            with _failures_explained(Path(name), "Set TMPDIR to a larger disk."):
                non_finite = _write(commit, FolderShare(Path(name)), RankGroup())
            commit.before_commit(folder := self.catalog.fresh().folder(Path(name)))
            _write(Commit({name: plan_copy(folder.file(name)) for name in commit.sizes}), share, RankGroup())
        return non_finite

    def _require_subfolders(self, commit: Commit) -> None:
        """Raise if something else has the name of a subfolder that the output needs."""
        subfolders = {self.path / parent for name in commit.sizes for parent in Path(name).parents[:-1]}
        for path in sorted(subfolders) if self.folder else ():
            status = self.catalog.status(path)
            if not (status and status.is_folder) and self.catalog.exists(path):
                raise in_the_way(path, "is not a folder, and the output has a folder of that name")

    def _require_as_before(self, before: dict[str, object], commit: Commit, own: Collection[str]) -> None:
        now = self._look(self.catalog.fresh(), commit)
        names = (before.keys() | now.keys()) - set(own)
        if changed := sorted(name for name in names if before.get(name) != now.get(name)):
            message = f"Something else wrote to {self.path} while this job ran ({listed(changed, 3)}). That stays."
            raise OutputError("output_exists", message, "Choose another output, or run the command again.", self.path)

    def _look(self, catalog: Catalog, commit: Commit) -> dict[str, object]:
        """Return the version of each file in the destination that the commit would replace or clash with."""
        status = catalog.status(self.path)
        if status is None or not status.is_folder:
            return {} if status is None else {self.path.name: status.version}
        folder = catalog.folder(self.path)
        names = [name for name in folder.names if commit.is_rival(name) and STAGING_MARK not in name]
        names += [name for name in (*commit.sizes, *commit.replacing) if folder.holds(self.path / name)]
        return {name: found.version if (found := catalog.status(self.path / name)) else "a link" for name in names}

    def _agree(self, commit: Commit) -> tuple[object, bool]:
        """Return the first rank's ticket, and whether the output goes through a disk, once all have the same plan."""
        if self.ranks.size > 1:
            layout = [(name, [(p.name, p.offset, p.tensor) for p in f.placements]) for name, f in commit.files.items()]
            if len(set(self.ranks.exchange(hashlib.sha256(repr((commit.source, layout)).encode()).digest()))) > 1:
                message = "The ranks found different inputs, or planned different outputs."
                fix = "Give every node the same command, naming one checkpoint."
                raise MismatchError("ranks_disagree", message, fix)
        own: tuple[object, bool] = (None, False)
        if transaction := self._transaction:
            is_readable = transaction.reads_back and not (commit.checks_on_disk and isinstance(self.path, Url))
            is_read_back = is_readable and commit.before_commit is not None
            ticket = transaction.prepare(Manifest(commit.sizes, commit.replacing, is_read_back))
            own = (ticket, commit.before_commit is not None and not is_readable)
        return self.ranks.exchange(own)[0]


def _write(commit: Commit, share: Share, ranks: RankGroup) -> list[str]:
    """Write this rank's files and check what was read for them. Returns all ranks' tensors that are not finite."""

    def create(name: Path, nbytes: int) -> Sink:
        return share.create(str(name), nbytes)

    ledger = ReadLedger()
    if ranks.rank == 0 and commit.extras:
        extras = {Path(name): plan for name, plan in commit.extras.items()}
        write_files(extras, create=create, ledger=ledger, files_at_once=share.files_at_once)
    mine = divide({name: plan.nbytes for name, plan in commit.files.items()}, ranks.size)[ranks.rank]
    non_finite = write_files(
        {Path(name): commit.files[name] for name in mine},
        allow_non_finite=commit.allow_non_finite,
        may_be_infinite=commit.may_be_infinite,
        create=create,
        progress=commit.progress,
        ledger=ledger,
        files_at_once=share.files_at_once,
    )
    require_all_unchanged(ledger.files)
    verify_together(ledger, ranks)
    return sorted(name for names in ranks.exchange(non_finite) for name in names)


@contextmanager
def claimed(
    path: Path, disk: Catalog, *, dry_run: bool, is_one_file: bool = False, distributed: bool = False
) -> Iterator[Destination]:
    """Claim the output before the job plans. Leaving the block without a commit leaves nothing behind."""
    with joined(distributed=distributed) as ranks, ExitStack() as stack:
        transaction = None
        if ranks.rank == 0 and not isinstance(path, Url):
            _require_folders_above(path, disk)
        if ranks.rank == 0 and not dry_run:
            stack.enter_context(_failures_explained(path))
            transaction = stack.enter_context(disk.store.begin(path, disk.log, is_one_file=is_one_file))
        ranks.exchange(None)  # The others look at the output only once killed writers have been cleared up after.
        try:
            yield Destination(path, disk.fresh(), ranks, transaction, dry_run=dry_run)
        except CkptError as error:
            # A job that fails shows no warnings, and this one says where somebody's files went.
            moved = [entry.message for entry in disk.log.entries if entry.code == "interrupted_commit"]
            error.message = " ".join([error.message, *moved])
            raise


def _require_folders_above(path: Path, disk: Catalog) -> None:
    for parent in path.parents:
        if (status := disk.status(parent)) is not None:
            if not status.is_folder:
                message = f"{path} cannot be created, because {parent} is a file."
                raise OutputError("write_failed", message, "Choose another output path.", path)
            return


@contextmanager
def _failures_explained(output: Path, more_space: str = _MORE_SPACE) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Writing {output} failed: {error.strerror or error}."
        if isinstance(error, ExplainedFailure):
            raise OutputError(error.code, message, error.fix, output) from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OutputError("no_space", message, more_space, output) from error
        if error.errno == errno.EFBIG:
            fix = ("Raise the limit that `ulimit -f` shows.", UseOption("Or pass a smaller {}.", "max_shard_size"))
            raise OutputError("write_failed", message, fix, output) from error
        if error.errno == errno.ENOMEM:
            raise OutputError("out_of_memory", message, MORE_MEMORY, output) from error
        advice = LIMIT_ADVICE.get(error.errno, "Choose an output on a disk that you can write to.")
        raise OutputError("write_failed", message, advice, output) from error
