"""A model: what every reader returns, every transform takes and gives, and the commit writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from types import MappingProxyType

from ckpttools.models.side_files import SideFiles
from ckpttools.models.trainers.native import Native
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import Tensors


class Role(Enum):
    TRAINED = "trained"
    FROZEN = "frozen"
    BUFFER = "buffer"


@dataclass(frozen=True)
class Origin:
    """Where a model was read from."""

    kind: str
    """The layout's name, or for one file its format."""
    path: Path
    """The file or folder that was read; for ZeRO, the tag folder."""
    files: tuple[Path, ...]
    """The files that hold the weights. No job may replace these."""
    home: Folder | None = None
    """The folder whose other files belong to the model. A file that was named alone has none."""
    details: Mapping[str, object] = field(default_factory=dict)
    """Facts for people and for JSON, such as the step."""
    shards: str | None = None
    """For a training's own state, whose keys are as the training named them, the title of its layout."""
    dtype: DType | None = None
    """What the tensors are written in by default, where their own dtypes are only an accident of the layout."""
    must_fit: bool = False
    """True if tensors that do not fit the config mean a wrong reading, so that no folder may be written from them."""
    is_one_part: bool = False
    """True for one rank's file among several, which fits no config whatever its shapes."""


@dataclass(frozen=True)
class Model:
    tensors: Tensors
    origin: Origin
    roles: Mapping[str, Role] = field(default_factory=dict)
    """For the tensors whose files say what they are."""
    side_files: SideFiles = field(default_factory=SideFiles)
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The free text in safetensors headers."""
    missing: tuple[str, ...] = ()
    """Tensors known to be lost. The commit records them."""
    is_adapter: bool = False
    parts: Mapping[str, Model] = field(default_factory=dict)
    """The models in its subfolders, by folder, such as a pipeline's unet. Their side files are among its own."""
    native: Native | None = None
    """Set while the tensors have a trainer's own names and order, which no loader takes."""

    def __post_init__(self) -> None:
        for name in ("tensors", "roles", "metadata", "parts"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @property
    def path(self) -> Path:
        return self.origin.path

    def names_with(self, role: Role) -> set[str]:
        return {name for name in self.tensors if self.roles.get(name) is role}

    def with_origin(self, **changes: object) -> Model:
        return replace(self, origin=replace(self.origin, **changes))  # type: ignore[arg-type]


def placeholder_names(tensors: Tensors) -> list[str]:
    """Return the empty tensors that ZeRO-3 and FSDP save where a parameter was not gathered first."""
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,) and tensor.dtype.is_float]
    is_parameter = any(word in name for name in empty for word in ("weight", "lora_", "base_model."))
    return empty if is_parameter else []
