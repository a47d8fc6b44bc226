"""The table of stores, and the way from what a user typed to a folder or a file in one of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ckpttools.log import Log
from ckpttools.storage.address import BUCKET_SCHEMES, HUB_SCHEME, StrPath, Url, path_of
from ckpttools.storage.catalog import Catalog, Place
from ckpttools.storage.store import Reader, Share, Status, Store, Transaction
from ckpttools.storage.stores.bucket.store import BucketStore
from ckpttools.storage.stores.hub import HubStore, open_hub
from ckpttools.storage.stores.local import LocalStore
from ckpttools.storage.stores.request import HubOptions, Request


@dataclass(frozen=True)
class StoreKind:
    schemes: Collection[str]
    """Those of its URLs."""
    make: Callable[[HubOptions], Store]
    """This does no I/O, and imports no optional package."""


STORES = {
    "local": StoreKind((), lambda _: LocalStore()),
    "bucket": StoreKind(BUCKET_SCHEMES, lambda _: BucketStore()),
    "hub": StoreKind((HUB_SCHEME,), HubStore),
}


class AllStores:
    """Passes each call to the store that its path lies in, so that a job may read in one and write in another."""

    def __init__(self, stores: Mapping[str, Store]) -> None:
        self._stores = stores

    def list(self, folder: Path) -> dict[str, bool]:
        return self._of(folder).list(folder)

    def status(self, path: Path) -> Status:
        return self._of(path).status(path)

    def link_target(self, path: Path) -> str | None:
        return self._of(path).link_target(path)

    def real_path(self, path: Path) -> Path:
        return self._of(path).real_path(path)

    def reader(self, path: Path, status: Status) -> Reader:
        return self._of(path).reader(path, status)

    def free_bytes(self, path: Path) -> int | None:
        return self._of(path).free_bytes(path)

    def fresh(self) -> AllStores:
        return AllStores({name: store.fresh() for name, store in self._stores.items()})

    def begin(self, destination: Path, log: Log, *, is_one_file: bool) -> AbstractContextManager[Transaction]:
        return self._of(destination).begin(destination, log, is_one_file=is_one_file)

    def join(self, destination: Path, ticket: object, log: Log) -> AbstractContextManager[Share]:
        return self._of(destination).join(destination, ticket, log)

    def _of(self, path: Path) -> Store:
        if not isinstance(path, Url):
            return self._stores["local"]
        return next(self._stores[name] for name, kind in STORES.items() if path.scheme in kind.schemes)


def disk_catalog(log: Log, hub: HubOptions | None = None) -> Catalog:
    return Catalog(AllStores({name: kind.make(hub or HubOptions()) for name, kind in STORES.items()}), log)


def open_place(source: StrPath, request: Request, disk: Catalog) -> Place:
    """Return the folder or file that `source` names. Only text is taken for a Hub id."""
    on_hub = open_hub(source, request, disk)
    return disk.open(path_of(source)) if on_hub is None else on_hub
