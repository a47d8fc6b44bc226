"""The one thread pool. A task that starts tasks of its own runs them itself, so pools never nest."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import TypeVar

from ckpttools.storage.cores import usable_cores
from ckpttools.storage.process_limits import affordable_threads
from ckpttools.storage.read_ahead import Batch, ReadAhead, Span
from ckpttools.storage.records import ReadLedger
from ckpttools.storage.remote import is_any_open
from ckpttools.tensors.cache import SharedCache
from ckpttools.tensors.lazy import Workspace

Task = TypeVar("Task")

# Each thread holds about 6 MB of buffers.
_MOST_THREADS = 32
# These keep the cores busy while others wait for the disk.
_SPARE_THREADS = 2

_this_thread = threading.local()


def thread_count() -> int:
    """Return CKPT_THREADS if it is set, and otherwise a little more than the usable cores. `ulimit` caps both."""
    return min(chosen_thread_count() or min(_MOST_THREADS, usable_cores() + _SPARE_THREADS), affordable_threads())


def chosen_thread_count() -> int:
    """Return CKPT_THREADS, or 0 if it is not set."""
    chosen = os.environ.get("CKPT_THREADS", "").strip()
    return int(chosen) if chosen.isdecimal() else 0


def run_tasks(
    tasks: Iterable[Task],
    work: Callable[[Task, Workspace], None],
    ledger: ReadLedger | None,
    *,
    threads: int | None = None,
    spans_of: Callable[[Task], Iterable[Span]] | None = None,
) -> None:
    """Start the tasks in order. The first failure, or Ctrl-C, stops the rest once the running ones have ended.

    `threads` replaces `thread_count()`, for tasks that hold more memory than usual or that only wait. `spans_of` says
    what a task will read, so that remote files can be fetched ahead.
    """
    if spans_of is None or not is_any_open():
        _run(iter(tasks), work, ledger, threads, None)
        return

    def work_in_batch(item: tuple[Task, Batch], workspace: Workspace) -> None:
        work(item[0], workspace)
        ahead.done(item[1])

    with closing(ReadAhead(tasks, spans_of)) as ahead:
        _run(iter(ahead), work_in_batch, ledger, threads, ahead.abandon)


def _run(
    pending: Iterator[Task],
    work: Callable[[Task, Workspace], None],
    ledger: ReadLedger | None,
    threads: int | None,
    stop_reading_ahead: Callable[[], None] | None,
) -> None:
    if getattr(_this_thread, "is_working", False):
        threads = 1
    count = min(threads, affordable_threads()) if threads else thread_count()
    if stop_reading_ahead is None:  # Otherwise a task may be given out only once earlier ones are done.
        first = list(islice(pending, count))
        pending, count = chain(first, pending), max(1, len(first))
    lock, stopping, shared = threading.Lock(), threading.Event(), SharedCache()
    failures: list[BaseException] = []

    def stop() -> None:
        stopping.set()
        if stop_reading_ahead is not None:
            stop_reading_ahead()

    def drain() -> None:
        was_working = getattr(_this_thread, "is_working", False)
        try:
            _this_thread.is_working = True
            workspace = Workspace(ledger, shared, stopping, count, reads_ahead=stop_reading_ahead is not None)
            while not stopping.is_set():
                with lock:
                    try:
                        task = next(pending)
                    except StopIteration:
                        return
                work(task, workspace)
        except BaseException as error:
            failures.append(error)
            stop()
        finally:
            _this_thread.is_working = was_working

    helpers = []
    try:
        for _ in range(count - 1):
            helper = threading.Thread(target=drain, daemon=True)
            try:
                helper.start()
            except RuntimeError:  # A cap on threads or on address space: go on with fewer.
                break
            helpers.append(helper)
        drain()
        for helper in helpers:
            helper.join()
    finally:
        stop()
        for helper in helpers:
            helper.join()
    if failures:
        raise failures[0]
