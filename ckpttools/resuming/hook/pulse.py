"""A rank's signs of life, from which the supervisor tells a hang. A step only counts up; a thread does the rest."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from typing import Callable, Iterator

from .activity import Activity
from .distributed import rank_and_world_size, shared_store
from .own_loop import OwnLoop
from .settings import PULSES_FOLDER, STACKS_FOLDER

# Ignored by default, so it harms no process that it reaches by mistake.
STACK_SIGNAL = signal.SIGURG
_START, _STEP = "start-up", "step"
_START_STEPS = 3  # Compilers take more than one step to settle.
_TICK_SECONDS, _RANKS_PER_SECOND = 0.5, 200
_QUIET_TICKS = 2
_LONGEST_TICK_SECONDS = 60  # Beyond this, the job was suspended.
_LONGEST_SET_UP_SECONDS = 600  # Beyond this, it was loading or skipping data, which does not come again.
_PULSE_BYTES = 256


class Pulse:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._rank = 0
        self._pid: int | None = None
        self._thread: threading.Thread | None = None
        self._over = threading.Event()
        self._stacks: int | None = None
        self._loop: OwnLoop | None = None
        self._phase = _START
        self._beats = self._steps = self._life = 0
        self._in_update = False
        self._clock = self._step_began = 0.0
        self._longest: dict[str, float] = {}
        self._set_up_at: float | None = None
        self.tick_seconds = _TICK_SECONDS

    def note_set_up(self) -> None:
        """The first batch and the first forward pass come between this and `start`, and count as start-up."""
        self._set_up_at = time.monotonic()

    def start(self, on_tick: Callable[[], None], *, in_own_loop: bool) -> None:
        self._rank, world_size = rank_and_world_size()
        self._pid = os.getpid()
        self._phase, self._steps, self._step_began, self._longest = _START, 0, self._clock, {}
        if self._set_up_at is not None:
            self._step_began -= min(time.monotonic() - self._set_up_at, _LONGEST_SET_UP_SECONDS)
        self._over.clear()
        self.tick_seconds = max(_TICK_SECONDS, world_size / _RANKS_PER_SECOND)
        if in_own_loop and threading.current_thread() is threading.main_thread():
            self._loop = OwnLoop()
        with suppress(OSError):
            path = os.path.join(self._folder, STACKS_FOLDER, str(self._rank))
            self._stacks = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
            if signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL:
                faulthandler.register(STACK_SIGNAL, self._stacks)  # This needs no GIL.
        self._write()
        self._thread = threading.Thread(target=self._run, args=(on_tick,), name="ckpt", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Nothing from here on is a hang."""
        if self._thread is not None and self._pid == os.getpid():
            self._over.set()
            # A thread that is inside torch when the interpreter ends aborts the process.
            self._thread.join(self.tick_seconds + 5)
            self._write()
            self._thread = None

    def forget_steps(self) -> None:
        """Steps that were reported late, all at once, say nothing of how long one takes."""
        self._phase, self._steps, self._longest = _START, 0, {}

    def beat(self) -> None:
        self._beats += 1
        self._in_update = True

    def end_step(self) -> None:
        self._beats += 1
        self._steps += 1
        self._in_update = False
        if self._phase == _STEP or (self._phase == _START and self._steps >= _START_STEPS):
            self._learn(self._phase, self._step_began)
            self._step_began = self._clock
            if self._phase == _START:
                self._phase = _STEP
                self._learn(_STEP, self._clock)
                self._write()

    @contextmanager
    def phase(self, kind: str) -> Iterator[None]:
        outer, began, self._phase, self._in_update = self._phase, self._clock, kind, False
        self._write()  # Here, since the phase may never let the thread have the GIL.
        try:
            yield
        finally:
            self._learn(kind, began)
            self._step_began += self._clock - began if outer in (_START, _STEP) else 0
            self._phase = outer
            self._beats += 1
            self._write()

    def dump_stacks(self) -> None:
        if self._stacks is not None and not os.fstat(self._stacks).st_size:
            faulthandler.dump_traceback(self._stacks)
            os.fsync(self._stacks)

    @property
    def has_left_the_loop(self) -> bool:
        return self._loop is not None and self._loop.was_left()

    @property
    def script_ran_to_its_end(self) -> bool:
        return self._loop is not None and self._loop.script_ran_to_its_end()

    def _learn(self, kind: str, began: float) -> None:
        self._longest[kind] = max(self._longest.get(kind, 0), self._clock - began)

    def _usual_seconds(self) -> float | None:
        """The longest that the present phase has taken, or None if none of its kind has ended yet."""
        if self._over.is_set() or self._phase not in self._longest or self.has_left_the_loop:
            return None
        # A step may compile again, or start a loader again, as the first ones did.
        return max(self._longest[self._phase], self._longest.get(_START, 0) / 2)

    def _run(self, on_tick: Callable[[], None]) -> None:
        activity, beats, quiet_ticks, elsewhere, then = Activity(), 0, 0, 0, time.monotonic()
        while not self._over.wait(self.tick_seconds):
            now = time.monotonic()
            self._clock, then = self._clock + min(now - then, _LONGEST_TICK_SECONDS), now
            quiet_ticks, beats = quiet_ticks + 1 if beats == self._beats else 0, self._beats
            with suppress(Exception):  # Such as a store whose host has gone.
                on_tick()
            if quiet_ticks < _QUIET_TICKS:
                activity.rest()
                self._life += not quiet_ticks
            elif not self.has_left_the_loop:
                at_work = self._usual_seconds() is None or activity.is_at_work(in_update=self._in_update)
                # The rank that the others wait for may be under another node's supervisor.
                before = elsewhere
                with suppress(Exception):
                    elsewhere = shared_store().add("life", int(at_work))
                self._life += at_work or elsewhere != before
            self._write()
        activity.rest()

    def _write(self) -> None:
        """In place and at one size, which still works on a full disk."""
        if self._pid != os.getpid():
            return
        pulse = {"life": self._life + self._beats, "phase": self._phase[:40], "usual_seconds": self._usual_seconds()}
        with suppress(OSError):
            file = os.open(os.path.join(self._folder, PULSES_FOLDER, str(self._rank)), os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.write(file, json.dumps(pulse).ljust(_PULSE_BYTES).encode())
            finally:
                os.close(file)
