"""Running one launch to its end, and saying how it ended."""

from __future__ import annotations

import os
import secrets
import shutil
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
from ckpttools.resuming.hangs import HangWatch, keep_stacks
from ckpttools.resuming.hook.settings import GRACE_VARIABLE, Settings
from ckpttools.resuming.hook_folder import HookFolder
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.processes import LAUNCH_VARIABLE, Family, send
from ckpttools.resuming.record import OWN_FOLDER
from ckpttools.resuming.signals import NOTICES, STOPPING, collecting_signals
from ckpttools.resuming.stopping import Stopping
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
    """`outcome` is finished, handed_over, interrupted, called_off, hung, crashed, out_of_memory, or a `Death`'s."""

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
    oom_kills, hangs = _oom_kills(), HangWatch(launch.hook)
    with collecting_signals() as received, _started(launch) as (process, family):
        stopped = _wait(launch, seen, process, family, received, hangs)
        number = next((number for number in received if number in STOPPING), None)
        own_status = _stop(launch, seen, process, family, received, number)
        status = process.wait()
    _read_events(launch, seen)
    number = next((number for number in received if number in STOPPING), None)
    if number is not None:
        # Status 0 would tell a scheduler that the training is done.
        own_status = own_status if number == signal.SIGTERM and not seen.has_saved_to_leave else None
        return Ending("interrupted", f"stopped by {signal.Signals(number).name}", _as_shell(own_status or -number))
    if isinstance(stopped, Ending):
        return stopped
    ending = _ending_of_exit(launch, seen, _as_shell(status), was_stopped=stopped, oom_kills=oom_kills)
    if ending.outcome == "finished" or seen.unwatched or (seen.reached_last_step and not seen.death):
        for path in seen.spared:
            shutil.rmtree(path, ignore_errors=True)
    return ending


def _stop(
    launch: Launch,
    seen: Observed,
    process: subprocess.Popen[bytes],
    family: Family,
    received: list[int],
    number: int | None,
) -> int | None:
    """Returns the command's status if it ended by itself."""

    def signals() -> int:
        return sum(number in STOPPING for number in received)

    already = signals()
    stopping = Stopping(
        process, family, launch.hook, time.monotonic() + launch.grace_seconds, lambda: signals() > already
    )
    # A scheduler's signal may have killed a launcher or a wrapper, and left its ranks saving.
    has_lost_launcher = _as_shell(process.poll() or 0) - 128 in (signal.SIGTERM, signal.SIGUSR1)
    if number == signal.SIGTERM or (has_lost_launcher and launch.hook.local_rank_pids() & family.members().keys()):
        stopping.let_ranks_save(seen, lambda: _read_events(launch, seen))
    own_status = process.poll()
    stopping.stop(number or signal.SIGTERM)
    return own_status


def _as_shell(status: int) -> int:
    return 128 - status if status < 0 else status


def _ending_of_exit(launch: Launch, seen: Observed, status: int, *, was_stopped: bool, oom_kills: int) -> Ending:
    if seen.refusal is not None:
        raise seen.refusal
    notice = seen.notice(sees_all_ranks=not launch.is_one_node_of_many)
    if notice and seen.has_saved_to_leave:
        return Ending("interrupted", "stopped by SIGTERM", 128 + signal.SIGTERM)
    if notice and not was_stopped and (status or not seen.reached_last_step):
        return Ending("interrupted", f"ended after {signal.Signals(notice).name}, with exit status {status}", status)
    _require_hook_took_part(launch, seen, status)
    if seen.unwatched:
        return (
            Ending("crashed", f"failed, with exit status {status}", status)
            if status
            else Ending("finished", "finished", 0)
        )
    if not was_stopped and status and seen.error is None and _oom_kills() > oom_kills:
        return Ending("out_of_memory", "the kernel killed a process for lack of memory", status)
    return _ending(seen, status, launch.hook.settings)


@contextmanager
def _started(launch: Launch) -> Iterator[tuple[subprocess.Popen[bytes], Family]]:
    token = secrets.token_hex(8)
    environment = launch.hook.environment() | {LAUNCH_VARIABLE: token, "PWD": str(launch.cwd)}
    environment[GRACE_VARIABLE] = str(launch.grace_seconds)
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
    launch: Launch,
    seen: Observed,
    process: subprocess.Popen[bytes],
    family: Family,
    received: list[int],
    hangs: HangWatch,
) -> bool | Ending:
    """Returns when the launch has ended (False), or has to be stopped (True, or the ending that it is to have)."""
    settings = launch.hook.settings
    check, told_of_death, told_of_hang = _HookCheck(launch), False, False
    orders: set[str] = set()
    while True:
        exited = process.poll() is not None
        _pass_on_notices(launch, seen, process, family, received)
        _read_events(launch, seen)
        orders |= {order for order in _standing_orders(seen) if order in orders or launch.hook.order(order)}
        # A wrapper may leave its ranks running in the background.
        if exited and (process.returncode or not launch.hook.local_rank_pids() & family.members().keys()):
            if process.returncode == 0 and seen.training_since is None:
                _warn_of_background(family, seen)
            return False
        if launch.is_called_off():
            return Ending("called_off", "called off", 1)
        is_guarding = settings.auto and not seen.unwatched
        has_crashed = seen.crashed_at is not None and time.monotonic() - seen.crashed_at > _CRASH_SECONDS
        # A launcher or a wrapper that starts the training again leaves none of the failed ranks behind.
        is_stuck = is_guarding and has_crashed and _has_failed_ranks(launch, seen, family)
        if any(number in STOPPING for number in received) or seen.refusal or seen.hand_over or is_stuck:
            return True
        if (is_guarding and seen.death) or seen.has_saved_to_leave:
            return True
        if seen.death and not told_of_death:
            told_of_death = True
            seen.warn(f"The training is dying: {seen.death.message}. `--auto` would stop it and roll it back.")
        if not seen.unwatched and not told_of_hang and (hang := hangs.look(seen.last_step)):
            if is_guarding:
                return _hung(launch, seen, family, hang)
            told_of_hang = True
            seen.warn(f"The training seems to hang: {hang}. `--auto` would stop it and start it again.")
        check.run(seen, family)
        time.sleep(_POLL_SECONDS)


def _pass_on_notices(
    launch: Launch, seen: Observed, process: subprocess.Popen[bytes], family: Family, received: list[int]
) -> None:
    """Not to the launcher, which would die of it."""
    while notice := next((number for number in received if number in NOTICES), None):
        received.remove(notice)
        seen.note_notice(notice)
        by_order = notice == signal.SIGUSR1 and seen.training_ranks and not seen.unwatched
        if not (by_order and launch.hook.order(f"signal {notice}")):
            send(notice, launch.hook.local_rank_pids() & family.members().keys() or [process.pid])


def _standing_orders(seen: Observed) -> list[str]:
    """What the ranks need to know, to keep the last good checkpoint and no more."""
    if seen.unwatched:
        return ["alone"]
    sound_until = seen.watch.sound_until
    orders = [f"sound {max((step for step in seen.save_steps.values() if step <= sound_until), default=0)}"]
    if seen.reached_last_step and not seen.training_ranks:
        orders.append("ending doubtful" if seen.death or seen.watch.is_in_doubt else "ending sound")
    return orders


def _has_failed_ranks(launch: Launch, seen: Observed, family: Family) -> bool:
    return bool(seen.training_ranks or launch.hook.local_rank_pids() & family.members().keys())


def _hung(launch: Launch, seen: Observed, family: Family, hang: str) -> Ending:
    run = launch.hook.settings.run or seen.run or seen.own_resume
    stacks = keep_stacks(launch.hook, family, [*([Path(run) / OWN_FOLDER] if run else []), launch.hook.path.parent])
    return Ending("hung", f"hung: {hang}" + (f"; each rank's stack is in {stacks}" if stacks else ""), 1)


class _HookCheck:
    """Looks for processes that train without the hook: an error in a resume, and a warning on a first launch."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._saves_at_start = _saves(launch)
        self._next_scan = 0.0
        self._is_done = not launch.hook.settings.auto and launch.hook.settings.checkpoint is None

    def run(self, seen: Observed, family: Family) -> None:
        now = time.monotonic()
        if now < self._next_scan:
            return
        members, has_started = family.members(), bool(seen.precision or seen.ranks)
        self._next_scan = now + (_SCAN_SECONDS if has_started or seen.unwatched else _SCAN_SECONDS_BEFORE_TRAINING)
        if self._is_done or seen.unwatched:
            return
        failure = None
        if not has_started:
            failure = _hook_is_missing(self._launch, list(members), self._saves_at_start)
        elif now - (seen.training_since or now) > _CHECK_IN_SECONDS:
            failure, self._is_done = _ranks_without_hook(self._launch, seen), True
        if failure and self._launch.hook.settings.checkpoint is None:
            seen.leave_alone(f"{failure.message} {_KEEP_THE_HOOK}")
        elif failure:
            seen.refusal = failure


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
        message = "A Python process of the launch imported torch without ckpt's hook."
        return CkptError("hook_not_loaded", message, _KEEP_THE_HOOK)
    if (unannounced := _saves(launch) - saves_at_start) and not launch.hook.has_events():
        message = f"{min(unannounced)} was saved by a training that ckpt's hook is not part of."
        return CkptError("hook_not_loaded", message, f"If the old run is still going, stop it first. {_KEEP_THE_HOOK}")
    return None


def _ranks_without_hook(launch: Launch, seen: Observed) -> CkptError | None:
    if launch.is_one_node_of_many:
        return None
    if missing := set(range(seen.world_size or 0)) - launch.hook.ranks():
        message = f"ckpt's hook did not load on rank {listed(sorted(missing))}, so the ranks may not train alike."
        return CkptError("hook_not_loaded", message, _KEEP_THE_HOOK)
    return None


def _require_hook_took_part(launch: Launch, seen: Observed, status: int) -> None:
    settings = launch.hook.settings
    if status or seen.error or (settings.checkpoint is None and not settings.auto):
        return
    failure = None
    if seen.precision is None and not seen.ranks and not seen.reached_last_step:
        goal = f"resumed from step {settings.step}" if settings.checkpoint else "trained under ckpt's watch"
        fix = f"Check that it is of a kind that docs/trainings.md lists. {_KEEP_THE_HOOK}"
        failure = CkptError("hook_not_loaded", f"The command ended, and nothing in it {goal}.", fix)
    elif seen.training_since is not None:
        failure = _ranks_without_hook(launch, seen)
    if failure and settings.checkpoint is not None:
        raise failure
    if failure and not seen.unwatched:
        seen.unwatched = failure.message
        seen.warn(f"{failure.message} It ran unwatched. {_KEEP_THE_HOOK}")


def _ending(seen: Observed, status: int, settings: Settings) -> Ending:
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
    return Ending("finished", _how_it_finished(seen, settings), 0)


def _how_it_finished(seen: Observed, settings: Settings) -> str:
    if seen.last_step is None:
        is_idle = settings.checkpoint is not None and seen.training_since is None
        return f"finished with no step left to train after step {settings.step}" if is_idle else "finished"
    detail = f"finished at step {seen.last_step}"
    if seen.planned_steps > seen.last_step:
        detail += f" of {seen.planned_steps}"
    if rise := seen.watch.rise:
        detail += f" (but from step {rise.onset} on, {rise.message})"
    return detail


def _oom_kills() -> int:
    """How many processes the kernel has killed for memory: in this job's control group, or else on the machine."""
    group = os.fsdecode(processes.read_proc(os.getpid(), "cgroup")).rpartition("::")[2].strip()
    for path in (Path(f"/sys/fs/cgroup{group}/memory.events"), Path("/proc/vmstat")):
        with suppress(OSError, KeyError, ValueError):
            return int(dict(line.split() for line in path.read_text().splitlines())["oom_kill"])
    return 0
