"""The ckpt that decides: it gathers the nodes, has them all launch with its hook folder, and stops them together."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from dataclasses import replace

from ckpttools.errors import CkptError
from ckpttools.resuming.nodes.meeting import POLL_SECONDS, Meeting, Note
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.result import TrainingResult
from ckpttools.resuming.supervise import Ending, Launch, supervise
from ckpttools.wording import counted, listed

_LOOK_SECONDS = 1
_OWN_ENDING_SECONDS = 5  # This node's ranks mostly fail too, and its own ending then tells the cause.


class Leader:
    def __init__(self, meeting: Meeting, say: Callable[[str], None]) -> None:
        self._meeting, self._say = meeting, say
        self.folder = meeting.folder
        self._members: dict[str, Note] = {}
        self._launch = ""

    def gather(self) -> None:
        """Wait until every node is there and idle. Raises if one does not come."""
        meeting, wanted = self._meeting, self._meeting.place.count - 1
        deadline, has_said = time.monotonic() + meeting.wait_seconds, False
        self._members, beats = {}, {name: note["beat"] for name, note in meeting.others().items()}
        while True:
            # One that was killed a moment ago has not yet been silent for long, so only a new beat counts.
            alive = {name: note for name, note in meeting.others().items() if note["beat"] != beats.get(name)}
            idle = {name: note for name, note in alive.items() if not note["leads"] and not note.get("busy")}
            if len(idle) >= wanted:
                self._members = dict(list(idle.items())[:wanted])
                return
            self._members = idle
            if time.monotonic() > deadline:
                hosts = listed(["this one", *sorted(note["host"] for note in idle.values())], 20)
                raise meeting.nobody_came(f"Only {len(idle) + 1} of {wanted + 1} nodes came ({hosts})")
            if not has_said and time.monotonic() > deadline - meeting.wait_seconds + 5:
                has_said = True
                self._say(f"Waiting for {counted(wanted - len(idle), 'more node')} to come to {self.folder}.")
            time.sleep(POLL_SECONDS)

    def launch(self, launch: Launch, seen: Observed) -> Ending:
        """Supervise this node's part of the launch. Returns when every node's has ended, with the job's ending."""
        self.gather()
        self._launch, next_look = secrets.token_hex(8), 0.0
        trouble: Ending | None = None

        def is_called_off() -> bool:
            nonlocal trouble, next_look
            if seen.world_size and seen.world_size < self._meeting.place.count:
                message = f"{self._meeting.place.count} nodes run this command, but not as one training."
                seen.refusal = CkptError("rank_count", message, "Start each training with a ckpt of its own.")
            if trouble is None and time.monotonic() >= next_look:
                trouble, next_look = self._trouble(self._endings()), time.monotonic() + _LOOK_SECONDS
            is_due = time.monotonic() >= next_look + _OWN_ENDING_SECONDS
            return launch.is_called_off() or (trouble is not None and (is_due or trouble.outcome == "node_lost"))

        self._meeting.tell(launch=self._launch, hook=str(launch.hook.path), members=list(self._members), stop=False)
        ending = None
        try:
            ending = supervise(replace(launch, is_called_off=is_called_off), seen)
        finally:
            # After a good end, the others may have more to do. After a notice, they may still be saving.
            patience = {"finished": float("inf"), "interrupted": launch.grace_seconds}
            endings = self._wait_for_all(patience.get(ending.outcome, 0) if ending else 0)
        trouble = trouble or self._trouble(endings)
        if trouble and ending.outcome in ("called_off", "finished"):
            is_known = seen.error is not None and trouble.outcome == "crashed"
            if is_known and seen.out_of_memory:
                return Ending("out_of_memory", f"ran out of memory ({seen.error})", trouble.exit_status)
            return replace(trouble, detail=f"{trouble.detail} ({seen.error})") if is_known else trouble
        if ending.outcome in ("crashed", "hung") and (lost := self._trouble(endings)) and lost.outcome == "node_lost":
            return lost
        return ending

    def dismiss(self, ending: TrainingResult | CkptError | None) -> None:
        """Tell the others how the job ended. After an interruption they stay, for a leader that comes back."""
        meeting = self._meeting
        verdict: Note | None = None
        if isinstance(ending, CkptError):
            verdict = {"error": [ending.code, ending.message, ending.fix]}
        elif ending and ending.outcome != "interrupted":
            verdict = {"outcome": ending.outcome, "status": ending.exit_status, "detail": ending.attempts[-1].detail}
            verdict |= {"output": ending.output and str(ending.output), "advice": ending.advice}
        meeting.tell(verdict=verdict, stop=True)
        deadline = time.monotonic() + (meeting.silence_seconds if verdict else _LOOK_SECONDS)
        while meeting.others() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        meeting.leave()

    def _endings(self) -> dict[str, Ending | None]:
        """Return how each node's part ended, or None for one that still runs."""
        notes, endings = self._meeting.others(), {}
        for name, member in self._members.items():
            note, where = notes.get(name), f"on {member['host']}"
            ending = Ending(*note["ending"]) if note and note.get("ended") == self._launch else None
            if note is None or (ending and ending.outcome == "interrupted"):
                ending = Ending("node_lost", f"lost its node {where}", 1)
            elif ending:
                ending = replace(ending, detail=f"{ending.detail} {where}")
            endings[name] = ending
        return endings

    @staticmethod
    def _trouble(endings: dict[str, Ending | None]) -> Ending | None:
        bad = [ending for ending in endings.values() if ending and ending.outcome not in ("finished", "called_off")]
        return min(bad, key=lambda ending: ending.outcome != "node_lost", default=None)

    def _wait_for_all(self, patience_seconds: float) -> dict[str, Ending | None]:
        deadline = time.monotonic() + patience_seconds
        while None in (endings := self._endings()).values():
            if time.monotonic() >= deadline or (patience_seconds == float("inf") and self._trouble(endings)):
                self._meeting.tell(stop=True)
            time.sleep(POLL_SECONDS)
        self._meeting.tell(stop=True)
        return endings
