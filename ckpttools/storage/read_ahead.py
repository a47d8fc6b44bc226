"""Fetching what the coming tasks will read of remote files, joined into few requests and within a budget.

Each task announces its spans. An announcement is only a hint: what it lacks is fetched when it is read.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from ckpttools.storage.background import Background
from ckpttools.storage.remote import Piece, RemoteFile, is_any_open
from ckpttools.storage.source import SourceFile

Task = TypeVar("Task")

Span = tuple[SourceFile, int, int]
"""A file, an offset and a number of bytes."""

# A batch grows with the number of its files, so that the requests to each of many ranks stay worth making.
_SMALLEST_BATCH_BYTES = 16 << 20
_LARGEST_BATCH_BYTES = 48 << 20
_BATCH_BYTES_PER_FILE = 1 << 19
_MOST_BATCH_TASKS = 1024
_BUDGET_BYTES = 96 << 20
_MOST_BATCHES = 8
_LONGEST_PIECE_BYTES = 4 << 20
# Fetching a gap this short costs less than another request.
_SHORT_GAP_BYTES = 1 << 14


@dataclass(eq=False)
class Batch:
    """Consecutive tasks. Their pieces are requested together, and dropped once all of them are done."""

    unfinished: int = 0
    nbytes: int = 0
    pieces: dict[RemoteFile, list[Piece]] = field(default_factory=dict)


class ReadAhead(Generic[Task]):
    """Hands out tasks in order, one caller at a time. Call `done` after each, and `close` at the end."""

    def __init__(self, tasks: Iterable[Task], spans_of: Callable[[Task], Iterable[Span]]) -> None:
        self._tasks = iter(tasks)
        self._spans_of = spans_of
        self._ready: deque[tuple[Task, Batch]] = deque()
        self._live: set[Batch] = set()
        self._is_closed = self._is_exhausted = False
        self._changed = threading.Condition()
        self._background = Background()

    def __iter__(self) -> Iterator[tuple[Task, Batch]]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._is_closed or self._has_room())
            while not (self._is_closed or self._is_exhausted) and self._has_room():
                self._request_batch()
            if self._is_closed or not self._ready:
                return
            yield self._ready.popleft()

    def done(self, batch: Batch) -> None:
        with self._changed:
            batch.unfinished -= 1
            if not batch.unfinished and batch in self._live:
                self._drop(batch)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for batch in list(self._live):
                self._drop(batch)
            self._changed.notify_all()

    def abandon(self) -> None:
        """Close, and make the tasks fail that still wait for their pieces."""
        with self._changed:
            for pieces in (pieces for batch in self._live for pieces in batch.pieces.values()):
                for piece in pieces:
                    piece.abandon(CancelledError())
            self.close()

    def _has_room(self) -> bool:
        with self._changed:
            return len(self._live) < _MOST_BATCHES and sum(batch.nbytes for batch in self._live) < _BUDGET_BYTES

    def _request_batch(self) -> None:
        batch, ranges = Batch(), defaultdict(list)
        for task in self._tasks:
            self._ready.append((task, batch))
            batch.unfinished += 1
            for section, offset, nbytes in self._spans_of(task):
                if isinstance(file := section.whole, RemoteFile):
                    start = section.start + offset
                    ranges[file].append((max(0, start), min(file.size, start + nbytes)))
                    batch.nbytes += nbytes
            wanted = max(_SMALLEST_BATCH_BYTES, min(_LARGEST_BATCH_BYTES, len(ranges) * _BATCH_BYTES_PER_FILE))
            if batch.nbytes >= wanted or batch.unfinished == _MOST_BATCH_TASKS:
                break
        else:
            self._is_exhausted = True
        batch.pieces = {
            file: [Piece(*joined) for joined in join_ranges(own) if not file.is_at_hand(*joined)]
            for file, own in ranges.items()
        }
        batch.nbytes = sum(piece.end - piece.start for pieces in batch.pieces.values() for piece in pieces)
        with self._changed:
            if self._is_closed or not batch.unfinished:
                return
            self._live.add(batch)
            for file, pieces in batch.pieces.items():
                file.pieces[batch] = pieces
                for piece in pieces:
                    self._background.submit(partial(piece.fetch, file))

    def _drop(self, batch: Batch) -> None:
        self._live.remove(batch)
        for file in batch.pieces:
            del file.pieces[batch]
        batch.pieces = {}


def join_ranges(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield ranges, in order and apart, that cover the given ones. Near ones are joined, and long ones cut evenly."""
    runs: list[list[int]] = []
    for start, end in sorted(bounds for bounds in ranges if bounds[0] < bounds[1]):
        if runs and start - runs[-1][1] <= _SHORT_GAP_BYTES:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    for start, end in runs:
        step = -(-(end - start) // -(-(end - start) // _LONGEST_PIECE_BYTES))
        yield from ((at, min(at + step, end)) for at in range(start, end, step))


def reading_ahead(tasks: Iterable[Task], spans_of: Callable[[Task], Iterable[Span]]) -> Iterator[Task]:
    """Yield the tasks to one thread, while the spans of the later ones are fetched."""
    if not is_any_open():
        yield from tasks
        return
    with closing(ReadAhead(tasks, spans_of)) as ahead:
        for task, batch in ahead:
            yield task
            ahead.done(batch)
