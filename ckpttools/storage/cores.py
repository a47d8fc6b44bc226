"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """Count the cores in the affinity mask, or fewer where a container's quota allows fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, quota_in_cores(Path("/proc/self"))))


@cache
def quota_in_cores(process: Path) -> float:
    """Return the tightest CPU quota of a process's control groups and their ancestors, or infinity."""
    quotas = [math.inf]
    # The quota only tunes speed, so a system that hides or garbles these files has none.
    with suppress(OSError, ValueError):
        quotas += map(_quota_of_group, _group_folders(process))
    return min(quotas)


def _group_folders(process: Path) -> Iterator[Path]:
    groups = {}
    for line in (process / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        place, _, file_system = line.partition(" - ")
        if (path := groups.get(file_system.partition(" ")[0])) is not None:
            root, mount_point = place.split()[3:5]
            # A container sees its own group, or one above it, at the mount point.
            within = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, folder) for folder in (within, *within.parents))


def _quota_of_group(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf
