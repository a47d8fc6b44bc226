"""One output file on its way into a bucket. It stays invisible until it is published."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from queue import SimpleQueue

from ckpttools.storage.address import Url
from ckpttools.storage.background import Background, copy_bytes, transfer_buffer
from ckpttools.storage.store import completes_folder
from ckpttools.storage.stores.bucket.objects import Objects

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000
_BUDGET_BYTES = 80 << 20
# A file this short waits for the commit in memory, and then takes one request.
_SHORT_FILE_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_ABORT_SECONDS = 20
_PARTS_CONFIRMED_TOGETHER = 4


def part_bytes_of(nbytes: int) -> int:
    """Return a size of 8 MiB or more that divides the file but for a few bytes, or the file's own if it is short.

    obstore sends only full parts until an upload ends. So a file that waits for the commit keeps just those bytes.
    """
    return nbytes // max(1, min(_MOST_PARTS, nbytes // _PART_BYTES))


def waits_in_memory(name: str, nbytes: int) -> bool:
    return nbytes <= _SHORT_FILE_BYTES or completes_folder(name)[0]


class PartMemory:
    """The memory of all parts that are being filled or sent."""

    def __init__(self) -> None:
        self._used = 0
        self._freed = threading.Condition()

    def take(self, nbytes: int, check: Callable[[], None]) -> memoryview:
        """Wait for room, calling `check` meanwhile. The bytes count until obstore has let go of them."""
        with self._freed:
            while self._used + nbytes > max(_BUDGET_BYTES, 2 * nbytes):
                check()
                self._freed.wait(_POLL_SECONDS)
            self._used += nbytes
        part = transfer_buffer(nbytes)
        weakref.finalize(part, self._free, nbytes)
        return memoryview(part)

    def _free(self, nbytes: int) -> None:
        with self._freed:
            self._used -= nbytes
            self._freed.notify_all()


class Upload:
    """A sink. `finished` is called once all bytes are on their way, and may publish them.

    obstore tells of a failed part only when it next waits for room. So an upload that `is_confirmed` hands it several
    parts at a time and lets it wait for them all, which is slower, but ends with every part known to be stored.
    """

    in_order = True

    def __init__(
        self,
        objects: Objects,
        url: Url,
        nbytes: int,
        writer: str,
        memory: PartMemory,
        finished: Callable[[], None] | None,
        is_confirmed: bool,
    ) -> None:
        self._objects = objects
        self._url = url
        self._writer = writer
        self._memory = memory
        self._finished = finished
        self._is_confirmed = is_confirmed
        self._part_bytes = 0 if waits_in_memory(url.name, nbytes) else part_bytes_of(nbytes)
        self._unsent_parts = nbytes // self._part_bytes if self._part_bytes else 0
        self._buffer: memoryview | None = None
        self._filled = 0
        self._rest = bytearray()
        # None ends the upload, an exception aborts it, and an event is set when obstore gets that far.
        self._queue: SimpleQueue[memoryview | threading.Event | BaseException | None] = SimpleQueue()
        self._sending: Future[None] | None = None
        self._is_finished = False

    def write_pages(self, offset: int, data: memoryview) -> None:
        while len(data) and self._unsent_parts:
            self._require_alive()
            if self._buffer is None:
                together = _PARTS_CONFIRMED_TOGETHER if self._is_confirmed and self._part_bytes < 2 * _PART_BYTES else 1
                nbytes = min(together, self._unsent_parts) * self._part_bytes
                self._buffer, self._filled = self._memory.take(nbytes, self._require_alive), 0
            count = min(len(data), len(self._buffer) - self._filled)
            copy_bytes(data[:count], self._buffer, self._filled)
            data, self._filled = data[count:], self._filled + count
            if self._filled == len(self._buffer):
                self._queue.put(self._buffer)
                self._buffer, self._unsent_parts = None, self._unsent_parts - self._filled // self._part_bytes
                self._sending = self._sending or Background().submit(self._send)
        self._rest += data

    def finish(self) -> None:
        self._is_finished = True
        if self._is_confirmed and self._sending is not None:
            self._queue.put(memoryview(b""))
            self._queue.put(stored := threading.Event())
            while not stored.wait(_POLL_SECONDS):
                self._require_alive()
        if self._finished is not None:
            self._finished()

    def close(self) -> None:
        if not self._is_finished:
            self.abort()

    def publish(self) -> None:
        rest, self._rest = bytes(self._rest), bytearray()
        if self._sending is None:
            self._objects.put(self._url, rest, self._writer)
            return
        self._queue.put(memoryview(rest))
        self._queue.put(None)
        self._sending.result()

    def abort(self) -> None:
        """Have the parts deleted, unless the file is published."""
        self._buffer = None
        self._queue.put(CancelledError())
        if self._sending is not None:
            wait([self._sending], _ABORT_SECONDS)

    def _require_alive(self) -> None:
        if self._sending is not None and self._sending.done():
            self._sending.result()

    def _send(self) -> None:
        at_once = 1 if self._is_confirmed else max(2, _BUDGET_BYTES // self._part_bytes - 1)
        self._objects.put_parts(self._url, iter(self._next, None), self._part_bytes, self._writer, at_once=at_once)

    def _next(self) -> memoryview | None:
        while isinstance(item := self._queue.get(), threading.Event):
            item.set()
        if isinstance(item, BaseException):
            raise item
        return item
