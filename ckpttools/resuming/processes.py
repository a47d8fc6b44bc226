"""Finding and stopping every process of one launch.

torchrun starts each rank in a session of its own, so a process group is not enough: members are also found by
descent and by a variable in their environment. Run as a script, this file guards a launch against its supervisor
being killed outright, so it imports only the standard library.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

LAUNCH_VARIABLE = "CKPT_LAUNCH"
_POLL_SECONDS = 0.05
_GUARD_GRACE_SECONDS = 5
_KILL_SECONDS = 30


def read_proc(pid: int, name: str) -> bytes:
    """Empty if the process is gone or is another user's."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def name_of(pid: int) -> str:
    return os.fsdecode(read_proc(pid, "comm")).strip()


def state_of(pid: int) -> str:
    """The kernel's letter, such as T for a stopped process. Empty if it is gone."""
    return read_proc(pid, "stat").rpartition(b")")[2].lstrip()[:1].decode()


def catches(pid: int, number: int) -> bool:
    mask = read_proc(pid, "status").partition(b"SigCgt:")[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


class Family:
    """The processes of one launch. `leader` heads a session of its own, and `token` is in its environment."""

    def __init__(self, leader: int, token: str) -> None:
        self.leader = leader
        self._mark = f"{LAUNCH_VARIABLE}={token}\0".encode()
        # By pid and start time, so that a pid that is used again is not taken for a member.
        self._is_member: dict[tuple[int, bytes], bool] = {}

    def members(self) -> dict[int, int]:
        """Each living member's process group. Without /proc, the leader's group stands for all."""
        if not os.path.exists("/proc/self/stat"):
            with suppress(OSError):
                os.killpg(self.leader, 0)
                return {-self.leader: self.leader}
            return {}
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        rows = [(pid, fields) for pid in pids if (fields := read_proc(pid, "stat").rpartition(b")")[2].split())]
        found: dict[int, int] = {}
        known, self._is_member = self._is_member, {}
        for pid, fields in sorted(rows, key=lambda row: (int(row[1][19]), row[0])):  # Parents come first.
            state, parent, group, session, started = fields[0], *map(int, fields[1:4]), fields[19]
            is_member = known.get((pid, started))
            if is_member is None:
                is_member = session == self.leader or parent in found or self._mark in read_proc(pid, "environ")
            self._is_member[pid, started] = is_member
            if is_member and state != b"Z":
                found[pid] = int(group)
        return found

    def stop(self, number: int, grace_seconds: float, impatient: Callable[[], bool] = lambda: False) -> None:
        """Signal the launcher's group, then whoever it did not pass the signal to, and at last kill what is left."""
        signalled: set[int] = set()
        deadline = time.monotonic() + grace_seconds
        while (members := self.members()) and time.monotonic() < deadline and not impatient():
            group = {pid for pid, group in members.items() if group == self.leader}
            if group and signalled:  # What the launcher starts now is its clean-up, such as ssh to other nodes.
                time.sleep(_POLL_SECONDS)
                continue
            send(number, (group or members.keys()) - signalled)
            signalled |= group or members.keys()
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _KILL_SECONDS  # A process stuck in a driver cannot be killed at all.
        while (members := self.members()) and time.monotonic() < deadline:
            send(signal.SIGKILL, members)
            time.sleep(_POLL_SECONDS)


def send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


if __name__ == "__main__":
    # The supervisor holds the other end of stdin, and writes to it only when the launch is over.
    if not sys.stdin.read():
        Family(int(sys.argv[1]), sys.argv[2]).stop(signal.SIGTERM, _GUARD_GRACE_SECONDS)
