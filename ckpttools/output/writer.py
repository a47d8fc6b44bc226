"""The one writer: lazy tensors to their places in output files, checked on the way."""

from __future__ import annotations

import mmap
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import numpy as np
from zlib_ng.zlib_ng import crc32

from ckpttools.errors import CkptError, DamagedError
from ckpttools.fixes import UseOption
from ckpttools.formats.plan import CRC_BYTES, CrcField, FilePlan, Frame, Placement
from ckpttools.output.schedule import Schedule, plan_schedule
from ckpttools.storage.read_ahead import Span
from ckpttools.storage.records import PiecewiseCrc, ReadLedger
from ckpttools.storage.remote import is_any_open
from ckpttools.storage.sink import Sink, SinkFile
from ckpttools.tensors import stream
from ckpttools.tensors.dtypes import Array, to_float32
from ckpttools.tensors.lazy import Cast, LazyTensor, Workspace
from ckpttools.tensors.stream import Progress
from ckpttools.wording import listed

_Part = TypeVar("_Part", Placement, Frame, CrcField)

# How often a window that waits for earlier ones looks whether they have failed.
_POLL_SECONDS = 0.05
# These outrun any network, and more would only hold more buffers.
_MOST_NETWORK_THREADS = 6


def write_files(
    files: Mapping[Path, FilePlan],
    *,
    allow_non_finite: bool = False,
    may_be_infinite: Callable[[str], bool] = lambda _: False,
    create: Callable[[Path, int], Sink] = SinkFile,
    progress: Progress | None = None,
    ledger: ReadLedger | None = None,
    files_at_once: int | None = None,
) -> list[str]:
    """Write the files and sync them. Returns the names of the tensors that hold NaN or infinity, where allowed.

    Each byte goes to its sink once, through `write_pages`, and the windows of a file are begun in order.
    Input CRCs are checked before this returns, unless the caller passes a ledger in order to verify it later.
    """
    reads = ledger or ReadLedger()
    writer = _Writer(sum(plan.nbytes for plan in files.values()), allow_non_finite, may_be_infinite, progress)
    schedule = plan_schedule(list(files.values()))
    for reduction in schedule.reductions:
        reduction.values()
    everything, step = list(files.items()), files_at_once or max(1, len(files))
    for first in range(0, len(everything), step):
        with ExitStack() as stack:
            outputs = [
                _Output(stack.enter_context(closing(create(path, plan.nbytes))), plan)
                for path, plan in everything[first : first + step]
            ]
            order = replace(schedule, sizes=schedule.sizes[first : first + step])
            writer.write(outputs, order, reads)
    if ledger is None:
        stream.verify(reads)
    return sorted(writer.non_finite)


class _Output:
    """One file being written, with the CRCs of its placements where its format stores them."""

    def __init__(self, sink: Sink, plan: FilePlan) -> None:
        self.plan = plan
        self.sink = sink
        self._written_bytes = 0
        self._crcs = [PiecewiseCrc() for _ in plan.placements] if plan.crc_fields else []
        self._advanced = threading.Condition()

    def add_crc(self, placement: int, start: int, data: Array) -> None:
        crc = crc32(data.data)
        with self._advanced:
            self._crcs[placement].add(start, start + len(data), crc)
            self._advanced.notify_all()

    def wait_for_crc(self, placement: int, workspace: Workspace) -> int | None:
        """Return a placement's CRC once the earlier windows have summed it, or None if the job is stopping."""
        pieces, nbytes = self._crcs[placement], self.plan.placements[placement].tensor.nbytes
        with self._advanced:
            while pieces.gaps(nbytes):
                if workspace.is_stopping:
                    return None
                self._advanced.wait(_POLL_SECONDS)
            return pieces.whole(nbytes)

    def wait_for_turn(self, start: int, workspace: Workspace) -> bool:
        """Wait until all bytes before `start` are written. Returns False if the job is stopping."""
        with self._advanced:
            while self._written_bytes < start and not workspace.is_stopping:
                self._advanced.wait(_POLL_SECONDS)
        return not workspace.is_stopping

    def count_written(self, nbytes: int) -> bool:
        """Return True if these were the file's last bytes."""
        with self._advanced:
            self._written_bytes += nbytes
            self._advanced.notify_all()
            return self._written_bytes == self.plan.nbytes


def _overlapping(parts: Sequence[_Part], start: int, end: int) -> Iterator[tuple[int, _Part]]:
    """Yield the index and the part for each of `parts` that has bytes between `start` and `end`."""
    for index in range(bisect_right(parts, start, key=attrgetter("end")), len(parts)):
        part = parts[index]
        if part.offset >= end:
            return
        if part.offset < part.end:
            yield index, part


def _spans_of(window: tuple[_Output, int, int]) -> Iterator[Span]:
    output, start, end = window
    for _, placement in _overlapping(output.plan.placements, start, end):
        first, last = max(start, placement.offset) - placement.offset, min(end, placement.end) - placement.offset
        itemsize = placement.tensor.dtype.itemsize
        yield from placement.tensor.spans(first // itemsize, (last - first) // itemsize)


def _paste(data: bytes, offset: int, window: Array) -> None:
    """Copy `data` to `offset` in the window, leaving out what lies before its start or past its end."""
    first, last = max(0, offset), min(len(window), offset + len(data))
    window.data[first:last] = memoryview(data)[first - offset : last - offset]


class _Writer:
    def __init__(
        self,
        total_bytes: int,
        allow_non_finite: bool,
        may_be_infinite: Callable[[str], bool],
        progress: Progress | None,
    ) -> None:
        self.non_finite: set[str] = set()
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._allow_non_finite = allow_non_finite
        self._may_be_infinite = may_be_infinite
        self._progress = progress
        self._lock = threading.Lock()
        self._thread = threading.local()

    def write(self, outputs: Sequence[_Output], schedule: Schedule, reads: ReadLedger) -> None:
        # An upload is parallel in itself, and remote ranges join best when the output moves through them once.
        if is_any_open() or any(output.sink.in_order for output in outputs):
            schedule = replace(schedule, files_in_flight=1, threads=min(schedule.threads, _MOST_NETWORK_THREADS))
        windows = ((outputs[index], start, end) for index, start, end in schedule.windows())
        stream.run_tasks(windows, self._write_window, reads, threads=schedule.threads, spans_of=_spans_of)
        for output in outputs:
            if not output.plan.nbytes:
                output.sink.finish()

    def _write_window(self, window: tuple[_Output, int, int], workspace: Workspace) -> None:
        output, start, end = window
        buffer = self._page_aligned_buffer()[: end - start]
        self._fill_tensors(output, start, buffer, workspace)
        for _, frame in _overlapping(output.plan.frames, start, end):
            _paste(frame.data, frame.offset - start, buffer)
        for _, field in _overlapping(output.plan.crc_fields, start, end):
            if (crc := output.wait_for_crc(field.placement, workspace)) is None:
                return
            _paste(crc.to_bytes(CRC_BYTES, "little"), field.offset - start, buffer)
        if output.sink.in_order and not output.wait_for_turn(start, workspace):
            return
        output.sink.write_pages(start, buffer.data)
        is_last = output.count_written(end - start)
        with self._lock:
            self._done_bytes += end - start
            if self._progress:
                self._progress(self._done_bytes, self._total_bytes)
        if is_last:
            output.sink.finish()

    def _fill_tensors(self, output: _Output, start: int, buffer: Array, workspace: Workspace) -> None:
        """Fill the window that begins at `start` with its tensors, and with zeros between them."""
        filled = 0
        for index, placement in _overlapping(output.plan.placements, start, start + len(buffer)):
            first = max(0, placement.offset - start)
            if filled < first:
                buffer[filled:first] = 0
            filled = min(len(buffer), placement.end - start)
            part, first_byte = buffer[first:filled], start + first - placement.offset
            self._fill(placement, first_byte, part, workspace)
            if output.plan.crc_fields:
                output.add_crc(index, first_byte, part)
        buffer[filled:] = 0

    def _fill(self, placement: Placement, first_byte: int, out: Array, workspace: Workspace) -> None:
        tensor = placement.tensor
        values, start = out.view(tensor.dtype.carrier), first_byte // tensor.dtype.itemsize
        if not tensor.read_as(tensor.dtype, start, values, workspace):
            self._judge_non_finite(placement, start, values)

    def _judge_non_finite(self, placement: Placement, start: int, values: Array) -> None:
        name, tensor = placement.name, placement.tensor
        if not self._allow_non_finite:
            floats = values if values.dtype.kind == "f" else to_float32(values, tensor.dtype)
            if not self._may_be_infinite(name) or np.isnan(floats).any():
                raise _non_finite_error(name, tensor, start + int(np.argmin(np.isfinite(floats))))
        self.non_finite.add(name)

    def _page_aligned_buffer(self) -> Array:
        if not hasattr(self._thread, "buffer"):
            memory = mmap.mmap(-1, stream.BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
            # Huge pages spare a thousand faults now, and as many pins in each direct write.
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._thread.buffer = np.frombuffer(memory, np.uint8)
        buffer: Array = self._thread.buffer
        return buffer


def _non_finite_error(name: str, tensor: LazyTensor, index: int) -> CkptError:
    source = tensor.base if isinstance(tensor, Cast) else tensor
    ledger = ReadLedger()
    raw = stream.peek(source, index, 1, ledger)
    # A flipped bit makes wild values too, and its cure is another.
    stream.verify(ledger)
    value = float((raw if raw.dtype.kind == "f" else to_float32(raw, source.dtype))[0])
    paths = sorted({file.path for file in ledger.files})
    path = paths[0] if len(paths) == 1 else None
    origin = f" in {path}" if path else f", computed from {listed(map(str, paths), 4)}," if paths else ""
    where = f"{name!r}{origin} holds {value:g} at element {index:,}"
    if np.isfinite(value):
        return CkptError(
            "overflow",
            f"{where}, which is too large for {tensor.dtype}.",
            (
                UseOption("Use {} or fp32.", "dtype", "bf16", otherwise="Write it in bf16 or fp32."),
                UseOption("{} writes it as infinity.", "allow_non_finite"),
            ),
            path,
        )
    return DamagedError(
        "non_finite",
        f"{where}: the training had probably diverged when this was saved.",
        ("Use an earlier checkpoint.", UseOption("{} writes the weights as they are.", "allow_non_finite")),
        path,
    )
