"""One job's view of a store. Each folder is listed once, and each file is opened as one version."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from ckpttools.errors import CkptError, DamagedError, NotFoundError, StorageError
from ckpttools.log import Log
from ckpttools.storage.address import Url
from ckpttools.storage.background import for_each
from ckpttools.storage.remote import RemoteFile
from ckpttools.storage.retry import retrying
from ckpttools.storage.source import Blocks, ParseCache, SourceFile, removed_meanwhile
from ckpttools.storage.store import Status, Store
from ckpttools.wording import natural_order

_CACHED_RECORDS = 100_000


class Catalog:
    """A call that fails is retried and then raises `StorageError`. Only the store's own "no such file" means absent."""

    def __init__(self, store: Store, log: Log) -> None:
        self.store = store
        self.log = log
        self._listings: dict[str, dict[str, bool] | StorageError] = {}
        self._files: dict[Path, SourceFile] = {}
        self.cache = ParseCache()
        self.blocks = Blocks()

    def fresh(self) -> Catalog:
        """Return a catalog of the same store that has seen nothing yet."""
        return Catalog(self.store.fresh(), self.log)

    def status(self, path: Path) -> Status | None:
        return retrying(lambda: self.store.status(path), path, self.log)

    def known_status(self, path: Path) -> Status | None:
        """Return the status with which a file was opened, or ask for it if it was not."""
        return self._files[path].status if path in self._files else self.status(path)

    def link_target(self, path: Path) -> str | None:
        return retrying(lambda: self.store.link_target(path), path, self.log)

    def exists(self, path: Path) -> bool:
        """Return True if the name is taken, if only by a link that leads nowhere."""
        return self.status(path) is not None or self.link_target(path) is not None

    def real_path(self, path: Path) -> Path:
        return retrying(lambda: self.store.real_path(path), path, self.log) or path

    def open(self, path: Path) -> Folder | SourceFile:
        status = self.status(path)
        return Folder(self, path) if status is not None and status.is_folder else self.file(path)

    def folder(self, path: Path) -> Folder:
        return Folder(self, path)

    def file(self, path: Path) -> SourceFile:
        if path not in self._files:
            if (status := self.status(path)) is None:
                raise self._absent(path)
            if not status.is_file:
                raise NotFoundError("not_a_file", f"{path} is not a regular file.", "Give the path of a file.", path)
            reader = self.store.reader(path, status)
            self._files.setdefault(path, (RemoteFile if reader.is_remote else SourceFile)(path, status, self, reader))
        return self._files[path]

    def listing(self, folder: Path) -> dict[str, bool]:
        """Return whether each entry is a folder, by name and in natural order."""
        if (key := str(folder)) not in self._listings:
            try:
                entries = retrying(lambda: self.store.list(folder), folder, self.log)
            except StorageError as error:
                self._listings[key] = error
            else:
                if entries is None:
                    raise self._absent(folder)
                self._listings[key] = {name: entries[name] for name in sorted(entries, key=natural_order)}
        if isinstance(known := self._listings[key], StorageError):
            raise known
        return known

    def list_ahead(self, folders: Iterable[Path]) -> None:
        """List remote folders side by side, for a caller that is about to look into each."""

        def attempt(folder: Path) -> None:
            with suppress(CkptError):  # Whoever needs the listing meets the error.
                self.listing(folder)

        for_each({folder for folder in folders if isinstance(folder, Url) and not self.has_listed(folder)}, attempt)

    def has_listed(self, folder: Path) -> bool:
        return isinstance(self._listings.get(str(folder)), dict)

    @contextmanager
    def keeping_parses(self) -> Iterator[None]:
        """Inside this block a file is parsed once, as far as a bounded cache allows."""
        self.cache.budget = _CACHED_RECORDS
        try:
            yield
        finally:
            self.cache.budget = 0
            self.cache.results.clear()

    def _absent(self, path: Path) -> CkptError:
        if (target := self.link_target(path)) is not None:
            message = f"{path} is a link to {target}, which does not exist."
            return NotFoundError("not_found", message, "Restore the link's target, or copy with `cp -L`.", path)
        siblings = self._listings.get(str(path.parent))
        if isinstance(siblings, dict) and path.name in siblings:
            return removed_meanwhile(path)
        is_pattern = isinstance(path, Url) and not {*"*?"}.isdisjoint(path.key)
        fix = "Name one key or prefix: patterns and `?versionId` are not taken." if is_pattern else "Check the path."
        return NotFoundError("not_found", f"{path} does not exist.", fix, path)


class Folder:
    """A folder of a catalog, which lists it on first use."""

    def __init__(self, catalog: Catalog, path: Path) -> None:
        self.catalog = catalog
        self.path = path

    def __contains__(self, name: str) -> bool:
        return name in self.catalog.listing(self.path)

    @property
    def names(self) -> list[str]:
        return list(self.catalog.listing(self.path))

    @property
    def file_names(self) -> list[str]:
        return [name for name, is_folder in self.catalog.listing(self.path).items() if not is_folder]

    @property
    def subfolders(self) -> list[Folder]:
        return [self.child(name) for name, is_folder in self.catalog.listing(self.path).items() if is_folder]

    @property
    def named_path(self) -> Path:
        """The path as typed, unless that is `.` or ends in `..`, which do not say what the folder is called."""
        return self.catalog.real_path(self.path) if self.path.name in ("", "..") else self.path

    @property
    def name(self) -> str:
        return self.named_path.name

    @property
    def parent(self) -> Folder:
        return Folder(self.catalog, self.named_path.parent)

    def has_folder(self, name: str) -> bool:
        return self.catalog.listing(self.path).get(name, False)

    def child(self, name: str) -> Folder:
        return Folder(self.catalog, self.path / name)

    def file(self, name: str) -> SourceFile:
        return self.catalog.file(self.path / name)

    def path_named(self, name: str, named_in: Path) -> Path:
        """Return the path that a file's content names. The name is tested, not its target: Hub snapshots are links."""
        relative = PurePosixPath(name)
        if not relative.parts or relative.is_absolute() or ".." in relative.parts or "\0" in name:
            message = f"{named_in} names {name!r}, which is not inside {self.path}."
            raise DamagedError("unsafe_name", message, "Correct the name in that file.", named_in)
        return self.path / relative

    def holds(self, path: Path) -> bool:
        """Return True if `path`, which lies at any depth below this folder, is listed."""
        folder = self
        *parents, name = path.relative_to(self.path).parts
        for parent in parents:
            if not folder.has_folder(parent):
                return False
            folder = folder.child(parent)
        return name in folder

    def walk(self, enter: Callable[[Folder], bool], _above: tuple[Folder, ...] = ()) -> Iterator[Folder]:
        """Yield this folder and each one below it that `enter` accepts. A link back upwards is passed over."""
        yield self
        above = (*_above, self)
        for child in filter(enter, self.subfolders):
            if not child._links_back(above):
                yield from child.walk(enter, above)

    def name_of(self, path: Path) -> str:
        """Return the name within this folder of a path below it."""
        return os.fspath(path.relative_to(self.path))

    def _links_back(self, above: tuple[Folder, ...]) -> bool:
        if self.catalog.link_target(self.path) is None:
            return False
        real = self.catalog.real_path(self.path)
        return any(self.catalog.real_path(folder.path).is_relative_to(real) for folder in above)


Place = Folder | SourceFile


def folder_of(place: Place) -> Folder:
    """Return a folder itself, or the folder that holds a file."""
    return place if isinstance(place, Folder) else place.catalog.folder(place.path.parent)
