"""`ckpt doctor`."""

from __future__ import annotations

from dataclasses import replace

from ckpttools.health.report import RunReport
from ckpttools.health.run import examine_run
from ckpttools.jobs.job import running
from ckpttools.storage.address import StrPath
from ckpttools.storage.stores.request import HubOptions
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

    Args:
        path: What to examine. A Hub model is downloaded first, unless the check is quick.
        quick: Read the structure and a few samples, and so miss changed bytes and NaN.
        revision: The branch, tag or commit of a Hub id.
        cache_dir: Where Hub downloads are kept.
        token: The Hub access token, in place of HF_TOKEN or the saved login.
        progress: Called with the bytes read and the bytes in all.
    """
    with running(doctor, HubOptions(revision, cache_dir, token)) as job:
        report = examine_run(job.open(path, by_range=quick), job.log, quick=quick, progress=progress)
        return replace(report, warnings=job.log.warnings)
