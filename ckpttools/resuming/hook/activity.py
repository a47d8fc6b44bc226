"""Telling whether a process that makes no step is at work all the same. It is asked only while no step is made."""

from __future__ import annotations

import glob
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from types import FrameType
from typing import Any, Iterator

_BUSY_SHARE_OF_A_CORE = 0.2
_BUSY_BYTES_PER_SECOND = 200_000
# A loop that polls is now and then caught outside its sleep, which makes two changes.
_STACKS_KEPT, _BUSY_CHANGES = 6, 3


def main_stack() -> Iterator[FrameType]:
    """The main thread's frames, the innermost first."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


class Activity:
    def __init__(self) -> None:
        self._stacks: deque[list[tuple[int, int]]] = deque(maxlen=_STACKS_KEPT)
        self._before: tuple[float, ...] | None = None
        self._forward_passes = 0
        self._forward_hook: Any = None

    def rest(self) -> None:
        """Steps are being made again."""
        self._before = None
        self._stacks.clear()
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def is_at_work(self, *, in_update: bool) -> bool:
        """Since the last call. A core that is kept busy counts only where it cannot be a wait that spins."""
        self._stacks.append([(id(frame.f_code), frame.f_lasti) for frame in main_stack()])
        stacks = list(self._stacks)
        now = (time.monotonic(), self._model_work(), _bytes_moved(), _cpu_of_children("self"), time.process_time())
        before, self._before = self._before or now, now
        seconds, model_work, moved, children, own = (new - old for new, old in zip(now, before))
        return (
            model_work > 0
            or sum(one != other for one, other in zip(stacks, stacks[1:])) >= _BUSY_CHANGES
            or moved > _BUSY_BYTES_PER_SECOND * seconds
            or max(children, 0 if in_update or _cuda() else own) > _BUSY_SHARE_OF_A_CORE * seconds
        )

    def _model_work(self) -> int:
        """A count that grows with each forward pass."""
        cuda = _cuda()
        with suppress(Exception):
            if cuda:
                stats = (cuda.memory_stats(device) for device in range(cuda.device_count()))
                return sum(numbers.get("allocation.all.allocated", 0) for numbers in stats)
            compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("stats")
            if self._forward_hook is None and not compiled:  # A new hook would make torch compile again.
                register = sys.modules["torch.nn.modules.module"].register_module_forward_pre_hook
                self._forward_hook = register(self._count_forward_pass)
        return self._forward_passes

    def _count_forward_pass(self, *_: Any) -> None:
        self._forward_passes += 1


def _cuda() -> Any:
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda if hasattr(cuda, "is_initialized") and cuda.is_initialized() else None


def _words(path: str) -> list[str]:
    try:
        with open(path, errors="replace") as file:
            return file.read().rpartition(")")[2].split()
    except OSError:
        return []


def _bytes_moved() -> int:
    return sum(map(int, _words("/proc/self/io")[1:4:2]))


def _cpu_of_children(pid: str) -> float:
    """In seconds, for all descendants, living or not."""
    seconds = sum(map(int, _words(f"/proc/{pid}/stat")[13:15])) / os.sysconf("SC_CLK_TCK")
    for child in (child for path in glob.glob(f"/proc/{pid}/task/*/children") for child in _words(path)):
        seconds += sum(map(int, _words(f"/proc/{child}/stat")[11:13])) / os.sysconf("SC_CLK_TCK")
        seconds += _cpu_of_children(child)
    return seconds
