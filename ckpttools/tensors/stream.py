"""The streaming executor: work in blocks on a few threads, then check the CRC of every record that was read."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from ckpttools.storage.records import ReadLedger, Record
from ckpttools.tensors.dtypes import UINT8, Array
from ckpttools.tensors.lazy import LazyTensor, Workspace

Task = TypeVar("Task")
Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all, from any thread, one call at a time."""

BLOCK_BYTES = 1 << 22


def thread_count() -> int:
    """More threads than cores, since they wait for the disk; capped, since each holds buffers."""
    chosen = os.environ.get("CKPT_THREADS", "").strip()
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(8, cores + 2)


def run_tasks(tasks: Iterable[Task], work: Callable[[Task, Workspace], None], ledger: ReadLedger | None) -> None:
    """Start the tasks in order. The first failure, or Ctrl-C, stops the rest once the running ones have ended."""
    pending = iter(tasks)
    lock = threading.Lock()
    stop = threading.Event()
    failures: list[BaseException] = []

    def drain() -> None:
        workspace = Workspace(ledger)
        try:
            while not stop.is_set():
                with lock:
                    try:
                        task = next(pending)
                    except StopIteration:
                        return
                work(task, workspace)
        except BaseException as error:
            failures.append(error)
            stop.set()

    helpers = []
    try:
        for _ in range(thread_count() - 1):
            helper = threading.Thread(target=drain, daemon=True)
            try:
                helper.start()
            except RuntimeError:  # A cap on threads or on address space: go on with fewer.
                break
            helpers.append(helper)
        drain()
    finally:
        stop.set()
        for helper in helpers:
            helper.join()
    if failures:
        raise failures[0]


def run_verified(tasks: Iterable[Task], work: Callable[[Task, Workspace], None]) -> None:
    """`run_tasks`, and then the CRC check of everything that the tasks read."""
    ledger = ReadLedger()
    run_tasks(tasks, work, ledger)
    verify(ledger)


def verify(ledger: ReadLedger) -> None:
    """Read what is left of the records in the ledger, and raise if a CRC is wrong or a file has changed."""
    if ledger.sums:
        run_tasks(ledger.gaps(), _read_gap, ledger)
    ledger.require_intact()


def _read_gap(gap: tuple[Record, int, int], workspace: Workspace) -> None:
    record, start, nbytes = gap
    with workspace.scratch(nbytes, UINT8.carrier) as buffer:
        workspace.read_record(record, start, buffer)


def blocks(tensor: LazyTensor, multiple_of: int = 1) -> Iterator[tuple[int, int]]:
    """(start, count) pairs that cover the tensor. Pass a row's length to get whole rows."""
    step = max(1, BLOCK_BYTES // max(4, tensor.dtype.itemsize) // max(1, multiple_of)) * max(1, multiple_of)
    for start in range(0, tensor.numel, step):
        yield start, min(step, tensor.numel - start)


def fill_arrays(pairs: Iterable[tuple[LazyTensor, Array]]) -> None:
    """Read each tensor into its flat array, with CRCs checked."""

    def fill(task: tuple[LazyTensor, int, Array], workspace: Workspace) -> None:
        task[0].read_into(task[1], task[2], workspace)

    run_verified(((t, start, out[start : start + count]) for t, out in pairs for start, count in blocks(t)), fill)


def to_array(tensor: LazyTensor) -> Array:
    """The whole tensor in its dtype's carrier, with CRCs checked."""
    if tensor.nbytes > BLOCK_BYTES:
        values = np.empty(tensor.numel, tensor.dtype.carrier)
        fill_arrays([(tensor, values)])
    else:
        ledger = ReadLedger()
        values = peek(tensor, 0, tensor.numel, ledger)
        verify(ledger)
    return values.reshape(tensor.shape)


def peek(tensor: LazyTensor, start: int, count: int, ledger: ReadLedger | None = None) -> Array:
    """A few elements, unverified. With a ledger, `verify` can check the records behind them later."""
    values = np.empty(count, tensor.dtype.carrier)
    if count:
        tensor.read_into(start, values, Workspace(ledger))
    return values


def same_bits(first: LazyTensor, second: LazyTensor) -> bool:
    """Stops at the first difference. CRCs are left to whoever writes the tensors."""
    if first is second:
        return True
    if first.dtype is not second.dtype or first.shape != second.shape:
        return False
    return all(peek(first, *block).tobytes() == peek(second, *block).tobytes() for block in blocks(first))
