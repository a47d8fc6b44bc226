"""Hugging Face Hub repositories, read from a snapshot in the library's cache, which is imported on first use."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ckpttools.errors import CkptError, NotFoundError, StorageError
from ckpttools.fixes import UseOption
from ckpttools.storage.catalog import Catalog, Folder
from ckpttools.storage.stores.request import Request
from ckpttools.wording import listed

_REPO_ID = re.compile(r"(?P<explicit>hf://)?(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[\w./-]+?))?/?")


def open_hub(source: str, request: Request, disk: Catalog) -> Folder | None:
    """Return a snapshot of `org/name`, `org/name@revision` or `hf://name`. A local path of that name wins."""
    match, path = _REPO_ID.fullmatch(source), Path(source)
    if match is None or disk.exists(path):
        return None
    # A mistyped child of a local folder is not a question for the network.
    if not (match["explicit"] or (not disk.exists(path.parent) if "/" in match["repo"] else request.bare_ids)):
        fix = f"Check the path. For a Hub id, write hf://{source}."
        raise NotFoundError("not_found", f"{path} does not exist.", fix, path)
    repository = _Repository(match["repo"], match["revision"] or request.hub.revision, request, disk)
    try:
        return repository.snapshot()
    except CkptError:
        raise
    except Exception as error:  # The library's errors, and those of its HTTP client, differ from release to release.
        raise _explain(repository.name, repository.revision, error) from error


class _Repository:
    def __init__(self, name: str, revision: str | None, request: Request, disk: Catalog) -> None:
        self.name = name
        self.revision = revision
        self._request = request
        self._disk = disk
        self._is_offline = False

    def snapshot(self) -> Folder:
        """Download the files that the request chooses. A download that fails is an error, whatever is cached."""
        names = self._list()
        chosen = self._request.choose(names, lambda name: self._disk.file(self._download([name]) / name))
        if not chosen:
            message = f"The Hub repository {self.name} has none of the files that this job needs."
            raise NotFoundError("not_found", message, ("Check the id.", UseOption("Check {} too.", "revision")))
        if passed := [name for name in names if name not in chosen and not name.startswith(".")]:
            self._disk.log.note(f"Not downloaded from {self.name}: {listed(passed)}.")
        return self._disk.fresh().folder(self._download(chosen))

    def _list(self) -> list[str]:
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(self.name, revision=self.revision, token=self._request.hub.token)
        except Exception as unreachable:
            self._is_offline = True
            try:
                cached = self._disk.fresh().folder(self._download([]))
            except (OSError, ValueError):
                raise unreachable from None
        return [cached.name_of(part.path / name) for part in cached.walk(lambda _: True) for name in part.file_names]

    def _download(self, names: Sequence[str]) -> Path:
        import huggingface_hub

        hub = self._request.hub
        snapshot = huggingface_hub.snapshot_download(
            self.name,
            revision=self.revision,
            token=hub.token,
            cache_dir=None if hub.cache_dir is None else os.path.expanduser(hub.cache_dir),
            allow_patterns=[glob.escape(name) for name in names],
            local_files_only=self._is_offline,
        )
        return Path(snapshot)


def _explain(repo: str, revision: str | None, error: Exception) -> CkptError:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    status = getattr(getattr(error, "response", None), "status_code", None)
    if "GatedRepoError" in kinds:
        fix = f"Accept its terms at https://huggingface.co/{repo}, then run `hf auth login` or set HF_TOKEN."
        return NotFoundError("hub_gated", f"The Hub repository {repo} is gated.", fix)
    if "RevisionNotFoundError" in kinds:
        message = f"The Hub repository {repo} has no revision {revision!r}."
        return NotFoundError("not_found", message, UseOption("Check {}.", "revision", otherwise="Check the id."))
    if kinds & {"RepositoryNotFoundError", "HFValidationError"} or status in (401, 403, 404):
        message = f"{repo} is neither a local path nor a Hub repository that you can read."
        fix = "Check the spelling. For a private repository, run `hf auth login` or set HF_TOKEN."
        return NotFoundError("not_found", message, fix)
    if isinstance(error, OSError) and error.filename:
        message = f"The Hub cache cannot take {repo}: {error.filename}: {error.strerror}."
        fix = "Make room there, or set HF_HUB_CACHE to a folder that you can write to."
        return StorageError("hub_cache", message, fix, Path(error.filename))
    cause = next(iter(str(error).splitlines()), type(error).__name__).rstrip(".")
    return StorageError(
        "hub_unreachable",
        f"{repo} is not a local path, is not in the Hub cache, and could not be downloaded: {cause}.",
        "Check the path, the network and HF_HUB_OFFLINE, or download the model elsewhere and pass its folder.",
    )
