"""What a training framework has to tell about its saves."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.layouts import Weights, find_weights
from ckpttools.log import Entry
from ckpttools.models.file_roles import FileRole, file_role, is_open_to_us, is_ordinary
from ckpttools.storage.catalog import Folder

_STEP_IN_NAME = re.compile(r"(?:step|checkpoint)[-_=]?([0-9]{1,18})")


@dataclass(frozen=True)
class ResumeSupport:
    """What `ckpt resume` can change under a framework. The hook has a module for each that has this."""

    controls_batch: bool = True
    """False where the script sets its own batch and data position, so neither they nor the ranks can change."""
    saves_on_request: bool = False
    """True if the hook can make it save at any step."""
    may_save_on_one_rank: bool = False
    """True if a run on many ranks can leave the files of a run on one."""


@dataclass(frozen=True)
class History:
    """What a save records of the training so far."""

    losses: list[tuple[int, float]] = field(default_factory=list)
    """Each with its step."""
    file: Path | None = None
    steps_between_saves: int | None = None
    step: int | None = None
    """The one that a resume would count on from."""
    is_reinforcement: bool = False
    """True if rewards or a KL term are logged, so that the loss says nothing of health."""
    nan_gradients_at_end: int = 0
    """How many of the last entries have a gradient norm that is not finite."""


class Framework:
    """The program that wrote a save. A new one overrides what it knows, and takes a row in `FRAMEWORKS`."""

    name: str
    """Shown as the JSON field `framework`."""
    title: str
    resume: ResumeSupport | None = None
    random_state: re.Pattern[str] | None = None
    """Matches the file of one rank's random state. Its group is the rank."""

    def wrote(self, folder: Folder, weights: list[Weights]) -> bool:
        """Return True if the folder is one save, and has files that only this framework writes."""
        return False

    def wrote_file(self, name: str) -> bool:
        """Return True if a file of this name is a whole save."""
        return False

    def recorded_step(self, folder: Folder) -> int | None:
        """Return the step of a save whose name does not give it."""
        return None

    def is_model_only(self, folder: Folder, weights: list[Weights]) -> bool:
        """Return True if the save was meant to hold no optimizer state."""
        return False

    def required(self, folder: Folder, weights: list[Weights], *, is_model_only: bool) -> list[str]:
        """Return what the save lacks of the files without which it cannot resume."""
        return [] if weights else ["its weights"]

    def leftovers(self, folder: Folder, weights: list[Weights]) -> list[Path]:
        """Return the files and folders that an earlier training left in the save's folder."""
        return []

    def final_model(self, run: Folder) -> list[Path]:
        """Return the folders in a run that look like saves, but are the model that was exported at its end."""
        return []

    def retired(self, run: Folder) -> list[Path]:
        """Return the folders in a run that were saves until the framework's own rotation removed their weights."""
        return []

    def fits_any_rank_count(self, folder: Folder) -> bool:
        """Return True if the framework itself can load the save on any number of ranks."""
        return False

    def samples_per_rank(self, folder: Folder) -> int | None:
        """Return one rank's share of the global batch, if the save tells it and the ranks differ only in their data."""
        return None

    def history(self, folder: Folder) -> History:
        return History()

    def doubts(self, folder: Folder, step: int, history: History, optimizer_steps: dict[Path, int]) -> Iterator[Entry]:
        """Yield warnings about files that are each sound, given the step that each optimizer file has counted."""
        return iter(())

    def random_states(self, names: list[str]) -> dict[int, str]:
        """Return those of `names` that hold random state, by rank."""
        matches = map(self.random_state.fullmatch, names) if self.random_state else ()
        return dict(sorted((int(match[1] or 0), match[0]) for match in matches if match))

    def random_state_name(self, rank: int, world_size: int) -> str:
        raise NotImplementedError(f"{self.title} saves no random state")


def step_in(name: str) -> int | None:
    return int(match[1]) if (match := _STEP_IN_NAME.search(name)) else None


def tags_among(weights: list[Weights]) -> list[Weights]:
    """Return the DeepSpeed saves, which hold their own optimizer state."""
    return [found for found in weights if found.layout.has_tags]


def has_optimizer(folder: Folder, weights: list[Weights]) -> bool:
    return bool(tags_among(weights)) or any(name.startswith("optimizer") for name in folder.names)


def has_portable_fsdp_state(folder: Folder) -> bool:
    """Return True if Accelerate saved FSDP's state whole or through DCP, and not as each rank's own files."""
    is_whole = "pytorch_model_fsdp.bin" in folder and "optimizer.bin" in folder
    parts = ("pytorch_model_fsdp_0", "optimizer_0")
    return is_whole or all(folder.has_folder(name) and ".metadata" in folder.child(name) for name in parts)


def model_subfolders(folder: Folder) -> list[str]:
    """Return the subfolders that `save_pretrained` filled, as the save hooks of diffusers' training scripts do."""
    children = (child for child in folder.subfolders if is_ordinary(child) and is_open_to_us(child))
    return [child.name for child in children if any(not w.layout.is_training_state for w in find_weights(child))]


def has_weights(folder: Folder, weights: list[Weights]) -> bool:
    """Return True if a model is there, in a layout or in a file of any name."""
    in_files = any(file_role(name) is FileRole.WEIGHTS for name in folder.file_names)
    return in_files or any(found.is_model for found in weights)
