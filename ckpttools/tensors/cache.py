"""Values that the threads of one run share, such as a packed factor or a slab of a transposed matrix."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

Value = TypeVar("Value")

# Room for two slabs and some factors.
_BUDGET_BYTES = 136 << 20
# One for each file in flight, and a few for the tensors that come next.
_MOST_ENTRIES = 12


@dataclass(slots=True)
class _Entry:
    nbytes: int
    value: Any = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class SharedCache:
    """Keeps the most recently used values within a budget. A value above the budget is kept alone."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable, nbytes: int, make: Callable[[], Value]) -> Value:
        """Return the value for `key`. One thread makes it, while any others that want it wait."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                self._nbytes += nbytes
                while self._entries and (self._nbytes > _BUDGET_BYTES or len(self._entries) >= _MOST_ENTRIES):
                    self._nbytes -= self._entries.popitem(last=False)[1].nbytes
                entry = self._entries[key] = _Entry(nbytes)
            self._entries.move_to_end(key)
        with entry.lock:
            if entry.value is None:
                entry.value = make()
            return cast(Value, entry.value)
