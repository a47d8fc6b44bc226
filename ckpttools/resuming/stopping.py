"""Ending a launch: after SIGTERM the ranks first get to save, and the launcher hears of it only then."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

from ckpttools.resuming import slurm
from ckpttools.resuming.hook_folder import HookFolder
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.processes import Family, catches, name_of, send

_POLL_SECONDS = 0.1
_LAUNCHER_SECONDS = 3  # For a launcher to end by itself, once its ranks have.
_SHELLS = ("bash", "sh", "dash", "zsh")


@dataclass
class Stopping:
    """All waits share one grace, which ends at `deadline` or when the user is `impatient`."""

    process: subprocess.Popen[bytes]
    family: Family
    hook: HookFolder
    deadline: float
    impatient: Callable[[], bool]

    def let_ranks_save(self, seen: Observed, read_events: Callable[[], None]) -> None:
        if seen.unwatched or not seen.training_ranks or not self.hook.order(f"signal {signal.SIGTERM.value}"):
            return
        self._end_wrappers()
        local = self.hook.local_rank_pids() & self.family.members().keys()

        def is_over() -> bool:
            read_events()
            members = self.family.members()
            has_all_here = len(local) >= len(seen.ranks)
            return seen.has_saved_to_leave or not (local & members.keys() if has_all_here else members)

        self._wait_until(is_over)
        if not seen.has_saved_to_leave:
            limit = time.monotonic() + _LAUNCHER_SECONDS
            self._wait_until(lambda: self.process.poll() is not None or time.monotonic() > limit)

    def stop(self, number: int) -> None:
        if number == signal.SIGTERM:
            self.hook.order("stop")
            if slurm.signal_steps(number, self.family.members()):
                self._end_wrappers()
                self._wait_until(lambda: not self._sruns())
        if (sruns := self._sruns()) and self._is_late():
            # Killed outright, srun would leave its tasks running on the other nodes.
            send(signal.SIGTERM, sruns)
            self.deadline, self.impatient = time.monotonic() + _LAUNCHER_SECONDS, lambda: False
        self.family.stop(number, self.deadline - time.monotonic(), self.impatient)

    def _sruns(self) -> list[int]:
        return [pid for pid in self.family.members() if name_of(pid) == "srun"]

    def _end_wrappers(self) -> None:
        """So that none goes on to publish a model that is not finished. One with a trap hears of it after the ranks."""
        group = [pid for pid, group in self.family.members().items() if group == self.family.leader]
        send(signal.SIGTERM, [pid for pid in group if name_of(pid) in _SHELLS and not catches(pid, signal.SIGTERM)])

    def _is_late(self) -> bool:
        return time.monotonic() >= self.deadline or self.impatient()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition() and not self._is_late():
            time.sleep(_POLL_SECONDS)
