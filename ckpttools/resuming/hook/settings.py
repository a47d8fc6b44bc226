"""What the supervisor tells the hook. It is a file, since launchers forward few variables to other nodes."""

from __future__ import annotations

import json
import os
from typing import NamedTuple, Sequence

SETTINGS_FILE = "settings.json"
SETTINGS_VERSION = 1
EVENTS_FOLDER = "events"
RANKS_FOLDER = "ranks"
PULSES_FOLDER = "pulses"
STACKS_FOLDER = "stacks"
CLAIMS_FOLDER = "claims"
ORDERS_FILE = "orders"
CHECKPOINT_VARIABLE = "CKPT_CHECKPOINT"
GRACE_VARIABLE = "CKPT_GRACE_SECONDS"


class Settings(NamedTuple):
    """Paths are absolute. With no `checkpoint`, this is a first launch, which is only watched."""

    auto: bool = False
    run: str | None = None
    earlier_runs: Sequence[str] = ()
    checkpoint_names: Sequence[str] = ()
    checkpoint: str | None = None
    tag_folder: str | None = None
    framework: str | None = None
    step: int = 0
    world_size: int | None = None
    lr_scale: float = 1.0
    precision: str | None = None
    precision_until_step: int | None = None
    split_batch: int = 1
    batch_per_rank: int | None = None
    gradient_checkpointing: bool = False
    in_place: bool = False
    """The training stays in `run`, which the script names, so no path is redirected."""
    skipped_steps: Sequence[int] = ()
    """Steps whose batch is read, and whose update is made on no rank."""
    stops_at_last_step: bool = False
    """A checkpoint of the training's last step is loaded and not trained on."""
    kept_checkpoint: str | None = None
    """Known to be good at the launch, so rotation spares it until a newer one is."""
    earlier_settings: dict[str, str] | None = None
    """What decided the training so far. A launch that differs in these is refused if it has no step left."""
    had_finished: bool = False
    """Then such a launch is refused also with steps left, unless it changes the training's length."""
    resume_flag: str | None = None
    """A script and its own flag for resuming, as in `train.py --resume`. It is set unless the command has it."""
    resume_value: str | None = None
    tries_without_flag: bool = False
    """If the script has such a flag and needs it, it will be started again with it."""
    twins: Sequence[str] = ()
    """The names of a plain loop's saves of the checkpoint's step, such as one for each rank."""

    @property
    def changes_batch(self) -> bool:
        return self.split_batch > 1 or self.batch_per_rank is not None


def write_settings(folder: str, settings: Settings) -> None:
    with open(os.path.join(folder, SETTINGS_FILE), "w", encoding="utf-8") as file:
        json.dump({"version": SETTINGS_VERSION, **settings._asdict()}, file, indent=2)


def read_settings(folder: str) -> Settings:
    with open(os.path.join(folder, SETTINGS_FILE), encoding="utf-8") as file:
        fields = json.load(file)
    del fields["version"]  # The hook is copied with its settings, so the two always agree.
    return Settings(**fields)
