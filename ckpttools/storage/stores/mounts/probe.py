"""Telling a bucket mount from a disk by what it can do."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_TRIES = 5


def acts_like_a_bucket(folder: Path, prefix: str) -> bool:
    """Try what a bucket cannot do, in a new subfolder whose name starts with `prefix`."""
    for _ in range(_TRIES):
        with suppress(FileNotFoundError):  # Another writer took the subfolder for a killed one's.
            return _try_in(Path(tempfile.mkdtemp(prefix=prefix, dir=folder)))
    return False


def _try_in(trial: Path) -> bool:
    renamed = trial.with_name(f"{trial.name}-renamed")
    try:
        if _has_block_device(trial):
            return False
        # First what needs no file, since a mount may be unable to delete one.
        os.rename(trial, renamed)
        (renamed / "file").write_bytes(b"")
        # Some mounts do rename a folder, but file by file, or only a small one. None of them has hard links.
        os.link(renamed / "file", renamed / "link")
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
            raise
        return True
    finally:
        for leftover in (trial, renamed):
            shutil.rmtree(leftover, ignore_errors=True)
    return False


def _has_block_device(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return os.major(os.fstat(descriptor).st_dev) != 0
    finally:
        os.close(descriptor)
