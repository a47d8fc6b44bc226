"""Telling a hang from the ranks' pulses, and keeping their stacks."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import UsageError
from ckpttools.resuming import slurm
from ckpttools.resuming.hook.pulse import STACK_SIGNAL
from ckpttools.resuming.hook_folder import HookFolder
from ckpttools.resuming.processes import Family, send, state_of

FLOOR_VARIABLE = "CKPT_HANG_SECONDS"
# The floor grows with the time trained, as does the chance of having met a stall that passes.
_LOWEST_FLOOR_SECONDS, _HIGHEST_FLOOR_SECONDS = 60, 1200
_TIMES_THE_LONGEST = 5
_LOOK_SECONDS = 1
_LONGEST_GAP_SECONDS = 3  # After a longer one, it is the supervisor that stood still.
_STACKS_SECONDS, _POLL_SECONDS = 6, 0.1


class HangWatch:
    def __init__(self, hook: HookFolder) -> None:
        self._hook = hook
        self._floor = _floor_from_environment()
        self._looked_at = time.monotonic()
        self._signs: object = None
        self._trained_seconds = self._quiet_seconds = 0.0

    def look(self, last_step: int | None) -> str | None:
        """Call often. Says what is wrong, once no rank has shown life for longer than the limit."""
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS or self._floor == 0:
            return None
        seconds, self._looked_at = min(now - self._looked_at, _LONGEST_GAP_SECONDS), now
        pulses = self._hook.pulses()
        usual = [pulse.usual_seconds for pulse in pulses if pulse.usual_seconds is not None]
        signs, self._signs = self._signs, (last_step, pulses)
        if signs != self._signs or not pulses or len(usual) < len(pulses) or self._is_not_running():
            self._trained_seconds += seconds if usual else 0
            self._quiet_seconds = 0
            return None
        self._quiet_seconds += seconds
        floor = self._floor or min(max(_LOWEST_FLOOR_SECONDS, self._trained_seconds), _HIGHEST_FLOOR_SECONDS)
        if self._quiet_seconds < max(floor, _TIMES_THE_LONGEST * max(usual)):
            return None
        quiet, self._quiet_seconds = self._quiet_seconds, 0
        # Ranks that cannot write are silent too, and a file system that stalled has just held us up as well.
        if not self._hook.is_writable() or time.monotonic() - now > _LONGEST_GAP_SECONDS:
            return None
        phases = " or ".join(sorted({pulse.phase for pulse in pulses}))
        return f"no rank showed life for {quiet:.0f} s (phase: {phases})"

    def _is_not_running(self) -> bool:
        """The ranks here are suspended or gone, or one is under a debugger."""
        states = {state_of(pid) for pid in self._hook.local_rank_pids()}
        return "t" in states or (bool(states) and states <= {"T", "Z", ""})


def _floor_from_environment() -> float | None:
    text = os.environ.get(FLOOR_VARIABLE)
    if not text:
        return None
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UsageError(f"{FLOOR_VARIABLE} is {text!r}.", "Give a number of seconds, or 0 to look for no hangs.")


def keep_stacks(hook: HookFolder, family: Family, folders: Collection[Path]) -> Path | None:
    """Write each rank's Python stacks to one file, in the first of `folders` that takes it."""
    members, ranks = family.members(), hook.ranks()
    local = hook.local_rank_pids() & members.keys()
    send(STACK_SIGNAL, local)
    if len(local) < len(ranks):
        slurm.signal_steps(STACK_SIGNAL, members)
    hook.order("stacks")
    deadline = time.monotonic() + _STACKS_SECONDS
    while not all(map(hook.stacks_of, ranks)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    time.sleep(_POLL_SECONDS)  # The last one may be half written.
    text = "".join(f"=== rank {rank} ===\n{hook.stacks_of(rank) or 'It did not answer.'}\n" for rank in sorted(ranks))
    for folder in folders:
        path = folder / f"hang-{time.strftime('%Y%m%d-%H%M%S')}-{os.uname().nodename}-{os.getpid()}.txt"
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
            return path
    return None
