"""The tensors of a tree, under dotted names."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttools.errors import UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.formats.limits import MAX_NESTING, MAX_TENSORS, over_limit
from ckpttools.formats.numpy_pickle import is_float_matrix
from ckpttools.formats.tree import Global, Inert, SavedTensor, Size
from ckpttools.formats.wrappers import unreadable_kind
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.wording import listed

# A pickle can name one container many times, and so describe an exponentially large tree in a few bytes.
_MAX_REVISITS = 100_000
# How `nn.Module` keeps its parts; a state dict's names pass over these.
_MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")
_LEAVES = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, Size, Global})
_LONGEST_NAME = 1000
_POSITIONS = re.compile(r"\.\d+(?=\.|$)")


@dataclass
class Flattened:
    tensors: TensorMap = field(default_factory=dict)
    """Tied names hold one object."""
    others: list[str] = field(default_factory=list)
    """Names of the entries that hold no tensor."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Names of tensors that are not one dense range, each with its kind."""
    parts: dict[str, TensorMap] = field(default_factory=dict)
    """For each unreadable tensor, the dense tensors that it is made of."""
    attached: TensorMap = field(default_factory=dict)
    """Tensors that no state dict would list, such as attributes of a parameter and keys of a dict."""
    arrays: list[str] = field(default_factory=list)
    """Names of numpy matrices of floats, which may be weights."""

    def omissions(self) -> list[str]:
        """Return warnings that name whatever is not among the tensors."""
        reasons = ("as they are not tensors", self.others), ("as no state dict would list these tensors", self.attached)
        return [f"Left out, {reason}: {listed(names)}." for reason, names in reasons if names]

    def require_readable(self, path: Path) -> TensorMap:
        for name, kind in self.unreadable.items():
            raise UnsupportedError(
                "unsupported",
                f"{path} holds {name!r} as a {kind} tensor, which is not a plain array.",
                "Load the file with torch, make that tensor dense, and save it again.",
                path,
            )
        return self.tensors


def flatten(tree: Any, path: Path) -> Flattened:
    """Name the tensors of a tree as a state dict would. A file that is one bare tensor gives the name `tensor`."""
    walker = _Walker(path)
    walker.visit(tree, "")
    return walker.finish()


def tensors_within(value: Any, name: str, seen: set[int] | None = None) -> Iterator[tuple[str, LazyTensor]]:
    """Yield every tensor that can be reached from `value` once, however deep it lies. Names may repeat."""
    seen = set() if seen is None else seen
    pending = [(name, value)]
    while pending:
        name, value = pending.pop()
        if type(value) in _LEAVES or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, LazyTensor):
            yield name or "tensor", value
        for key, child in reversed([*_children(value), *_attachments(value)]):
            pending.append((_joined(name, key) if len(name) < _LONGEST_NAME else name, child))


def add_under_free_name(tensors: TensorMap, name: str, tensor: LazyTensor) -> None:
    while name in tensors:
        name = f"{name}#{len(tensors)}"
    tensors[name] = tensor


class _Walker:
    def __init__(self, path: Path) -> None:
        self._result = Flattened()
        self._path = path
        self._tied: dict[object, LazyTensor] = {}
        self._ancestors: set[int] = set()
        self._barren: set[int] = set()
        self._fruitful: set[int] = set()
        self._revisits = 0
        self._attachments: list[tuple[str, Any]] = []

    def visit(self, value: Any, name: str) -> bool:
        """Return whether `value` held a tensor."""
        if isinstance(value, LazyTensor):
            self._add(name or "tensor", value)
            return True
        if id(value) in self._ancestors or id(value) in self._barren:
            return False
        is_repeat = id(value) in self._fruitful
        self._revisits += is_repeat
        if self._revisits > _MAX_REVISITS:
            raise over_limit(self._path, f"{_MAX_REVISITS:,} repeated mentions of containers of tensors")
        if len(self._ancestors) > MAX_NESTING:
            raise over_limit(self._path, f"{MAX_NESTING} levels of nesting")
        if isinstance(value, Inert) and (kind := unreadable_kind(value)):
            self._add_unreadable(name or "tensor", value, kind)
            return True
        if not is_repeat:
            self._attachments += [(_joined(name, key), child) for key, child in _attachments(value)]
        self._ancestors.add(id(value))
        found, barren_names = False, []
        for key, child in _children(value):
            child_name = f"{name}.{key}" if name and key else name or key
            if type(child) not in _LEAVES and self.visit(child, child_name):
                found = True
            elif key:
                barren_names.append(child_name)
        self._ancestors.remove(id(value))
        if found:
            self._result.others += [] if is_repeat else barren_names
        elif isinstance(value, Inert) and is_float_matrix(value):
            self._result.arrays.append(name or "array")
        (self._fruitful if found else self._barren).add(id(value))
        return found

    def finish(self) -> Flattened:
        result, seen = self._result, self._barren | self._fruitful
        for name, value in self._attachments:
            for inner_name, tensor in tensors_within(value, name, seen):
                if tensor.numel and _identity(tensor) not in self._tied:
                    self._tied[_identity(tensor)] = tensor
                    add_under_free_name(result.attached, inner_name, tensor)
        return result

    def _add(self, name: str, tensor: LazyTensor) -> None:
        tensors = self._result.tensors
        if name in tensors:
            message = f"{self._path} holds two tensors that would both be named {name!r}."
            fix = UseOption("Choose one part of it with {}.", "key", otherwise="Use `ckpt convert --key`.")
            raise UnsupportedError("unsupported", message, fix, self._path)
        if len(tensors) == MAX_TENSORS:
            raise over_limit(self._path, f"{MAX_TENSORS:,} tensors")
        tensors[name] = self._tied.setdefault(_identity(tensor), tensor)
        if isinstance(tensor, SavedTensor) and tensor.attributes:
            self._attachments.append((name, tensor.attributes))

    def _add_unreadable(self, name: str, recipe: Inert, kind: str) -> None:
        self._result.unreadable[name] = kind
        parts = self._result.parts.setdefault(name, {})
        for part_name, tensor in tensors_within(recipe, name):
            # Positions among the arguments of a rebuild function mean nothing to the user.
            suffix = _POSITIONS.sub("", part_name[len(name) :]) or f".part{len(parts)}"
            add_under_free_name(parts, name + suffix, tensor)
        self._fruitful.add(id(recipe))


def _identity(tensor: LazyTensor) -> object:
    return tensor.identity if isinstance(tensor, SavedTensor) else tensor


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name and key else name or key


def _children(value: Any) -> list[tuple[str, Any]]:
    """Return the parts of a value that a state dict names."""
    if isinstance(value, dict):
        return [(key if type(key) is str else _key_text(key), child) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return [(str(index), child) for index, child in enumerate(value)]
    if not isinstance(value, Inert):
        return []
    if _is_module(value):
        return [("", value.state[key]) for key in _MODULE_CONTAINERS]
    return [("", part) for part in (value.dict_items, value.list_items, value.state, value.args) if part]


def _attachments(value: Any) -> list[tuple[str, Any]]:
    """Return every other part of a value that could hold a tensor."""
    found: list[tuple[str, Any]] = []
    if isinstance(value, dict):
        found = [("key", key) for key in value if type(key) not in _LEAVES]
        found += vars(value).items() if isinstance(value, OrderedDict) else ()
    elif isinstance(value, set | frozenset):
        found = [("member", member) for member in value]
    elif isinstance(value, SavedTensor):
        found = [("", value.attributes)]
    elif isinstance(value, Inert):
        found = [("", value.maker), *((_key_text(key), child) for key, child in value.kwargs.items())]
        if _is_module(value):
            found += [(_key_text(key), child) for key, child in value.state.items() if key not in _MODULE_CONTAINERS]
            found += [("", value.dict_items), ("", value.list_items), ("", value.args)]
    return [(key, child) for key, child in found if type(child) not in _LEAVES]


def _is_module(recipe: Inert) -> bool:
    return isinstance(recipe.state, dict) and all(key in recipe.state for key in _MODULE_CONTAINERS)


def _key_text(key: object) -> str:
    return str(key) if isinstance(key, str | int | float | tuple) else type(key).__name__
