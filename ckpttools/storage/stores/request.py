"""What a job tells a store about the source that it opens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ckpttools.storage.address import StrPath
from ckpttools.storage.source import SourceFile

Fetch = Callable[[str], SourceFile]
ChooseFiles = Callable[[Sequence[str], Fetch], Sequence[str]]
"""Given a repository's file names and a way to fetch one, returns the names that the job will read."""


@dataclass(frozen=True)
class HubOptions:
    """Whatever is None is left to huggingface_hub and its environment variables."""

    revision: str | None = None
    cache_dir: StrPath | None = None
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Request:
    choose: ChooseFiles
    """For a store that has to download whole files before they can be read."""
    hub: HubOptions = field(default_factory=HubOptions)
    bare_ids: bool = False
    """Whether a lone name that is no local path is a Hub id, as `gpt2` is."""
