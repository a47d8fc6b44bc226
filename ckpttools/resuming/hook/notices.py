"""SIGTERM and SIGUSR1 in a rank: the script's own handler runs once, and the ranks save before they go."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from typing import Any, Callable

from .agreement import Agreement
from .distributed import distributed
from .orders import last_order

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_ECHO_SECONDS = 5  # One notice may come from the scheduler, from the launcher and from ckpt.
_WAIT_TO_BE_STOPPED_SECONDS = 3


class Notices:
    def __init__(self, folder: str, emit: Callable[..., None]) -> None:
        self._folder = folder
        self._emit = emit
        self.agreement = Agreement()
        self.saves = 0
        self.script_was_told = False
        self.is_ending = False
        """SIGTERM came, and alone the process would be gone by now."""
        self._exit: SystemExit | None = None
        self._heard_at: dict[int, float] = {}
        self._ours: dict[int, Any] = {}
        self._scripts: dict[int, Any] = {}
        # A forked pool is ended with SIGTERM.
        os.register_at_fork(after_in_child=self._give_back)

    @property
    def is_listening(self) -> bool:
        return bool(self._ours)

    def listen(self) -> None:
        """At each step, since a script may set a handler at any time."""
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if handler is self._ours.get(number) or handler in (signal.SIG_IGN, None):
                continue
            if threading.current_thread() is threading.main_thread():
                # A script that puts back the handler it found puts back one of ours.
                self._scripts[number] = getattr(handler, "script_handler", handler)
                self._ours[number] = self._handler(self._scripts[number])
                signal.signal(number, self._ours[number])

    def stop_listening(self) -> None:
        """No step is left to save at."""
        if threading.current_thread() is threading.main_thread():
            self._give_back()
            self._end()

    def pass_on(self, number: int) -> None:
        """From the rank's thread: ckpt got this signal. SIGUSR1 is never let kill a rank."""
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_DFL:
            os.kill(os.getpid(), number)
        else:
            self.agreement.is_asked = True

    def end_without_a_step(self) -> None:
        """From the rank's thread, as the main one may be in a call that never returns. A script's handler is let be."""
        if self.is_ending or self._scripts.get(signal.SIGTERM) == signal.SIG_DFL:
            os._exit(128 + signal.SIGTERM)

    def after_save(self) -> None:
        """On every rank, at the agreed step."""
        if distributed():
            distributed().barrier()  # A launcher kills the rest once one rank has gone.
        self.agreement.close()
        self._emit("notice_answered", waits=self.is_ending and self._exit is None)
        if self.is_ending and self._exit is None:
            time.sleep(_WAIT_TO_BE_STOPPED_SECONDS)  # So that a wrapper does not go on to its next line.
        self._end()

    def _end(self) -> None:
        if self._exit is not None:
            put_off, self._exit, self.is_ending = self._exit, None, False
            raise put_off
        if self.is_ending:
            _die()

    def _give_back(self) -> None:
        ours, self._ours = self._ours, {}
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, self._scripts[number])
        self._scripts = {}

    def _handler(self, script_handler: Any) -> Any:
        def handle(number: int, frame: Any) -> None:
            is_fatal = number == signal.SIGTERM and not callable(script_handler)
            is_current = signal.getsignal(number) is handle
            is_echo = time.monotonic() - self._heard_at.get(number, -math.inf) < _ECHO_SECONDS
            if not self.is_listening or last_order(self._folder, "stop") is not None:
                if is_fatal and is_current:
                    _die()
                if callable(script_handler) and not (is_echo and is_current):
                    script_handler(number, frame)
            elif not is_current:  # A newer handler of the script's calls the one that it found.
                if callable(script_handler):
                    script_handler(number, frame)
            elif not is_echo:
                self._heard_at[number] = time.monotonic()
                self._emit("notice", number=number, is_handled=callable(script_handler))
                self.is_ending = self.is_ending or is_fatal
                self.agreement.is_asked = True
                if callable(script_handler):
                    self._tell_script(script_handler, number, frame)

        handle.script_handler = script_handler  # type: ignore[attr-defined]
        return handle

    def _tell_script(self, handler: Any, number: int, frame: Any) -> None:
        """A handler that only exits has its exit put off until after the save."""
        self.script_was_told = True
        before = (self.saves, distributed())
        try:
            handler(number, frame)
        except SystemExit as leaving:
            if before != (self.saves, distributed()):
                raise
            self._exit, self.is_ending = leaving, True
        finally:
            self._heard_at[number] = time.monotonic()


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
