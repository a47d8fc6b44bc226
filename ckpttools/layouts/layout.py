"""What a layout has to provide, and what it is given."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttools.errors import CkptError, UnsupportedError
from ckpttools.fixes import Fix, RunCommand
from ckpttools.formats.plan import FilePlan
from ckpttools.formats.salvage import RepairPlan
from ckpttools.formats.scan import Advance
from ckpttools.log import Entry, Log
from ckpttools.models.model import Model
from ckpttools.models.trainers.native import QkvOrder, RotaryOrder
from ckpttools.storage.catalog import Folder, Place
from ckpttools.storage.source import SourceFile
from ckpttools.storage.stores.hub import advised_output
from ckpttools.tensors.dtypes import FLOAT32, DType
from ckpttools.tensors.lazy import Tensors


@dataclass(frozen=True)
class ReadOptions:
    key: str | None = None
    """One part of a nested state dict, for the layouts that take it."""
    trust_shards: bool = False
    """Skip the samples which show that all shards are from one save."""
    exclude_frozen: bool = False
    adapter_only: bool = False
    """The base model will give the frozen weights, so their absence is no loss."""
    qkv_order: QkvOrder | None = None
    rotary_order: RotaryOrder | None = None
    quick: bool = False
    """Take the fewest samples where each one is a request."""


@dataclass(frozen=True)
class Weights:
    """The files of one model in one layout, found by their names and not yet read."""

    layout: Layout
    path: Path
    """What users call them: a folder, or one file."""
    folder: Folder
    """The folder that holds the files."""
    files: tuple[Path, ...]
    home: Folder | None
    """The folder with the model's side files. A file that was named alone has none."""
    is_model: bool = True
    """False for optimizer state that is kept in the same layout."""

    def read(self, options: ReadOptions, log: Log) -> Model:
        return self.layout.read(self, options, log)


@dataclass(frozen=True)
class Examination:
    """How doctor is looking at one folder."""

    folder: Folder
    quick: bool
    advance: Advance | None
    spare: Layout | None = None
    """The layout of the training state in that folder, from which other weights can be refilled."""


@dataclass(frozen=True)
class Spare:
    """A second copy of some weights, under the names that the first copy has."""

    tensors: Tensors = field(default_factory=dict)
    dtype: DType = FLOAT32
    """That of a whole file made from it."""
    source: str = ""
    is_master: bool = True
    """True if it is right where a sound file disagrees. Otherwise a disagreement shows that it is of another save."""


@dataclass(frozen=True)
class Mending:
    """A repair of `root` that is being planned. The plan's names count from there."""

    root: Folder
    plan: RepairPlan
    log: Log
    spare: Callable[[], Spare] = Spare


@dataclass(frozen=True)
class Resharded:
    files: dict[str, FilePlan]
    """By name within the new checkpoint."""
    stage: int
    old_world_size: int
    model_ranks: int
    """The ranks over which the model itself is split."""
    global_batch: int | None


@dataclass(frozen=True)
class Ranks:
    """What decides whether a training can go on with another number of ranks."""

    model_ranks: int
    samples_per_step: int | None


class Layout(ABC):
    """One way for files to hold a model. A new one needs `find` and `read`, and a row in `LAYOUTS`."""

    name: str
    """Shown as the JSON field `kind`."""
    title: str
    """Its name in a sentence."""
    is_training_state = False
    """True if a training resumes from it, and a model file beside it is only a copy."""
    is_adapter = False
    holds_base_of_adapter = False
    """True if a LoRA is saved among the weights of its base, and converting means merging the two."""
    has_tags = False
    """True if a folder may hold several saves of it, of which a `latest` file names one."""
    takes_key = False
    has_whole_files = True
    """True if each of its tensor files is a torch or safetensors file, which can be examined alone."""

    @abstractmethod
    def find(self, folder: Folder) -> list[Weights]:
        """Return the weights in this layout that belong to the folder. No tensor file is opened."""

    @abstractmethod
    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        """Return the model as lazy tensors. Raises if a file is missing or does not fit the others."""

    def at(self, file: SourceFile) -> Weights | None:
        """Return the weights for which this one file stands, if it does so in this layout."""
        return None

    def owns(self, name: str) -> bool:
        """Return True for the name of a file that only this layout has."""
        return False

    def pointer_name(self, weights: Weights) -> str:
        """Return what the file is called that names this tag to the trainer."""
        return "latest"

    def leftovers(self, weights: Weights) -> list[Path]:
        """Return the files that the trainer's own loader passes over, because another save left them."""
        return []

    def check(self, weights: Weights, found: list[Entry], exam: Examination) -> tuple[list[Entry], Model | None]:
        """Return all that is wrong with the weights, and the model if it is sound.

        `found` is what is wrong with the files, each taken alone. The result includes it.
        """
        if any(entry.level == "error" for entry in found):
            return found, None
        try:
            return found, self.read(weights, ReadOptions(), Log())
        except CkptError as error:
            return [*found, Entry.of(error)], None

    def mend(self, weights: Weights, mending: Mending) -> bool:
        """Add a mended copy of the files to the plan. Returns True if that copy must then read as a whole model."""
        message = f"{weights.path} is in the {self.title} layout, which ckpt cannot repair."
        raise UnsupportedError("unsupported", message, "Use an earlier checkpoint.", weights.path)

    def surviving(self, weights: Weights, plan: RepairPlan) -> Model:
        """Return the best undamaged copy of the weights, given what `mend` put into the plan."""
        model = self.read(weights, ReadOptions(), Log())
        harmed = {outcome.name for outcome in plan.tensors if outcome.detail and outcome.file.parent == weights.path}
        return replace(model, tensors={name: t for name, t in model.tensors.items() if name not in harmed})

    def rescue(self, weights: Weights, damaged: Path, target: Folder) -> Fix:
        """Return advice on getting the weights without one of their files. `target` is what to repair."""
        return ()

    def ranks(self, weights: Weights) -> Ranks | None:
        """Describe how the training was spread, or return None if these weights cannot be resharded."""
        return None

    def reshard(self, weights: Weights, world_size: int, options: ReadOptions, log: Log) -> Resharded:
        """Plan the same training state for another number of ranks."""
        message = f"{weights.path} is in the {self.title} layout, which ckpt cannot reshard."
        raise UnsupportedError("unsupported", message, "Resume on the same number of ranks.", weights.path)


def advise_repair(sentence: str, target: Place) -> RunCommand:
    """Return the advice to repair `target`, into a name that is free and that Trainer's rotation passes over."""
    named = target.named_path if isinstance(target, Folder) else target.path
    candidates = (advised_output(named, f"repaired-{n}" if n > 1 else "repaired") for n in itertools.count(1))
    output = next(path for path in candidates if not target.catalog.exists(path))
    return RunCommand(sentence, "repair", (target.path, "--output", output))
