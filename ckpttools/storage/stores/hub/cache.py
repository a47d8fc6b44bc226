"""A repository in huggingface_hub's cache: filling it, and telling without the Hub whether it is whole."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import DamagedError, NotFoundError, StorageError
from ckpttools.fixes import command
from ckpttools.storage.catalog import Catalog
from ckpttools.storage.stores.hub.address import COMMIT_ID, MAIN, HubAddress
from ckpttools.storage.stores.hub.failures import download_error
from ckpttools.storage.stores.hub.snapshot import Snapshot, is_plain_name
from ckpttools.storage.stores.request import HubOptions
from ckpttools.storage.text import json_bytes, read_json_object
from ckpttools.wording import listed

_LISTING_VERSION = 1
# Recent releases of the library keep a listing of the same shape, which also tells of other programs' downloads.
_OWN_LISTINGS, _LIBRARY_LISTINGS = "ckpt-trees", "trees"
_DOWNLOADS_AT_ONCE = 8


class CachedRepository:
    def __init__(self, address: HubAddress, options: HubOptions, disk: Catalog) -> None:
        from huggingface_hub import constants

        self._address = address
        self._token = options.token
        self._disk = disk
        self._cache = Path(os.path.abspath(os.path.expanduser(options.cache_dir or constants.HF_HUB_CACHE)))
        self._root = self._cache / f"models--{address.repo.replace('/', '--')}"

    def folder(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def lacking(self, snapshot: Snapshot, names: Sequence[str]) -> list[str]:
        """Return the files that are absent, or have another size than on the Hub."""
        folder = self.folder(snapshot.commit)
        return [name for name in names if self._size(folder / name) != snapshot.sizes[name]]

    def download(self, snapshot: Snapshot, names: Sequence[str]) -> None:
        """Fetch what is lacking. The listing is stored first, so that a download that stops is known for one."""
        with suppress(OSError):  # A cache that is whole may be read-only.
            files = {name: {"size": size} for name, size in snapshot.sizes.items()}
            if not self._disk.exists(path := self._root / _OWN_LISTINGS / f"{snapshot.commit}.json"):
                self._write_whole(path, json_bytes({"format_version": _LISTING_VERSION, "files": files}))
        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        try:
            list(pool.map(lambda name: self._download(snapshot, name), self.lacking(snapshot, names)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def remember(self, snapshot: Snapshot) -> None:
        """Let the revision name this commit offline. The library does so only if it resolves the name itself."""
        revision = self._address.revision or MAIN
        if is_plain_name(revision) and self._commit() != snapshot.commit:
            with suppress(OSError):
                self._write_whole(self._root / "refs" / revision, snapshot.commit.encode())

    def offline(self, failure: Exception) -> Snapshot | None:
        """Return what the cache knows of the revision, if anything."""
        commit = self._commit()
        if commit is None or not self._disk.exists(folder := self.folder(commit)):
            return None
        sizes = self._listing(commit)
        return Snapshot(self._address.repo, commit, self._unlisted(folder) if sizes is None else sizes, {}, failure)

    def _download(self, snapshot: Snapshot, name: str) -> None:
        import huggingface_hub

        repo, path = self._address.repo, self.folder(snapshot.commit) / name
        try:
            huggingface_hub.hf_hub_download(
                repo, name, revision=snapshot.commit, token=self._token, cache_dir=self._cache
            )
        except Exception as error:
            raise download_error(repo, replace(self._address, key=name).url, self._cache, error) from None
        # The library trusts a file that the cache has. It is not replaced, since somebody may have edited it there.
        if (size := self._size(path)) != snapshot.sizes[name]:
            message = f"{path} has {size or 0:,} bytes in the cache, and {snapshot.sizes[name]:,} on the Hub."
            fix = (
                f"If it was cut short, run {command('rm', self._disk.real_path(path))} and then this command again. "
                f"If you edited it, pass {self.folder(snapshot.commit)}."
            )
            raise StorageError("hub_incomplete", message, fix, path)

    def _size(self, path: Path) -> int | None:
        status = self._disk.status(path)
        return status.size if status and status.is_file else None

    def _commit(self) -> str | None:
        revision = self._address.revision or MAIN
        if COMMIT_ID.fullmatch(revision):
            return revision
        with suppress(NotFoundError):
            text = self._disk.fresh().file(self._root / "refs" / revision).head(100).decode(errors="replace").strip()
            return text if COMMIT_ID.fullmatch(text) else None
        return None

    def _listing(self, commit: str) -> dict[str, int] | None:
        for folder in (_OWN_LISTINGS, _LIBRARY_LISTINGS):
            with suppress(NotFoundError, DamagedError, KeyError, TypeError, AttributeError):
                stored = read_json_object(self._disk.fresh().file(self._root / folder / f"{commit}.json"))
                if stored["format_version"] == _LISTING_VERSION:
                    return {name: entry["size"] for name, entry in stored["files"].items() if is_plain_name(name)}
        return None

    def _unlisted(self, path: Path) -> dict[str, int]:
        """Return the files that another program downloaded without a listing, unless it visibly stopped early."""
        disk, repo = self._disk.fresh(), self._address.repo
        blobs = disk.folder(self._root / "blobs").names if disk.exists(self._root / "blobs") else []
        if unfinished := [name for name in blobs if name.endswith(".incomplete")]:
            message = f"A download of {repo} was left unfinished: {self._root / 'blobs'} has {listed(unfinished, 1)}."
            fix = f"Run the command where the Hub can be reached. To use what is there, pass {path}."
            raise StorageError("hub_incomplete", message, fix, path)
        disk.log.note(f"The Hub cache has no list of the files of {repo}, so it may lack some that the Hub has.")
        folder = disk.folder(path)
        files = (part.path / name for part in folder.walk(lambda _: True) for name in part.file_names)
        # A link to a deleted blob stays in the list, and so counts as lacking.
        return {folder.name_of(file): self._size(file) or 0 for file in files}

    def _write_whole(self, path: Path, data: bytes) -> None:
        """Replace a file in one step, since other processes read the cache."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".ckpt-", dir=self._root) as folder:
            Path(folder, path.name).write_bytes(data)
            os.replace(Path(folder, path.name), path)
