"""Threads that wait for the network. They compute nothing, so they are apart from the one pool."""

from __future__ import annotations

import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ckpttools.storage.process_limits import affordable_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_REQUESTS = 48
_LARGE_BYTES = 1 << 17


class Background:
    """Runs calls in order, on threads that end when idle.

    They are daemons, unlike `ThreadPoolExecutor`'s, so that a stalled request does not keep the process from exiting.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[Future[Any], Callable[[], object]]] = deque()
        self._most_threads = min(_MOST_REQUESTS, affordable_threads())
        self._threads = 0
        self._lock = threading.Lock()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._waiting.append((future, call))
            if self._threads < self._most_threads:
                threading.Thread(target=self._drain, daemon=True).start()
                self._threads += 1
        return future

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                future, call = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del future, call


def for_each(items: Iterable[Item], call: Callable[[Item], Result]) -> list[Result]:
    """Make the calls side by side. Once all have ended, return their results or raise the first item's error."""
    background = Background()
    futures = [background.submit(partial(call, item)) for item in items]
    try:
        wait(futures)
    finally:
        for future in futures:
            future.cancel()
    return [future.result() for future in futures]


def transfer_buffer(nbytes: int) -> mmap.mmap | bytearray:
    """Return memory that goes back to the system once it is dropped. malloc would keep it, for each thread apart."""
    if nbytes < _LARGE_BYTES:
        return bytearray(nbytes)
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))


def copy_bytes(source: memoryview, target: memoryview, offset: int = 0) -> None:
    """Copy `source` to an offset in `target`. A long copy releases the GIL, which assigning to a slice does not."""
    if len(source) < _LARGE_BYTES:
        target[offset : offset + len(source)] = source
    else:
        np.frombuffer(target, np.uint8, len(source), offset)[:] = np.frombuffer(source, np.uint8)


def interruptible(call: Callable[[], Result]) -> Result:
    """Make a call that blocks outside Python, so that Ctrl-C need not wait for it."""
    return Background().submit(call).result() if threading.current_thread() is threading.main_thread() else call()


def uninterrupted(call: Callable[[], None]) -> None:
    """Make a call that must not be left half done. The first Ctrl-C or SIGTERM takes effect when it has ended."""
    future = Background().submit(call)
    try:
        wait([future])
    finally:
        wait([future])
    future.result()
