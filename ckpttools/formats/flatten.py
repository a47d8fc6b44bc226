"""The tensors of a tree, under dotted names."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttools.errors import UnsupportedError
from ckpttools.formats.tree import MAX_NESTING, MAX_TENSORS, Global, Inert, SavedTensor, Storage
from ckpttools.tensors.lazy import LazyTensor, TensorMap

# A pickle can name one container many times, and so describe an exponentially large tree in a few bytes.
_MAX_REVISITS = 20_000
# How `nn.Module` keeps its parts; a state dict's names pass over these.
_MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")


@dataclass
class Flattened:
    tensors: TensorMap = field(default_factory=dict)
    """Tied names hold one object."""
    others: list[str] = field(default_factory=list)
    """Names of the entries that hold no tensor."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Names of tensors that are not one dense range, each with its kind."""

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
    """A file that is one bare tensor gives the name `tensor`."""
    walker = _Walker(path)
    walker.visit(tree, "", ())
    return walker.result


class _Walker:
    def __init__(self, path: Path) -> None:
        self.result = Flattened()
        self._path = path
        self._tied: dict[object, LazyTensor] = {}
        self._barren: set[int] = set()
        self._fruitful: set[int] = set()
        self._revisits = 0

    def visit(self, value: Any, name: str, ancestors: tuple[int, ...]) -> bool:
        """Returns whether `value` held a tensor."""
        self._revisits += id(value) in self._fruitful
        if self._revisits > _MAX_REVISITS or len(ancestors) > MAX_NESTING or len(self.result.tensors) > MAX_TENSORS:
            message = f"{self._path} has too many levels, tensors or repeats (see the limits in the manual)."
            raise UnsupportedError("limit", message, "Check that it is a checkpoint.", self._path)
        if isinstance(value, LazyTensor):
            self._add(name or "tensor", value)
            return True
        if kind := _unreadable_kind(value):
            self.result.unreadable[name or "tensor"] = kind
            return True
        if id(value) in ancestors or id(value) in self._barren:
            return False
        found, barren_names = False, []
        for key, child in _children(value):
            child_name = f"{name}.{key}" if name and key else name or key
            if self.visit(child, child_name, (*ancestors, id(value))):
                found = True
            elif key:
                barren_names.append(child_name)
        if found:
            self.result.others += [] if id(value) in self._fruitful else barren_names
            self._fruitful.add(id(value))
        else:
            self._barren.add(id(value))
        return found

    def _add(self, name: str, tensor: LazyTensor) -> None:
        if name in self.result.tensors:
            message = f"{self._path} holds two tensors that would both be named {name!r}."
            raise UnsupportedError("unsupported", message, "Choose one part of it with `--key`.", self._path)
        identity = tensor.identity if isinstance(tensor, SavedTensor) else tensor
        self.result.tensors[name] = self._tied.setdefault(identity, tensor)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(_key_text(key), child) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return [(str(index), child) for index, child in enumerate(value)]
    if not isinstance(value, Inert):
        return []
    if isinstance(value.state, dict) and all(key in value.state for key in _MODULE_CONTAINERS):
        return [("", value.state[key]) for key in _MODULE_CONTAINERS]
    return [("", part) for part in (value.dict_items, value.list_items, value.state, value.args) if part]


def _key_text(key: object) -> str:
    return str(key) if isinstance(key, str | int | float | tuple) else type(key).__name__


def _unreadable_kind(value: object) -> str | None:
    if not (isinstance(value, Inert) and isinstance(value.maker, Global)):
        return None
    if not (value.maker.module.startswith("torch") and value.maker.name.startswith("_rebuild_")):
        return None
    kind = value.maker.name.removeprefix("_rebuild_")
    if kind.startswith("tensor_v") and value.args and isinstance(value.args[0], Storage):
        return "conjugated, negated or sub-byte"
    return {"qtensor": "quantised"}.get(kind, kind.replace("_tensor", "").replace("_", " "))
