"""How a place on the Hub is spelled: `hf://OWNER/NAME@REVISION/PATH`, or a plain id."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote

from ckpttools.errors import NotFoundError, UsageError
from ckpttools.storage.address import HUB_SCHEME, StrPath, Url, path_of
from ckpttools.storage.catalog import Catalog

MAIN = "main"
COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_PLAIN_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@[\w./%+-]+?)?/?")
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_VALID_ID = re.compile(rf"(?!.*(?:--|\.\.|\.git$)){_NAME}(?:/{_NAME})?", re.ASCII)
_OTHER_KINDS = ("datasets", "spaces", "buckets", "kernels", "models")


@dataclass(frozen=True)
class HubAddress:
    repo: str
    revision: str | None = None
    key: str = ""
    """The file or folder within the repository."""

    @classmethod
    def of(cls, url: Path) -> HubAddress:
        parts = url.parts[1:]
        count = 1 if "@" in parts[0] else 2
        repo, at, revision = "/".join(parts[:count]).partition("@")
        if parts[0] in _OTHER_KINDS and parts[2:]:
            raise UsageError(f"{url} is not the address of a model repository.", "Write it as hf://OWNER/NAME.")
        if not is_hub_id(repo) or (at and not revision):
            fix = "Write it as hf://OWNER/NAME or hf://OWNER/NAME@REVISION, with names of letters, digits and `-_.`."
            raise UsageError(f"{repo!r} with what follows it is not a Hub address.", fix)
        return cls(repo, unquote(revision) or None, "/".join(parts[count:]))

    @property
    def url(self) -> Url:
        revision = "" if self.revision is None else "@" + quote(self.revision, safe="")
        return Url(f"{HUB_SCHEME}:", self.repo + revision, self.key)

    @property
    def version(self) -> tuple[str, str]:
        """Equal for all places in one revision. The Hub ignores the case of an id."""
        return self.repo.lower(), self.revision or MAIN

    def readings(self) -> Iterator[HubAddress]:
        """Yield what `@a/b` may mean, since a revision can have slashes. The longest revision comes first."""
        segments = self.key.split("/") if self.revision and self.key else []
        for count in range(len(segments), 0, -1):
            revision = "/".join([self.revision or "", *segments[:count]])
            yield replace(self, revision=revision, key="/".join(segments[count:]))
        yield self


def is_hub_id(name: str) -> bool:
    return bool(_VALID_ID.fullmatch(name))


def hub_address(source: StrPath, disk: Catalog, *, bare_ids: bool = False) -> HubAddress | None:
    """Return the place on the Hub that `source` names. Only text is taken for a plain id, and a local path wins."""
    if isinstance(path := path_of(source), Url):
        return HubAddress.of(path) if path.scheme == HUB_SCHEME else None
    match = _PLAIN_ID.fullmatch(source) if isinstance(source, str) else None
    if match is None or disk.exists(path):
        return None
    # A mistyped child of a local folder is not a question for the network.
    if not (not disk.exists(path.parent) if "/" in match["repo"] else bare_ids):
        fix = f"Check the path. For a Hub id, write hf://{source}."
        raise NotFoundError("not_found", f"{path} does not exist.", fix, path)
    return HubAddress.of(path_of(f"{HUB_SCHEME}://{source}")) if is_hub_id(match["repo"]) else None


def advised_output(source: Path, prefix: str) -> Path:
    """Return a name for what is made of `source`: beside it, or in the current folder if it comes from the Hub."""
    if (repo := hub_id_of(source)) is None:
        return source.with_name(f"{prefix}-{source.name}")
    is_whole = not HubAddress.of(source).key if isinstance(source, Url) else source.parent.name == "snapshots"
    return Path(f"{prefix}-{repo.rpartition('/')[2] if is_whole else source.name}")


def hub_id_of(path: Path) -> str | None:
    """Return the repository that a path lies in, on the Hub or in huggingface_hub's cache."""
    if isinstance(path, Url) and path.scheme == HUB_SCHEME:
        return HubAddress.of(path).repo
    cached = re.search(r"(?:^|/)models--([^/]+)/snapshots/[^/]", str(path))
    return name if cached and is_hub_id(name := cached[1].replace("--", "/")) else None
