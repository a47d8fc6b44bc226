"""The one writer: lazy tensors to their places in output files, checked on the way."""

from __future__ import annotations

import mmap
import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from ckpttools.errors import CkptError, DamagedError
from ckpttools.storage.records import PiecewiseCrc, ReadLedger, Record
from ckpttools.storage.sink import SinkFile
from ckpttools.storage.source import SourceFile
from ckpttools.tensors import stream
from ckpttools.tensors.dtypes import UINT8, Array, all_finite, to_float32
from ckpttools.tensors.lazy import Cast, LazyTensor, Stored, Workspace
from ckpttools.tensors.stream import Progress

# Checks follow each read of this size, while it is still in the core's cache.
_CHECK_BYTES = 1 << 19


@dataclass(frozen=True, slots=True)
class Placement:
    name: str
    tensor: LazyTensor
    offset: int
    """In the file; a multiple of the element size."""

    @property
    def end(self) -> int:
        return self.offset + self.tensor.nbytes


@dataclass(frozen=True)
class FilePlan:
    """All that a format has to say about a file. Bytes in no placement and no frame are zero."""

    nbytes: int
    placements: Sequence[Placement]
    """In order of offset."""
    frames: Callable[[Sequence[int]], Iterable[tuple[int, bytes]]]
    """The (offset, bytes) around the tensors, given the CRC of each placement if `needs_crcs`."""
    needs_crcs: bool = False


def plan_copy(file: SourceFile) -> FilePlan:
    whole = Stored(Record(file, file.path.name, 0, file.size), UINT8, (file.size,))
    return FilePlan(file.size, [Placement(file.path.name, whole, 0)], lambda _: ())


def write_files(
    files: Mapping[Path, FilePlan],
    *,
    allow_non_finite: bool = False,
    may_be_infinite: Collection[str] = (),
    progress: Progress | None = None,
    ledger: ReadLedger | None = None,
) -> list[str]:
    """Write the files and sync them. Returns the names of the tensors that hold NaN or infinity, where allowed.

    Input CRCs are checked before this returns, unless the caller passes a ledger in order to verify it later.
    """
    reads = ledger or ReadLedger()
    writer = _Writer(sum(plan.nbytes for plan in files.values()), allow_non_finite, may_be_infinite, progress)
    outputs = [_Output(path, plan) for path, plan in files.items()]
    try:
        stream.run_tasks(_windows(outputs), writer.write_window, reads)
    finally:
        for output in outputs:
            output.sink.close()
    if ledger is None:
        stream.verify(reads)
    return sorted(writer.non_finite)


class _Output:
    def __init__(self, path: Path, plan: FilePlan) -> None:
        self.plan = plan
        self.sink = SinkFile(path, plan.nbytes)
        self.ends = [placement.end for placement in plan.placements]
        self.crcs = [PiecewiseCrc() for _ in plan.placements] if plan.needs_crcs else []
        self.unwritten_bytes = plan.nbytes

    def finish(self) -> None:
        crcs = [crc.whole(placed.tensor.nbytes) for crc, placed in zip(self.crcs, self.plan.placements, strict=False)]
        for offset, frame in self.plan.frames(crcs):
            self.sink.write(offset, frame)
        self.sink.finish()


def _windows(outputs: Sequence[_Output]) -> Iterator[tuple[_Output, int, int]]:
    """Fixed windows of each file, whatever tensors lie in them: one large tensor and many small ones cost alike."""
    for output in outputs:
        for start in range(0, output.plan.nbytes, stream.BLOCK_BYTES):
            yield output, start, min(start + stream.BLOCK_BYTES, output.plan.nbytes)


class _Writer:
    def __init__(
        self, total_bytes: int, allow_non_finite: bool, may_be_infinite: Collection[str], progress: Progress | None
    ) -> None:
        self.non_finite: set[str] = set()
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._allow_non_finite = allow_non_finite
        self._may_be_infinite = may_be_infinite
        self._progress = progress
        self._lock = threading.Lock()
        self._thread = threading.local()

    def write_window(self, window: tuple[_Output, int, int], workspace: Workspace) -> None:
        output, start, end = window
        buffer = self._page_aligned_buffer()[: end - start]
        placements = output.plan.placements
        filled = start
        for index in range(bisect_right(output.ends, start), len(placements)):
            placement = placements[index]
            if placement.offset >= end:
                break
            first = max(start, placement.offset)
            if filled < first:
                buffer[filled - start : first - start] = 0
            filled = min(end, output.ends[index])
            if first < filled:
                part = buffer[first - start : filled - start]
                crc = self._fill(placement, first - placement.offset, part, output.plan.needs_crcs, workspace)
                if output.plan.needs_crcs:
                    with self._lock:
                        output.crcs[index].add(first - placement.offset, filled - placement.offset, crc)
        buffer[filled - start :] = 0
        output.sink.write_pages(start, buffer.data)
        with self._lock:
            output.unwritten_bytes -= end - start
            is_last = not output.unwritten_bytes
            self._done_bytes += end - start
            if self._progress:
                self._progress(self._done_bytes, self._total_bytes)
        if is_last:
            output.finish()

    def _fill(self, placement: Placement, first_byte: int, out: Array, needs_crc: bool, workspace: Workspace) -> int:
        tensor, crc = placement.tensor, 0
        for done in range(0, len(out), _CHECK_BYTES):
            raw = out[done : done + _CHECK_BYTES]
            values = raw.view(tensor.dtype.carrier)
            start = (first_byte + done) // values.itemsize
            tensor.read_into(start, values, workspace)
            if not all_finite(values, tensor.dtype):
                self._judge_non_finite(placement, start, values)
            if needs_crc:
                crc = crc32(raw.data, crc)
        return crc

    def _judge_non_finite(self, placement: Placement, start: int, values: Array) -> None:
        name, tensor = placement.name, placement.tensor
        if not self._allow_non_finite:
            floats = values if values.dtype.kind == "f" else to_float32(values, tensor.dtype)
            if name not in self._may_be_infinite or np.isnan(floats).any():
                raise _non_finite_error(name, tensor, start + int(np.argmin(np.isfinite(floats))))
        self.non_finite.add(name)

    def _page_aligned_buffer(self) -> Array:
        if not hasattr(self._thread, "buffer"):
            self._thread.buffer = np.frombuffer(mmap.mmap(-1, stream.BLOCK_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
        buffer: Array = self._thread.buffer
        return buffer


def _non_finite_error(name: str, tensor: LazyTensor, index: int) -> CkptError:
    source = tensor.base if isinstance(tensor, Cast) else tensor
    ledger = ReadLedger()
    raw = stream.peek(source, index, 1, ledger)
    # A flipped bit makes wild values too, and its cure is another.
    stream.verify(ledger)
    value = float((raw if raw.dtype.kind == "f" else to_float32(raw, source.dtype))[0])
    path = min((file.path for file in ledger.files), default=None)
    where = f"{name!r}{f' in {path}' if path else ''} holds {value:g} at element {index:,}"
    if np.isfinite(value):
        return CkptError(
            "overflow",
            f"{where}, which is too large for {tensor.dtype}.",
            "Use `--dtype bf16` or `--dtype fp32`, or pass `--allow-non-finite` to write it as infinity.",
            path,
        )
    return DamagedError(
        "non_finite",
        f"{where}: the training had probably diverged when this was saved.",
        "Use an earlier checkpoint, or pass `--allow-non-finite` to write the weights as they are.",
        path,
    )
