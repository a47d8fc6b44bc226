"""One mended file: what is whole is kept, what can be had elsewhere is put back, and the rest is left out."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ckpttools.formats.flatten import tensors_within
from ckpttools.formats.limits import MAX_NESTING
from ckpttools.formats.plan import FilePlan, plan_copy
from ckpttools.formats.safetensors import plan_safetensors
from ckpttools.formats.survey import Survey
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.formats.tree import Inert, SavedTensor, Size
from ckpttools.formats.wrappers import unreadable_kind
from ckpttools.tensors.lazy import Cast, LazyTensor, TensorMap, Window

Status = Literal["exact", "reduced_precision", "lost"]
_LOST = object()


@dataclass(frozen=True)
class TensorOutcome:
    file: Path
    name: str
    status: Status
    detail: str = ""
    """Where it was recovered from, or why it is lost; empty if it was simply kept."""
    nbytes: int = 0
    """What was recovered of it."""

    @property
    def is_optimizer_state(self) -> bool:
        return bool(re.search(r"(^|[._])state\.(\d+|\*)", self.name))


@dataclass
class RepairPlan:
    files: dict[str, FilePlan] = field(default_factory=dict)
    tensors: list[TensorOutcome] = field(default_factory=list)
    lost_files: list[Path] = field(default_factory=list)
    """Nothing could be had of these, not even the names of their tensors."""
    actions: list[str] = field(default_factory=list)


def outcomes(survey: Survey, refills: TensorMap, source: str = "") -> list[TensorOutcome]:
    found = []
    for name, tensor in survey.tensors.items():
        if name in refills:
            is_widened = isinstance(new := refills[name], Cast) and new.base.dtype.itemsize < new.dtype.itemsize
            status: Status = "reduced_precision" if is_widened else "exact"
            found.append(TensorOutcome(survey.file.path, name, status, f"from {source}", new.nbytes))
        elif why := survey.why_lost(tensor):
            found.append(TensorOutcome(survey.file.path, name, "lost", why))
        else:
            detail = "its checksum was cut off" if tensor.numel and survey.has_lost_checksum(tensor) else ""
            detail = "suspect: a long run of zeros" if tensor in survey.holes or name in survey.blank else detail
            found.append(TensorOutcome(survey.file.path, name, "exact", detail, tensor.nbytes))
    return found


def plan_mended(survey: Survey, refills: TensorMap) -> FilePlan:
    """`refills` replace tensors by name. A sound file with none is copied byte for byte."""
    if survey.is_sound and not refills:
        return plan_copy(survey.file)
    if survey.format != "safetensors":
        return plan_torch_file(mended_tree(survey, refills), keep_views=True)
    kept = {
        name: refills.get(name, t) for name, t in survey.tensors.items() if name in refills or not survey.why_lost(t)
    }
    return plan_safetensors(kept, survey.metadata)


def mended_tree(survey: Survey, refills: TensorMap) -> Any:
    """A lost tensor's key is dropped; in a list, None keeps its place."""
    chosen: dict[object, Any] = {_identity(survey.tensors[name]): tensor for name, tensor in refills.items()}
    named = {_identity(tensor): tensor for tensor in survey.tensors.values()}

    def mend(tensor: SavedTensor) -> Any:
        if tensor.identity not in chosen:
            record = tensor.storage.record
            if survey.why_lost(named.get(tensor.identity, tensor)):
                chosen[tensor.identity] = _LOST
            elif survey.is_whole(record) and record not in survey.corrupt | survey.absent:
                return tensor
            else:  # Its storage is cut further on, so it takes one of its own.
                chosen[tensor.identity] = Window(tensor, 0, tensor.shape)
        return chosen[tensor.identity]

    tree = _TreeCopier(mend, lambda tensor: bool(survey.why_lost(tensor))).copy(survey.tree, 0)
    return None if tree is _LOST else tree


def _identity(tensor: LazyTensor) -> object:
    return tensor.identity if isinstance(tensor, SavedTensor) else tensor


class _TreeCopier:
    def __init__(self, mend: Callable[[SavedTensor], Any], is_lost: Callable[[LazyTensor], bool]) -> None:
        self._mend = mend
        self._is_lost = is_lost
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, SavedTensor):
            return self._mend(value)
        if self._lacks_a_part(value):
            return _LOST
        if depth > MAX_NESTING or isinstance(value, Size) or not isinstance(value, dict | list | tuple | Inert):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy_container(value, depth + 1)
        return self._copies[id(value)]

    def _lacks_a_part(self, value: Any) -> bool:
        """torch cannot rebuild a sparse or distributed tensor from some of its parts."""
        is_whole_or_nothing = isinstance(value, LazyTensor) or (isinstance(value, Inert) and unreadable_kind(value))
        return bool(is_whole_or_nothing) and any(self._is_lost(part) for _, part in tensors_within(value, ""))

    def _copy_container(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            return tuple(self._items(value, depth))
        made: Any = replace(value) if isinstance(value, Inert) else type(value)()
        self._copies[id(value)] = made
        if isinstance(value, Inert):
            made.args, made.list_items = tuple(self._items(value.args, depth)), self._items(value.list_items, depth)
            made.dict_items, made.state = self._items((value.dict_items, value.state), depth)
        elif isinstance(value, list):
            made += self._items(value, depth)
        else:
            entries = {key: self.copy(item, depth) for key, item in value.items()}
            made.update((key, item) for key, item in entries.items() if item is not _LOST)
            if isinstance(value, OrderedDict):
                vars(made).update(vars(value))
        return made

    def _items(self, items: Any, depth: int) -> list[Any]:
        return [None if (copied := self.copy(item, depth)) is _LOST else copied for item in items]
