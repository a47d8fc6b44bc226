"""Paths and Hugging Face Hub ids. The Hub library is imported only when an id is given."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import CkptError, NotFoundError, StorageError
from ckpttools.storage.source import unreadable

StrPath = str | os.PathLike[str]
ChooseFiles = Callable[[Sequence[str]], Sequence[str]]

_REPO_ID = re.compile(r"(?P<explicit>hf://)?(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[\w./-]+?))?/?")


@dataclass(frozen=True)
class HubOptions:
    """Whatever is None is left to huggingface_hub and its environment variables."""

    revision: str | None = None
    cache_dir: StrPath | None = None
    token: str | None = field(default=None, repr=False)


def local_path(path: StrPath) -> Path:
    return Path(os.path.expanduser(path))


def with_own_name(path: Path) -> Path:
    """The path as typed, unless that is `.` or ends in `..`, which do not say what the folder is called."""
    return path.resolve() if path.name in ("", "..") else path


def existing_path(path: StrPath) -> Path:
    found = local_path(path)
    try:
        found.stat()
    except OSError as error:
        raise unreadable(found, error) from error
    return found


def locate(source: StrPath, choose: ChooseFiles, hub: HubOptions, *, bare_ids: bool = False) -> Path:
    """`source` itself if it exists, else a cached snapshot of that repository with the files that `choose` picks.

    `org/name`, `org/name@revision` and `hf://name` are ids. So is a lone `name` where `bare_ids` is set.
    """
    match = _REPO_ID.fullmatch(source) if isinstance(source, str) else None
    path = local_path(source)
    if match is None or os.path.lexists(path):
        return existing_path(path)
    if not match["explicit"]:
        # A mistyped child of a local folder is not a question for the network.
        is_id = not path.parent.is_dir() if "/" in match["repo"] else bare_ids
        if not is_id:
            raise NotFoundError(
                "not_found", f"{path} does not exist.", f"Check the path. For a Hub id, write hf://{source}.", path
            )
    return _download(match["repo"], match["revision"] or hub.revision, choose, hub)


def _download(repo: str, revision: str | None, choose: ChooseFiles, hub: HubOptions) -> Path:
    import glob

    import huggingface_hub

    cache_dir = None if hub.cache_dir is None else local_path(hub.cache_dir)
    try:
        names = huggingface_hub.list_repo_files(repo, revision=revision, token=hub.token)
        patterns = [glob.escape(name) for name in choose(names)]
        if not patterns:
            message = f"The Hub repository {repo} has none of the files that this job needs."
            raise NotFoundError("not_found", message, "Check the id and `--revision`.")
        return Path(
            huggingface_hub.snapshot_download(
                repo, revision=revision, token=hub.token, cache_dir=cache_dir, allow_patterns=patterns
            )
        )
    except CkptError:
        raise
    except Exception as error:  # The library's errors, and those of its HTTP client, differ from release to release.
        if cached := _cached_snapshot(repo, revision, cache_dir, choose):
            return cached
        raise _explain(repo, revision, error) from error


def _cached_snapshot(repo: str, revision: str | None, cache_dir: Path | None, choose: ChooseFiles) -> Path | None:
    import huggingface_hub

    for name in ("config.json", "adapter_config.json", "tokenizer_config.json"):
        try:
            found = huggingface_hub.try_to_load_from_cache(repo, name, cache_dir=cache_dir, revision=revision)
        except ValueError:
            return None
        if isinstance(found, str) and choose(os.listdir(Path(found).parent)):
            return Path(found).parent
    return None


def _explain(repo: str, revision: str | None, error: Exception) -> CkptError:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    status = getattr(getattr(error, "response", None), "status_code", None)
    if "GatedRepoError" in kinds:
        fix = f"Accept its terms at https://huggingface.co/{repo}, then run `hf auth login` or set HF_TOKEN."
        return NotFoundError("hub_gated", f"The Hub repository {repo} is gated.", fix)
    if "RevisionNotFoundError" in kinds:
        message = f"The Hub repository {repo} has no revision {revision!r}."
        return NotFoundError("not_found", message, "Check `--revision`.")
    if kinds & {"RepositoryNotFoundError", "HFValidationError"} or status in (401, 403, 404):
        message = f"{repo} is neither a local path nor a Hub repository that you can read."
        fix = "Check the spelling. For a private repository, run `hf auth login` or set HF_TOKEN."
        return NotFoundError("not_found", message, fix)
    cause = next(iter(str(error).splitlines()), type(error).__name__).rstrip(".")
    return StorageError(
        "hub_unreachable",
        f"{repo} is not a local path, is not in the Hub cache, and could not be downloaded: {cause}.",
        "Check the path, the network and HF_HUB_OFFLINE, or download the model elsewhere and pass its folder.",
    )
