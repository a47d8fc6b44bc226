"""What a job tells a store about the source that it opens."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckpttools.storage.address import StrPath
from ckpttools.storage.source import SourceFile

if TYPE_CHECKING:
    from ckpttools.storage.stores.hub.snapshot import Snapshot

Fetch = Callable[[str], SourceFile]
ChooseFiles = Callable[[Sequence[str], Fetch], Sequence[str]]
"""Given a repository's file names and a way to fetch one, returns the names that the job will read.

If it returns none, the job is given all the files, and reads what it needs of them by range.
"""


class SeenOnHub:
    """What one job has learnt, so that a revision means one commit from its start to its end."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.snapshots: dict[tuple[str, str], Snapshot | None] = {}
        """By repository and revision. None stands for one that does not exist."""
        self.took_revision = False
        """Whether some source was opened at the options' revision."""


@dataclass(frozen=True)
class HubOptions:
    """Whatever is None is left to huggingface_hub and its environment variables."""

    revision: str | None = None
    cache_dir: StrPath | None = None
    token: str | None = field(default=None, repr=False)
    seen: SeenOnHub = field(default_factory=SeenOnHub, repr=False, compare=False)


@dataclass(frozen=True)
class Request:
    choose: ChooseFiles
    """For a store that has to download whole files before they can be read."""
    hub: HubOptions = field(default_factory=HubOptions)
    bare_ids: bool = False
    """Whether a lone name that is no local path is a Hub id, as `gpt2` is."""
    by_range: bool = False
    """The job reads so little of each file that nothing is to be downloaded for it."""
