"""What every job starts with: one log, one view of the disk, and errors worded for its own options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ckpttools.errors import CkptError, fix_of
from ckpttools.fixes import worded
from ckpttools.jobs.options import WriteOptions
from ckpttools.layouts import model_files_to_fetch
from ckpttools.log import Log
from ckpttools.storage.address import StrPath, Url, path_of
from ckpttools.storage.catalog import Catalog, Place
from ckpttools.storage.stores import disk_catalog, open_place
from ckpttools.storage.stores.request import ChooseFiles, HubOptions, Request


@dataclass(frozen=True)
class Job:
    log: Log
    disk: Catalog
    hub: HubOptions

    def open(
        self,
        source: StrPath,
        choose: ChooseFiles = model_files_to_fetch,
        *,
        bare_ids: bool = False,
        by_range: bool = False,
    ) -> Place:
        """Return the file or folder that a path or a Hub id stands for."""
        return open_place(source, Request(choose, self.hub, bare_ids, by_range), self.disk)

    def open_path(self, path: StrPath) -> Place:
        """Return the file or folder at a path or a URL. Only an hf:// address is on the Hub, and is read by range."""
        place = path_of(path)
        return self.open(place, lambda _names, _fetch: []) if isinstance(place, Url) else self.disk.open(place)


@contextmanager
def running(function: Callable[..., object], hub: HubOptions | None = None) -> Iterator[Job]:
    """Run the body of a public function. Its advice names only the options that this function has."""
    parameters = inspect.signature(function).parameters
    log = Log({*parameters, *(WriteOptions.__annotations__ if "options" in parameters else ())})
    hub = hub or HubOptions()
    try:
        yield Job(log, disk_catalog(log, hub), hub)
    except CkptError as error:
        error.fix = worded(fix_of(error), log.options) or "Check the path."
        raise
