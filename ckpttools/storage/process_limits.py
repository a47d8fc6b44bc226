"""How many threads fit in what `ulimit` allows this process."""

from __future__ import annotations

import mmap
import resource
import sys
from pathlib import Path

# A thread's stack and buffers. Its malloc arena adds 64 MB of address space, which only `ulimit -v` counts.
_DATA_PER_THREAD = 16 << 20
_ADDRESSES_PER_THREAD = 80 << 20
# Half of the descriptors go to inputs that stay open, and a thread may hold one more input and an output twice.
_FILES_PER_THREAD = 8
_OTHER_FILES = 12


def affordable_threads() -> int:
    """Return how many threads fit in the limit on open files, and in half of the memory that the limits leave."""
    addresses, data, files = (
        sys.maxsize if (soft := resource.getrlimit(kind)[0]) == resource.RLIM_INFINITY else soft
        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_NOFILE)
    )
    used_addresses, used_data = _memory_in_use() if min(addresses, data) < sys.maxsize else (0, 0)
    counts = (
        (addresses - used_addresses) // 2 // _ADDRESSES_PER_THREAD,
        (data - used_data) // 2 // _DATA_PER_THREAD,
        (files - _OTHER_FILES) // _FILES_PER_THREAD,
    )
    return max(1, min(counts))


def _memory_in_use() -> tuple[int, int]:
    """Return the bytes of address space and of data, or zeros on a system that does not tell."""
    try:
        pages = Path("/proc/self/statm").read_bytes().split()
    except OSError:
        return 0, 0
    return int(pages[0]) * mmap.PAGESIZE, int(pages[5]) * mmap.PAGESIZE
