"""`ckpt doctor`."""

from __future__ import annotations

from dataclasses import replace

from ckpttools.health.report import RunReport
from ckpttools.health.run import examine_run
from ckpttools.layouts.open import model_files_to_fetch
from ckpttools.storage.hub import HubOptions, StrPath, locate
from ckpttools.storage.source import logging_retries
from ckpttools.tensors.stream import Progress


def doctor(
    path: StrPath,
    *,
    quick: bool = False,
    revision: str | None = None,
    cache_dir: StrPath | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> RunReport:
    """Examine a file, a model, an adapter, a checkpoint or a whole run. Damage is reported, not raised.

    Every byte is read, unless `quick`, which reads metadata and so cannot see changed bytes or NaN.
    """
    with logging_retries() as retries:
        found = locate(path, model_files_to_fetch, HubOptions(revision, cache_dir, token))
        return replace(examine_run(found, quick=quick, progress=progress), warnings=retries.warnings())
