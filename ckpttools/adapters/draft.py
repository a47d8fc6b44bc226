"""The merged model while it is being planned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.names import BaseNames
from ckpttools.errors import MismatchError
from ckpttools.layouts.model_config import Config
from ckpttools.tensors.lazy import LazyTensor, TensorMap


@dataclass(frozen=True)
class MergeRules:
    base_is_residual: bool = False
    trust_base: bool = False
    require_trained_rows: bool = False


@dataclass
class Draft:
    adapter: Adapter
    base_path: Path
    tensors: TensorMap
    """Under the base's names. Those that changed are not yet rounded to the output's dtype."""
    config: Config
    rules: MergeRules
    names: BaseNames = field(init=False)
    changes: dict[LazyTensor, LazyTensor] = field(default_factory=dict)
    """For each result of a low-rank update, the weight that it started from."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.names = BaseNames(self.tensors)

    def require(self, name: str) -> str:
        if (found := self.names.find(name)) is None:
            raise self.absent(name)
        return found

    def absent(self, name: str) -> MismatchError:
        return self.wrong_base(
            f"it changes {name}, which the base does not have",
            " If it is the right one, and transformers renames its tensors on loading, add `--use-peft`.",
        )

    def misshapen(self, name: str, wanted: Sequence[int], found: Sequence[int]) -> MismatchError:
        return self.wrong_base(f"it needs {name} to have shape {list(wanted)}, but the base's is {list(found)}")

    def wrong_base(self, evidence: str, other_fix: str = "") -> MismatchError:
        named = self.adapter.config.fields.get("base_model_name_or_path")
        return MismatchError(
            "wrong_base",
            f"The adapter in {self.adapter.checkpoint.path} does not fit {self.base_path}: {evidence}.",
            f"Pass `--base` the model that it was trained on{f' (its config names {named})' if named else ''}."
            + other_fix,
            self.base_path,
        )
