"""The merged model while it is being planned."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.names import BaseNames
from ckpttools.errors import MismatchError
from ckpttools.fixes import Fix, UseOption, steps_of
from ckpttools.log import Log
from ckpttools.models.config import Config
from ckpttools.models.families.family import Family
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.tensors.stream import same_values


@dataclass(frozen=True)
class MergeRules:
    base_is_residual: bool = False
    trust_base: bool = False
    require_trained_rows: bool = False
    weight: float = 1.0
    """Multiplies the adapter's updates. What it saved whole is taken whole."""


@dataclass(frozen=True)
class Change:
    """What one adapter makes of one tensor."""

    original: LazyTensor | None
    """The base's, if it has one."""
    saved: LazyTensor | None
    """The adapter's own copy, if that is what it starts from."""
    start: LazyTensor
    """Before the update, at the training's size."""
    result: LazyTensor
    has_token_rows: bool = False

    @cached_property
    def replaces_base(self) -> bool:
        """False also for a frozen copy, which PEFT saves of an embedding that it adapts."""
        return self.saved is not None and not (self.original and same_values(self.saved, self.original))

    @property
    def is_trained(self) -> bool:
        return self.result is not self.start or self.replaces_base


@dataclass
class Draft:
    """The working state of one merge, which only this package changes."""

    adapter: Adapter
    base_path: Path
    tensors: TensorMap
    """Under the base's names. Those that changed are not yet rounded to the output's dtype."""
    config: Config
    rules: MergeRules
    log: Log
    family: Family = field(init=False)
    """That of the base."""
    names: BaseNames = field(init=False)
    changes: dict[LazyTensor, LazyTensor] = field(default_factory=dict)
    """For each result of a low-rank update, the weight that it started from."""
    originals: TensorMap = field(init=False)
    """The base's tensors, with its layers repeated as the adapter asks."""
    by_name: dict[str, Change] = field(default_factory=dict)
    """For each tensor that may differ from the base's, and for a tied head that the files leave out."""
    missing_prefix: str = ""
    """What the adapter's names have in front of those of a base that was saved as the bare model."""

    def __post_init__(self) -> None:
        self.family = Family(deepcopy(self.config))
        self.originals = dict(self.tensors)
        self.index_names()

    def index_names(self, as_they_are: Collection[str] = ()) -> None:
        """Look at the tensors' names anew. Those in `as_they_are` are names in memory already."""
        from_memory = self.adapter.config.is_from_memory
        self.names = BaseNames(self.tensors, self.family, from_memory=from_memory, as_they_are=as_they_are)

    def parameters_of(self, module: str) -> list[str]:
        """Return the parameters of the module that the adapter targets. A bare name matches only where it exists."""
        named = self.adapter.config.parameters_of(module)
        present = [name for name in named if self.names.find(f"{module}.{name}")]
        return present if present or self.names.find(f"{module}.weight") else named

    def require(self, name: str) -> str:
        if (found := self.names.find(name)) is None:
            raise self.absent(name)
        return found

    def absent(self, name: str) -> MismatchError:
        return self.wrong_base(
            f"it changes {name}, which the base does not have",
            UseOption("If it is the right one, and transformers renames its tensors on loading, add {}.", "use_peft"),
        )

    def misshapen(self, name: str, wanted: Sequence[int], found: Sequence[int]) -> MismatchError:
        return self.wrong_base(f"it needs {name} to have shape {list(wanted)}, but the base's is {list(found)}")

    def wrong_base(self, evidence: str, other_fix: Fix = ()) -> MismatchError:
        named = self.adapter.config.fields.get("base_model_name_or_path")
        hint = f" (its config names {named})" if named else ""
        return MismatchError(
            "wrong_base",
            f"The adapter in {self.adapter.model.path} does not fit {self.base_path}: {evidence}.",
            (UseOption(f"Pass {{}} the model that it was trained on{hint}.", "base"), *steps_of(other_fix)),
            self.base_path,
        )
