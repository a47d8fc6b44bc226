"""Opening a repository as a job's source: at one commit, in the cache or by range."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ckpttools.errors import NotFoundError, StorageError
from ckpttools.storage.address import StrPath
from ckpttools.storage.catalog import Catalog, Place
from ckpttools.storage.source import SourceFile
from ckpttools.storage.stores.hub.address import COMMIT_ID, HubAddress, hub_address
from ckpttools.storage.stores.hub.cache import CachedRepository
from ckpttools.storage.stores.hub.failures import cause_of, is_kind, source_error
from ckpttools.storage.stores.hub.snapshot import Snapshot, ask_hub
from ckpttools.storage.stores.request import HubOptions, Request
from ckpttools.wording import listed

# Loaders fetch none of these, so a cache that they filled is whole without them.
_FOR_PEOPLE = re.compile(r"(.*/)?(licen[cs]e|notice)[^/]*|.*\.(md|pdf|png|jpe?g|gif|svg|webp|mp4)", re.IGNORECASE)


def open_hub(source: StrPath, request: Request, disk: Catalog) -> Place | None:
    """Return the folder or file on the Hub that `source` names, or None if it names something else."""
    if (typed := hub_address(source, disk, bare_ids=request.bare_ids)) is None:
        return None
    options = request.hub
    if typed.revision is None and options.revision:
        options.seen.took_revision = True
        return _Source(*_resolve([replace(typed, revision=options.revision)], options, disk), request, disk).open()
    return _Source(*_resolve(list(typed.readings()), options, disk), request, disk).open()


def _resolve(readings: Sequence[HubAddress], options: HubOptions, disk: Catalog) -> tuple[HubAddress, Snapshot]:
    """Return the first reading whose revision exists, with the commit that it means for the rest of the job."""
    known = options.seen.snapshots
    for address in readings:
        if snapshot := known.get(address.version):
            return address, snapshot
    for address in readings:
        try:
            snapshot = known[address.version] = ask_hub(address, options)
            return address, snapshot
        except Exception as error:
            failure = error
            if not is_kind(error, "RevisionNotFoundError"):
                break
    for address in () if is_kind(failure, "RevisionNotFoundError") else readings:
        if snapshot := CachedRepository(address, options, disk).offline(failure):
            if not (is_kind(failure, "OfflineModeIsEnabled") or COMMIT_ID.fullmatch(address.revision or "")):
                disk.log.warn(
                    f"{address.repo} could not be looked up: {cause_of(failure)}. "
                    f"The cached commit {snapshot.commit[:7]} is used, which may not be the newest."
                )
            known[address.version] = snapshot
            return address, snapshot
    raise source_error(readings[0].repo, readings[0].revision, failure) from None


class _Source:
    def __init__(self, address: HubAddress, snapshot: Snapshot, request: Request, disk: Catalog) -> None:
        self._address = address
        self._snapshot = snapshot
        self._request = request
        self._disk = disk
        self._cache = CachedRepository(address, request.hub, disk)
        self._folder = self._cache.folder(snapshot.commit)
        self._prefix = f"{address.key}/" if address.key else ""
        snapshot.is_source = True
        # `hf://gpt2/config.json` would name another repository, so files go under the id with its owner.
        self._remote = address if "/" in address.repo else replace(address, repo=snapshot.repo)
        request.hub.seen.snapshots[self._remote.version] = snapshot
        self._takes_ranges = snapshot.failure is None and "/" in self._remote.repo

    def open(self) -> Place:
        address, snapshot = self._address, self._snapshot
        if address.key not in snapshot.sizes and address.key not in snapshot.folders:
            fix = "Check the path. A revision goes straight after the name, as in hf://OWNER/NAME@REVISION/PATH."
            raise NotFoundError("not_found", f"{address.url} does not exist.", fix, address.url)
        inside = [name for name in snapshot.sizes if name.startswith(self._prefix)]
        names = [name.removeprefix(self._prefix) for name in inside]
        chosen = [self._prefix + name for name in self._request.choose(names, self._fetch)]
        if not chosen:
            # Of one file or a training's shards, only reading tells which bytes are needed.
            if self._takes_ranges:
                return self._disk.open(self._remote.url)
            chosen = inside or [name for name in snapshot.sizes if name == address.key]
        is_ranged = self._request.by_range and self._takes_ranges and bool(self._cache.lacking(snapshot, chosen))
        if passed := sorted(name for name in set(inside).difference(chosen) if not name.startswith(".")):
            verb = "read" if is_ranged else "downloaded"
            self._disk.log.note(f"Not {verb} from {address.repo}: {listed(passed)}.")
        if is_ranged:
            # The job sees what it would have downloaded, and so gives the same answer.
            shown = replace(snapshot, sizes={name: snapshot.sizes[name] for name in chosen})
            self._request.hub.seen.snapshots[self._remote.version] = shown
            return self._disk.folder(self._remote.url)
        self._require(chosen)
        if snapshot.failure is None:
            self._cache.remember(snapshot)
        snapshot.downloaded = self._folder
        return self._disk.fresh().open(self._folder / address.key)

    def _fetch(self, inner: str) -> SourceFile:
        name = self._prefix + inner
        if self._request.by_range and self._takes_ranges and self._cache.lacking(self._snapshot, [name]):
            return self._disk.file(self._remote.url / inner)
        self._require([name])
        return self._disk.file(self._folder / name)

    def _require(self, names: Sequence[str]) -> None:
        """Return once the cache holds these files whole."""
        snapshot, repo = self._snapshot, self._address.repo
        if snapshot.failure is None:
            self._cache.download(snapshot, names)
            return
        lacking = self._cache.lacking(snapshot, names)
        if needed := [name for name in lacking if not _FOR_PEOPLE.fullmatch(name)]:
            message = (
                f"The Hub cache has only part of {repo}, and the rest cannot be downloaded: "
                f"{cause_of(snapshot.failure)}. It lacks {listed(needed)}."
            )
            fix = f"Run the command where the Hub can be reached. To use what is there, pass {self._folder}."
            raise StorageError("hub_incomplete", message, fix, self._folder / needed[0])
        if lacking:
            self._disk.log.warn(f"The Hub cache lacks {listed(lacking)} of {repo}, which no loader reads.")
