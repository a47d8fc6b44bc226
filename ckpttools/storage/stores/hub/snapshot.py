"""One commit of a repository, and what it holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from ckpttools.storage.stores.hub.address import COMMIT_ID, HubAddress
from ckpttools.storage.stores.hub.failures import patiently
from ckpttools.storage.stores.request import HubOptions

# Every repository is born with this file. It says how the Hub stores the others, and is no part of a model.
_HUBS_OWN = ".gitattributes"
_LEAST_TIMEOUT_SECONDS = 30


@dataclass
class Snapshot:
    repo: str
    """The id as the Hub spells it, which has an owner even if the typed one has none."""
    commit: str
    sizes: Mapping[str, int]
    """Of its files, by name."""
    digests: Mapping[str, str]
    """The SHA-256 of each large file, and git's id of each other. The cache's listing has none."""
    failure: Exception | None = None
    """Why the Hub could not be asked, if this is what the cache knows."""
    is_source: bool = False
    downloaded: Path | None = None
    """The folder in the cache from which the job reads it."""

    @cached_property
    def folders(self) -> dict[str, dict[str, bool]]:
        """Whether each entry of each folder is a folder. The top one is called ''."""
        folders: dict[str, dict[str, bool]] = {"": {}}
        for name in self.sizes:
            parts = name.split("/")
            for depth, part in enumerate(parts):
                folders.setdefault("/".join(parts[:depth]), {})[part] = depth < len(parts) - 1
        return folders


def client(options: HubOptions) -> Any:
    import huggingface_hub

    return huggingface_hub.HfApi(token=options.token)


def timeout_seconds() -> float:
    from huggingface_hub import constants

    return max(_LEAST_TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)


def is_plain_name(name: str) -> bool:
    """Return True for a file's name that a job may see. Others could lead out of the cache."""
    path = PurePosixPath(name)
    return str(path) == name and not path.is_absolute() and ".." not in path.parts and name not in (_HUBS_OWN, ".")


def ask_hub(address: HubAddress, options: HubOptions) -> Snapshot:
    """Return the commit that the revision names now."""
    api = client(options)
    info = patiently(lambda: api.model_info(address.repo, revision=address.revision, timeout=timeout_seconds()))
    if not COMMIT_ID.fullmatch(info.sha or ""):
        raise ValueError("the Hub names no commit for it")
    tree = patiently(lambda: list(api.list_repo_tree(address.repo, revision=info.sha, recursive=True)), reconnect=True)
    files = [entry for entry in tree if hasattr(entry, "blob_id") and is_plain_name(entry.path)]
    return Snapshot(
        info.id or address.repo,
        info.sha,
        {file.path: file.size for file in files},
        {file.path: file.lfs["sha256"] if file.lfs else file.blob_id for file in files},
    )
