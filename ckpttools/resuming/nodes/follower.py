"""A ckpt that decides nothing: it runs its node's part of each launch, with the leader's hook folder."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError
from ckpttools.log import Log
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.hook.paths import redirect_arguments
from ckpttools.resuming.hook.settings import Settings, read_settings
from ckpttools.resuming.hook_folder import HookFolder, RankPulse
from ckpttools.resuming.nodes.meeting import POLL_SECONDS, Meeting, Note
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.result import Attempt, TrainingResult
from ckpttools.resuming.supervise import Ending, Launch, supervise
from ckpttools.resuming.supervision import Supervision
from ckpttools.resuming.watch import Watch

_LEADERS_TO_JUDGE = ("steps", "crashed", "refused", "hand_over", "warning", "spared")


class _LeadersHook(HookFolder):
    """The leader's hook folder, as far as a node needs it to pass on signals and let its ranks save."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self.settings, self._bytes_read = path, settings, {}

    def new_events(self) -> Iterator[dict[str, Any]]:
        return (event for event in super().new_events() if event["event"] not in _LEADERS_TO_JUDGE)

    def pulses(self) -> list[RankPulse]:
        return []

    def order(self, line: str) -> bool:
        return line.startswith(("sound", "ending", "alone")) or super().order(line)


def follow(meeting: Meeting, words: tuple[str, ...], how: Supervision, log: Log) -> TrainingResult:
    """Launch as the leader says until it tells how the job ended, or this node is told to stop."""
    attempts: list[Attempt] = []
    done, deadline = set(), time.monotonic() + meeting.wait_seconds
    try:
        while time.monotonic() < deadline:
            for leader, note in _leaders(meeting).items():
                if verdict := note.get("verdict"):
                    return _result(verdict, attempts, words, log)
                if "launch" not in note or meeting.name in note["members"]:
                    deadline = time.monotonic() + meeting.wait_seconds
                if meeting.name in note.get("members", ()) and note["launch"] not in done:
                    done.add(note["launch"])
                    attempts.append(last := _take_part(meeting, leader, note, words, how, log))
                    if last.outcome == "interrupted":
                        return TrainingResult(
                            last.outcome, last.exit_status or 0, None, Path.cwd(), tuple(attempts), None, ()
                        )
                    deadline = time.monotonic() + meeting.wait_seconds
            time.sleep(POLL_SECONDS)
        raise meeting.nobody_came("The node that decides did not come, or had no place for this one,")
    finally:
        meeting.leave()


def _leaders(meeting: Meeting) -> dict[str, Note]:
    return {name: note for name, note in meeting.others().items() if note["leads"]}


def _take_part(
    meeting: Meeting, leader: str, order: Note, words: tuple[str, ...], how: Supervision, log: Log
) -> Attempt:
    def is_called_off() -> bool:
        leaders = _leaders(meeting)
        # A leader that beats while ours is silent has taken its place, since only one holds the lock.
        is_replaced = any(name != leader and not note.get("launch") for name, note in leaders.items())
        return is_replaced or leader not in leaders or bool(leaders[leader]["stop"])

    meeting.tell(busy=True)
    settings, ending = Settings(), Ending("called_off", "was called off", 1)
    try:
        if (found := _settings_in(order["hook"], meeting)) and not is_called_off():
            settings = found
            words = tuple(redirect_arguments(words, str(Path.cwd()), settings))
            how.say(f"Launching from step {settings.step}, as {order['host']} decided.")
            hook = _LeadersHook(Path(order["hook"]), settings)
            launch = Launch(words, Path.cwd(), hook, how.grace_seconds, how.stdout, is_called_off, True)
            ending = supervise(launch, Observed(Watch(), log.warn, lambda _: None))
        elif not found:
            ending = Ending("crashed", f"could not read {order['hook']}, which all nodes must share,", 1)
    except CkptError as error:
        log.warn(error.message)
        ending = Ending("crashed", f"was refused ({error.message.rstrip('.')})", 1)
    meeting.tell(busy=False, ended=order["launch"], ending=astuple(ending))
    checkpoint = Path(settings.checkpoint) if settings.checkpoint else None
    changes = Changes(settings.lr_scale, settings.precision, settings.precision_until_step, settings.split_batch)  # type: ignore[arg-type]
    step = settings.step if checkpoint else None
    return Attempt(words, step, checkpoint, None, changes, ending.outcome, ending.detail, ending.exit_status)


def _settings_in(hook: str, meeting: Meeting) -> Settings | None:
    deadline = time.monotonic() + meeting.silence_seconds  # NFS can take a minute to show a new folder.
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            return read_settings(hook)
        time.sleep(POLL_SECONDS)
    return None


def _result(verdict: Note, attempts: list[Attempt], words: tuple[str, ...], log: Log) -> TrainingResult:
    if "error" in verdict:
        raise CkptError(*verdict["error"])
    last = attempts.pop() if attempts else Attempt(words, None, None, None, Changes(), "", "")
    attempts.append(replace(last, outcome=verdict["outcome"], detail=verdict["detail"]))
    output = Path(verdict["output"]) if verdict["output"] else None
    return TrainingResult(
        verdict["outcome"],
        verdict["status"],
        output,
        Path.cwd(),
        tuple(attempts),
        verdict["advice"],
        tuple(log.warnings),
    )
