"""Holding signals for the training while it runs."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# A scheduler's notice that time is nearly up, which scripts answer with a save.
NOTICES = (signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def collecting_signals() -> Iterator[list[int]]:
    """The list grows as signals arrive. One that is ignored, as under nohup, stays ignored."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (*STOPPING, *NOTICES) if in_main_thread}
    before = {number: handler for number, handler in before.items() if handler not in (signal.SIG_IGN, None)}
    for number in before:
        signal.signal(number, lambda arrived, _: received.append(arrived))
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
