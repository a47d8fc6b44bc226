"""Choosing one step at which all ranks save, with no collective in the steps before.

Any rank may ask. Each rank's thread then names the next step that its rank will end, and holds the rank there. The
latest of those steps is one that no rank has passed. If a rank does not answer, all go on without a save.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from .distributed import rank_and_world_size, shared_store

_NO_STEP = -1
_POLL_SECONDS = 0.02


class Agreement:
    def __init__(self) -> None:
        self.is_asked = False
        self._lock = threading.Lock()
        self._round = 0
        self._has_lost_store = False
        self._steps = 0
        self._save_at: int | None = None

    def is_due(self) -> bool:
        """From the main thread, at the end of each step."""
        with self._lock:
            self._steps += 1
            if self.is_asked and self._save_at is None and rank_and_world_size()[1] == 1:
                self._save_at = self._steps
            return self._steps == self._save_at

    def close(self) -> None:
        self.is_asked, self._save_at = False, None

    def negotiate(self, patience_seconds: float) -> None:
        """From the rank's thread, now and then."""
        store = shared_store()
        if store is None or self._save_at is not None or self._has_lost_store:
            return
        try:
            if not store.add(f"{self._round}/asked", int(self.is_asked)):
                return
        except RuntimeError:  # Its host has ended, and torch would print a warning at every try.
            self._has_lost_store = True
            return
        with self._lock:
            step = _NO_STEP
            with suppress(Exception):
                step = self._decide(store, self._steps + 1, time.monotonic() + patience_seconds)
            self._round += 1
            self._save_at = None if step == _NO_STEP else step

    def _decide(self, store: Any, mine: int, deadline: float) -> int:
        latest, joined, decision = (f"{self._round}/{name}" for name in ("latest", "joined", "decision"))
        step = int(store.compare_set(latest, "", str(mine)))
        while step < mine:
            step = int(store.compare_set(latest, str(step), str(mine)))
        missing = rank_and_world_size()[1] - store.add(joined, 1)
        while missing and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            missing = rank_and_world_size()[1] - store.add(joined, 0)
        step = _NO_STEP if missing else int(store.compare_set(latest, "", str(mine)))
        return int(store.compare_set(decision, "", str(step)))  # The first rank to decide does so for all.
