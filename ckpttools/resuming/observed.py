"""What the hook's events add up to during one launch."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError
from ckpttools.resuming.watch import Death, Watch


@dataclass
class Observed:
    watch: Watch
    warn: Callable[[str], None]
    on_run_folder: Callable[[Path], None]
    precision: str | None = None
    world_size: int | None = None
    micro_batch: int | None = None
    can_checkpoint_activations: bool = False
    training_since: float | None = None
    last_step: int | None = None
    run: Path | None = None
    own_resume: Path | None = None
    save_steps: dict[Path, int] = field(default_factory=dict)
    death: Death | None = None
    error: str | None = None
    crashed_at: float | None = None
    out_of_memory: bool = False
    refusal: CkptError | None = None
    hand_over: Path | None = None
    unwatched: str | None = None
    """Why ckpt must leave this command alone, such as a second training in it."""
    reached_last_step: bool = False
    """The training ran to its own end, whatever the command did after that."""
    training_settings: dict[str, str] | None = None
    """What decides the training, by name, as this launch has it."""
    on_change: Callable[[], None] = lambda: None
    """Called after each save has ended, and when `death`, `training_settings` or `reached_last_step` is set."""

    def take(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "ready":
                self.precision = event["precision"]
            case "training":
                self.training_since = time.monotonic()
                self.world_size, self.micro_batch = event["world_size"], event["micro_batch"]
                self.can_checkpoint_activations = event["can_checkpoint_activations"]
            case "steps":
                for step, loss, scale in event["rows"]:
                    self.last_step = step
                    self.death = self.death or self.watch.see(step, loss, scale)
            case "saving":
                self.save_steps[Path(event["path"])] = event["step"]
                if self.run is None:
                    self.run = Path(event["run"])
                    self.on_run_folder(self.run)
            case "own_resume":
                self.own_resume = Path(event["run"])
            case "crashed":
                # The other ranks then fail on their lost connection, which is not the cause.
                if self.error is None or (event["out_of_memory"] and not self.out_of_memory):
                    self.error, self.out_of_memory = event["error"], event["out_of_memory"]
                if event["trained"] and self.crashed_at is None:
                    self.crashed_at = time.monotonic()
            case "refused" if self.refusal is None:
                self.refusal = CkptError(event["code"], event["message"], event["fix"])
                self.world_size = event.get("world_size", self.world_size)
            case "hand_over":
                self.hand_over = Path(event["path"])
            case "warning":
                self.warn(event["message"])
