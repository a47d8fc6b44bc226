"""Running one launch to its end, and saying how it ended."""

from __future__ import annotations

import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import CkptError, NotFoundError
from ckpttools.fixes import command
from ckpttools.resuming import processes
from ckpttools.resuming.choose import saved_in
from ckpttools.resuming.hook_folder import HookFolder
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.processes import LAUNCH_VARIABLE, Family, send
from ckpttools.resuming.signals import NOTICES, STOPPING, collecting_signals
from ckpttools.wording import listed

_POLL_SECONDS = 0.25
_SCAN_SECONDS_BEFORE_TRAINING, _SCAN_SECONDS = 0.25, 5
_CRASH_SECONDS = 15
_LINGER_SECONDS = 2  # Helpers such as multiprocessing's tracker end just after their parent.
_CHECK_IN_SECONDS = 120  # A network file system can take a minute to show another node's file.
_KEEP_THE_HOOK = (
    "The hook travels in PYTHONPATH. A wrapper must extend that variable (`PYTHONPATH=mine:$PYTHONPATH`), "
    "a container or another node must see it and the run folder, and Python must run without -I, -E and -S."
)


@dataclass(frozen=True)
class Ending:
    """`outcome` is finished, handed_over, interrupted, crashed, out_of_memory, or the kind of a `Death`."""

    outcome: str
    detail: str
    exit_status: int


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    cwd: Path
    hook: HookFolder
    grace_seconds: float
    stdout: int | None
    is_called_off: Callable[[], bool] = lambda: False
    """Polled. Once it is true, the launch is stopped without a save and ends as `called_off`."""
    is_one_node_of_many: bool = False
    """Other nodes have supervisors and hook folders of their own, so ranks that do not check in here are no fault."""


def supervise(launch: Launch, seen: Observed) -> Ending:
    """No process of the launch outlives this call. Raises if the training was not the one that was asked for."""
    oom_kills = _oom_kills()
    with collecting_signals() as received, _started(launch) as (process, family):
        stopped = _wait(launch, seen, process, family, received)
        number = next((number for number in received if number in STOPPING), None)
        already = len(received)
        family.stop(number or signal.SIGTERM, launch.grace_seconds, lambda: len(received) > already)
        status = process.wait()
    _read_events(launch, seen)
    number = next((number for number in received if number in STOPPING), None)
    if number is not None:
        return Ending("interrupted", f"stopped by {signal.Signals(number).name}", 128 + number)
    status = 128 - status if status < 0 else status
    _require_hook_took_part(launch, seen, status)
    if not stopped and status and seen.error is None and _oom_kills() > oom_kills:
        return Ending("out_of_memory", "the kernel killed a process for lack of memory", status)
    return _ending(seen, status)


@contextmanager
def _started(launch: Launch) -> Iterator[tuple[subprocess.Popen[bytes], Family]]:
    token = secrets.token_hex(8)
    environment = launch.hook.environment() | {LAUNCH_VARIABLE: token, "PWD": str(launch.cwd)}
    sys.stdout.flush()
    try:
        process = subprocess.Popen(
            launch.command, cwd=launch.cwd, env=environment, stdout=launch.stdout, start_new_session=True
        )
    except OSError as error:
        message = f"{launch.command[0]!r} could not be started: {error.strerror}."
        raise NotFoundError("no_program", message, "For a script, name its interpreter: `bash train.sh`.") from error
    family = Family(process.pid, token)
    try:
        guard_command = [sys.executable, "-I", "-S", processes.__file__, str(process.pid), token]
        with subprocess.Popen(
            guard_command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        ) as guard:
            yield process, family
            guard.communicate(b"over")
    finally:
        family.stop(signal.SIGKILL, 0)
        process.wait()


def _wait(
    launch: Launch, seen: Observed, process: subprocess.Popen[bytes], family: Family, received: list[int]
) -> bool:
    """Returns when the launch has ended (False) or has to be stopped (True)."""
    settings = launch.hook.settings
    needs_hook = settings.auto or settings.checkpoint is not None
    saves_at_start = _saves(launch)
    next_scan, told_of_death, all_checked_in = 0.0, False, False
    while True:
        exited = process.poll() is not None
        _read_events(launch, seen)
        now = time.monotonic()
        while notice := next((number for number in received if number in NOTICES), None):
            received.remove(notice)
            # Not to the launcher, which would die of it.
            send(notice, launch.hook.local_rank_pids() & family.members().keys() or [process.pid])
        # A wrapper may leave its ranks running in the background.
        if exited and (process.returncode or not launch.hook.local_rank_pids() & family.members().keys()):
            if process.returncode == 0 and seen.training_since is None:
                _warn_of_background(family, seen)
            return False
        hangs_after_crash = settings.auto and seen.crashed_at is not None and now - seen.crashed_at > _CRASH_SECONDS
        if received or seen.refusal or seen.hand_over or hangs_after_crash or (seen.death and settings.auto):
            return True
        if seen.death and not told_of_death:
            told_of_death = True
            seen.warn(f"The training is dying: {seen.death.message}. `--auto` would stop it and roll it back.")
        if now >= next_scan:
            members = family.members()
            next_scan = now + (_SCAN_SECONDS if seen.precision else _SCAN_SECONDS_BEFORE_TRAINING)
            if needs_hook and seen.precision is None:
                seen.refusal = _hook_is_missing(launch, list(members), saves_at_start)
            elif needs_hook and not all_checked_in and now - (seen.training_since or now) > _CHECK_IN_SECONDS:
                seen.refusal, all_checked_in = _ranks_without_hook(launch, seen), True
        time.sleep(_POLL_SECONDS)


def _warn_of_background(family: Family, seen: Observed) -> None:
    """What is left may be the training itself, still importing, or a server that would never end."""
    deadline = time.monotonic() + _LINGER_SECONDS
    while (left := family.members()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if left:
        words = os.fsdecode(processes.read_proc(next(iter(left)), "cmdline")).rstrip("\0").split("\0")
        seen.warn(
            f"The command ended before any training was seen, and {command(*words)} was still running, so ckpt "
            "stopped it. A script that starts the training with `&` must end in `wait`."
        )


def _read_events(launch: Launch, seen: Observed) -> None:
    for event in launch.hook.new_events():
        seen.take(event)


def _saves(launch: Launch) -> set[Path]:
    settings = launch.hook.settings
    found: set[Path] = set()
    for run in filter(None, (settings.run, *settings.earlier_runs)):
        with suppress(CkptError):  # A failing mount is no reason for the guard to stop a training.
            found.update(saved_in(Path(run)))
    return found


def _hook_is_missing(launch: Launch, pids: list[int], saves_at_start: set[Path]) -> CkptError | None:
    """Found early, since a script without the hook starts from scratch and saves over what it finds."""
    if any(map(launch.hook.is_missing_from, pids)):
        message = "A Python process of the launch imported torch without ckpt's hook, so the launch was stopped."
        return CkptError("hook_not_loaded", message, _KEEP_THE_HOOK)
    if (unannounced := _saves(launch) - saves_at_start) and not launch.hook.has_events():
        message = f"{min(unannounced)} was saved by a training that ckpt's hook is not part of."
        return CkptError("hook_not_loaded", message, f"If the old run is still going, stop it first. {_KEEP_THE_HOOK}")
    return None


def _ranks_without_hook(launch: Launch, seen: Observed) -> CkptError | None:
    if missing := set(range(seen.world_size or 0)) - launch.hook.ranks():
        message = f"ckpt's hook did not load on rank {listed(sorted(missing))}, so the ranks did not train alike."
        return CkptError("hook_not_loaded", message, _KEEP_THE_HOOK)
    return None


def _require_hook_took_part(launch: Launch, seen: Observed, status: int) -> None:
    settings = launch.hook.settings
    if seen.refusal is not None:
        raise seen.refusal
    if status or seen.error:
        return
    if settings.checkpoint is None and not settings.auto:
        return
    if seen.precision is None:
        goal = f"resumed from step {settings.step}" if settings.checkpoint else "trained under ckpt's watch"
        fix = f"Check that it trains with Trainer, Accelerate or DeepSpeed. {_KEEP_THE_HOOK}"
        raise CkptError("hook_not_loaded", f"The command ended, and nothing in it {goal}.", fix)
    if seen.training_since is not None and (failure := _ranks_without_hook(launch, seen)):
        raise failure


def _ending(seen: Observed, status: int) -> Ending:
    failed = bool(status) or seen.crashed_at is not None
    overflowed = failed and "loss scale" in (seen.error or "").lower()
    seen.death = seen.death or seen.watch.at_the_end(overflowed=overflowed)
    if seen.death:
        return Ending(seen.death.kind, seen.death.message, status)
    if seen.hand_over:
        return Ending("handed_over", f"saved {seen.hand_over.name} to go on in the script's own precision", 0)
    if seen.out_of_memory and (failed or seen.last_step is None):
        return Ending("out_of_memory", f"ran out of memory ({seen.error})", status)
    if failed:
        cause = f"crashed ({seen.error})" if seen.error else "failed"
        return Ending("crashed", f"{cause}, with exit status {status}", status)
    return Ending("finished", "finished" if seen.last_step is None else f"finished at step {seen.last_step}", 0)


def _oom_kills() -> int:
    """How many processes the kernel has killed for memory: in this job's control group, or else on the machine."""
    group = os.fsdecode(processes.read_proc(os.getpid(), "cgroup")).rpartition("::")[2].strip()
    for path in (Path(f"/sys/fs/cgroup{group}/memory.events"), Path("/proc/vmstat")):
        with suppress(OSError, KeyError, ValueError):
            return int(dict(line.split() for line in path.read_text().splitlines())["oom_kill"])
    return 0
