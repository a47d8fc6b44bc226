"""Files that stay open between reads. The limit on open files is the process's, so one pool serves every job."""

from __future__ import annotations

import fcntl
import os
import random
import resource
import threading
from contextlib import suppress

_MOST_OPEN = 8192


class Descriptor:
    """An open file, which closes once neither the pool nor a read holds it."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        with suppress(OSError):
            os.close(self.number)


class DescriptorPool:
    """Takes at most half of the soft limit, and keeps further files above it, where they take nothing from others."""

    def __init__(self) -> None:
        # Each use of these is one atomic operation, since `discard` may run inside garbage collection.
        self._below: dict[object, Descriptor] = {}
        self._above: dict[object, Descriptor] = {}
        self._lock = threading.Lock()
        self._random = random.Random(0)

    def get(self, owner: object) -> Descriptor | None:
        return self._below.get(owner) or self._above.get(owner)

    def keep(self, owner: object, descriptor: Descriptor) -> None:
        with self._lock:
            if self.get(owner) is not None:
                return
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            room = _MOST_OPEN if soft == resource.RLIM_INFINITY else min(_MOST_OPEN, soft // 2)
            if len(self._below) >= room:
                if room < _MOST_OPEN and (moved := _above_the_limit(descriptor, soft, hard, _MOST_OPEN - room)):
                    self._above[owner] = moved
                    return
                # Ranks are read in a cycle, in which the least recently used file is the one that is needed next.
                for victim in self._random.sample(owners := list(self._below), min(1, len(owners))):
                    self.discard(victim)
            self._below[owner] = descriptor

    def discard(self, owner: object) -> None:
        self._below.pop(owner, None)
        self._above.pop(owner, None)


def _above_the_limit(descriptor: Descriptor, soft: int, hard: int, most: int) -> Descriptor | None:
    """Return a copy with one of the `most` numbers above the soft limit, or None if the hard limit allows none.

    The soft limit is put back at once, so that a program which calls ckpt, and its children, keep theirs.
    """
    raised = soft + most if hard == resource.RLIM_INFINITY else min(soft + most, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    except (OSError, ValueError):
        return None
    try:
        return Descriptor(fcntl.fcntl(descriptor.number, fcntl.F_DUPFD_CLOEXEC, soft))
    except OSError:
        return None
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
