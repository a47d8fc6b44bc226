"""What the hook's events add up to during one launch."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError
from ckpttools.fixes import command
from ckpttools.resuming.watch import Death, Watch

_NOTICE_SECONDS = 900  # An exit any later has another cause.


@dataclass
class Observed:
    watch: Watch
    warn: Callable[[str], None]
    on_run_folder: Callable[[Path], None]
    precision: str | None = None
    world_size: int | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    can_checkpoint_activations: bool = False
    training_since: float | None = None
    last_step: int | None = None
    run: Path | None = None
    own_resume: Path | None = None
    own_resume_is_output: bool = False
    """The folder that the script loaded from is known to be the one that it saves into."""
    own_checkpoint: Path | None = None
    """The save that the script loaded, where that is known."""
    save_steps: dict[Path, int] = field(default_factory=dict)
    death: Death | None = None
    error: str | None = None
    crashed_at: float | None = None
    out_of_memory: bool = False
    refusal: CkptError | None = None
    unset_flags: dict[str, str] = field(default_factory=dict)
    """By its name, each script whose flag for resuming the command lacks, as `train.py --resume`."""
    program: str = ""
    """The name of the script that trains."""
    hand_over: Path | None = None
    unwatched: str | None = None
    """Why ckpt must leave this command alone, such as a second training in it."""
    reached_last_step: bool = False
    """The training ran to its own end, whatever the command did after that."""
    planned_steps: int = 0
    training_settings: dict[str, str] | None = None
    """What decides the training, by name, as this launch has it."""
    on_change: Callable[[], None] = lambda: None
    """Called after each save has ended, and when `death`, `training_settings` or `reached_last_step` is set."""

    ranks: set[str] = field(default_factory=set)
    """The processes that have begun to train, since the last restart. This and the next sets hold `host-pid`."""
    training_ranks: set[str] = field(default_factory=set)
    spared: set[Path] = field(default_factory=set)
    """Checkpoints that rotation would have deleted."""
    _rank_numbers: dict[int, str] = field(default_factory=dict)
    _terminated: set[str] = field(default_factory=set)
    _waiting: set[str] = field(default_factory=set)
    _has_answered: bool = False
    _is_restart: bool = False
    _is_reinforcement: bool = False
    _has_told_of_rise: bool = False
    _notice: tuple[int, float] | None = None

    @property
    def has_saved_to_leave(self) -> bool:
        """Every rank has answered SIGTERM, and waits to be stopped."""
        return bool(self.ranks) and self.ranks <= self._waiting

    @property
    def resume_flag(self) -> str | None:
        return self.unset_flags.get(self.program)

    def note_notice(self, number: int) -> None:
        self._notice = (number, time.monotonic())

    def notice(self, *, sees_all_ranks: bool) -> int | None:
        """The signal that explains an exit now. A launcher also sends SIGTERM to the survivors of a crash."""
        is_everyones = self.ranks <= self._terminated and (sees_all_ranks or self._has_answered)
        number, at = self._notice or (None, 0.0)
        if number == signal.SIGTERM and not (is_everyones and (self.error is None or self._has_answered)):
            return None
        return number if time.monotonic() - at < _NOTICE_SECONDS else None

    def leave_alone(self, reason: str) -> None:
        if self.unwatched is None:
            self.unwatched, self.death = reason, None
            self.warn(f"{reason} It runs unwatched from here on, as it would alone.")

    def take(self, event: dict[str, Any]) -> None:
        if self.unwatched and event["event"] not in ("warning", "refused", "spared"):
            return
        before = (self.death, self.training_settings, self.reached_last_step)
        self._take_of_training(event)
        self._take_of_rank(event, event.get("process", ""))
        now = (self.death, self.training_settings, self.reached_last_step)
        if event["event"] in ("saved", "own_resume") or before != now:
            self.on_change()

    def _take_of_rank(self, event: dict[str, Any], process: str) -> None:
        match event["event"]:
            case "rank_began":
                self.training_ranks.discard(self._rank_numbers.get(event["rank"], ""))
                self._rank_numbers[event["rank"]] = process
                self.ranks = set(self._rank_numbers.values())
                self.training_ranks.add(process)
            case "rank_left":
                self.training_ranks.discard(process)
            case "notice" if event["number"] == signal.SIGTERM:
                self._terminated.add(process)
                if self._notice is None or self.ranks <= self._terminated:
                    self.note_notice(signal.SIGTERM)
            case "notice" if event["is_handled"]:
                self.note_notice(event["number"])
            case "notice":  # The script knows nothing of it, so it has no cause to exit.
                self._notice = None
            case "notice_answered":
                self._has_answered = True
                if event["waits"]:
                    self._waiting.add(process)
            case "spared":
                self.spared.add(Path(event["path"]))

    def _start_over(self, step: int) -> None:
        """The launcher or the script has started the training again, so its last failure is dealt with."""
        self._is_restart, self.watch = True, self.watch.rolled_back(step)
        self.error, self.crashed_at, self.out_of_memory = None, None, False
        if self._is_reinforcement:
            self.watch.ignore_loss_level()

    def _tell_of_rise(self) -> None:
        """Warn once of a rise that is too small for a stop, while rotation still spares the save before it."""
        rise = self.watch.rise
        if rise and rise.has_lasted and not self._has_told_of_rise and not self.death:
            shown = f" {command('ckpt', 'doctor', self.run)} shows it." if self.run else ""
            self.warn(f"From step {rise.onset} on, {rise.message}. The training goes on, as that may be meant.{shown}")
        self._has_told_of_rise = rise is not None and (rise.has_lasted or self._has_told_of_rise)

    def _take_of_training(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "ready":
                self.precision = event["precision"]
            case "training":
                if self.training_since is not None:
                    self._start_over(event["step"])
                self.training_since, self.program = time.monotonic(), event.get("program", "")
                self.world_size, self.micro_batch = event["world_size"], event["micro_batch"]
                self.can_checkpoint_activations = event["can_checkpoint_activations"]
            case "steps":
                for step, loss, scale in event["rows"]:
                    self.last_step = step
                    death = self.watch.see(step, loss, scale)  # Also after a death, which may be outlived.
                    self.death = self.death or death
                    self._tell_of_rise()
            case "saving" if self._is_restart and self.save_steps and self.run != Path(event["run"]):
                self.leave_alone("The command holds more than one training.")
            case "saving":
                self.spared.discard(Path(event["path"]))
                self.save_steps[Path(event["path"])] = event["step"]
                if self.run is None:
                    self.run = Path(event["run"])
                    self.on_run_folder(self.run)
            case "settings":
                self.training_settings = (self.training_settings or {}) | event["settings"]
            case "unset_flag":
                self.unset_flags[event["program"]] = f"{event['program']} {event['flag']}"
            case "reinforcement":
                self._is_reinforcement = True
                self.watch.ignore_loss_level()
            case "last_step":
                self.reached_last_step, self.planned_steps = True, event.get("planned_steps", 0)
            case "unwatched":
                self.leave_alone(event["reason"])
            case "kept":
                self.save_steps[Path(event["path"])] = event["step"]
            case "own_resume":
                self.own_resume, self.own_resume_is_output = Path(event["run"]), event.get("is_output", False)
                self.own_checkpoint = Path(event["path"]) if event.get("path") else None
            case "crashed":
                # The other ranks then fail on their lost connection, which is not the cause.
                if self.error is None or (event["out_of_memory"] and not self.out_of_memory):
                    self.error, self.out_of_memory = event["error"], event["out_of_memory"]
                if event["trained"] and self.crashed_at is None:
                    self.crashed_at = time.monotonic()
            case "refused" if self.refusal is None:
                self.refusal = CkptError(event["code"], event["message"], event["fix"])
                self.world_size = event.get("world_size", self.world_size)
                self.global_batch, self.program = event.get("global_batch"), event.get("program", self.program)
            case "hand_over":
                self.hand_over = Path(event["path"])
            case "warning":
                self.warn(event["message"])
