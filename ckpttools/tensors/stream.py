"""The streaming executor: work in blocks on the pool, then check the CRC of every record that was read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

import numpy as np

from ckpttools.storage.read_ahead import Span
from ckpttools.storage.records import ReadLedger, Record
from ckpttools.tensors.dtypes import FLOAT32, UINT8, Array
from ckpttools.tensors.lazy import LazyTensor, Workspace, cast
from ckpttools.tensors.pool import Task
from ckpttools.tensors.pool import run_tasks as run_tasks
from ckpttools.tensors.pool import thread_count as thread_count

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all, from any thread, one call at a time."""

BLOCK_BYTES = 1 << 22
_HEAD_ELEMENTS = 1 << 10


def run_verified(
    tasks: Iterable[Task],
    work: Callable[[Task, Workspace], None],
    *,
    threads: int | None = None,
    spans_of: Callable[[Task], Iterable[Span]] | None = None,
) -> None:
    """`run_tasks`, and then the CRC check of everything that the tasks read."""
    ledger = ReadLedger()
    run_tasks(tasks, work, ledger, threads=threads, spans_of=spans_of)
    verify(ledger)


def verify(ledger: ReadLedger) -> None:
    """Read what is left of the records in the ledger, and raise if a CRC is wrong or a file has changed."""
    if ledger.sums:
        run_tasks(ledger.gaps(), _read_gap, ledger, spans_of=lambda gap: gap[0].spans(*gap[1:]))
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

    tasks = ((t, start, out[start : start + count]) for t, out in pairs for start, count in blocks(t))
    run_verified(tasks, fill, spans_of=lambda task: task[0].spans(task[1], len(task[2])))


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
    differing: list[tuple[int, int]] = []

    def compare(block: tuple[int, int], workspace: Workspace) -> None:
        (start, count), carrier = block, first.dtype.carrier
        with workspace.scratch(count, carrier) as xs, workspace.scratch(count, carrier) as ys:
            first.read_into(start, xs, workspace)
            second.read_into(start, ys, workspace)
            if not same_bytes(xs, ys):
                differing.append(block)

    # Tensors that differ nearly always do so at once.
    if peek(first, 0, head := min(first.numel, _HEAD_ELEMENTS)).tobytes() != peek(second, 0, head).tobytes():
        return False
    if head < first.numel:
        tasks = takewhile(lambda _: not differing, blocks(first))
        run_tasks(tasks, compare, None, spans_of=lambda block: (*first.spans(*block), *second.spans(*block)))
    return not differing


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Like `same_bits`, but tensors of two dtypes are compared in float32."""
    if first.dtype is second.dtype:
        return same_bits(first, second)
    return same_bits(cast(first, FLOAT32), cast(second, FLOAT32))


def same_bytes(xs: Array, ys: Array) -> bool:
    """Compare two flat arrays of one size, without the GIL and without copying them."""
    word = np.uint8 if xs.nbytes % 8 else np.uint64
    return bool((xs.view(word) == ys.view(word)).all())
