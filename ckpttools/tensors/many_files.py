"""Reading a little of each of many files, as opening a checkpoint of many ranks does."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ckpttools.log import showing_progress
from ckpttools.tensors.lazy import Workspace
from ckpttools.tensors.pool import chosen_thread_count, run_tasks

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 32
_NOTICEABLE_WAIT_SECONDS = 0.01


def read_each(items: Sequence[Item], read: Callable[[Item], Result]) -> list[Result]:
    """Return `read(item)` for each item, or raise the first item's error. There should be one file for each.

    Parsing holds the GIL, so threads help only while the storage keeps us waiting. They start once it does.
    """
    results: dict[int, Result] = {}
    failures: dict[int, Exception] = {}
    lock = threading.Lock()

    def work(index: int, _: Workspace) -> None:
        try:
            results[index] = read(items[index])
        except Exception as error:
            failures[index] = error
            raise
        with lock:
            advance(1)

    with showing_progress(len(items), "files") as advance:
        started, busy_before = time.monotonic(), time.thread_time()
        for index, item in enumerate(items):
            results[index] = read(item)
            advance(1)
            busy = time.thread_time() - busy_before
            if (waited := time.monotonic() - started - busy) > max(busy, _NOTICEABLE_WAIT_SECONDS):
                threads = chosen_thread_count() or min(_MOST_THREADS, int(4 * waited / max(busy, 1e-6)))
                try:
                    run_tasks(range(index + 1, len(items)), work, None, threads=threads)
                except Exception:
                    if not failures:
                        raise
                break
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(items))]
