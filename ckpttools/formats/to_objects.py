"""From a tree to the objects that `torch.load` would give, building only what is known to be harmless."""

from __future__ import annotations

import argparse
import collections
import datetime
import importlib
import pathlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ckpttools.formats.limits import MAX_NESTING, over_limit
from ckpttools.formats.numpy_pickle import numpy_value
from ckpttools.formats.tree import Global, Inert, SavedTensor, Size, Storage
from ckpttools.storage.records import Record
from ckpttools.tensors.to_torch import torch_dtype

# Makers that run no code of the file's choosing, and allocate no more than their arguments hold.
_SAFE_MAKERS: dict[str, Callable[..., Any]] = {
    "argparse.Namespace": argparse.Namespace,
    "builtins.range": range,
    "builtins.slice": slice,
    "collections.Counter": collections.Counter,
    "collections.defaultdict": collections.defaultdict,
    "collections.deque": collections.deque,
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    **{f"{module}.PosixPath": pathlib.Path for module in ("pathlib", "pathlib._local")},
    **{f"{module}.PurePosixPath": pathlib.PurePosixPath for module in ("pathlib", "pathlib._local")},
    "torch.device": torch.device,
    "torch.torch_version.TorchVersion": torch.torch_version.TorchVersion,
    "torch.nn.parameter.Parameter": torch.nn.Parameter,
    "torch.nn.parameter.UninitializedBuffer": torch.nn.parameter.UninitializedBuffer,
    "torch.nn.parameter.UninitializedParameter": torch.nn.parameter.UninitializedParameter,
    "torch._utils._rebuild_sparse_csr_tensor": torch._utils._rebuild_sparse_tensor,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    **{
        f"torch._utils.{name}": getattr(torch._utils, name)
        for name in (
            "_rebuild_meta_tensor_no_storage",
            "_rebuild_nested_tensor",
            "_rebuild_parameter",
            "_rebuild_qtensor",
            "_rebuild_sparse_tensor",
            "_rebuild_tensor_v2",
            "_rebuild_tensor_v3",
        )
        if hasattr(torch._utils, name)
    },
}
_PLAIN_TYPES = {f"builtins.{kind.__name__}": kind for kind in (bool, dict, float, int, list, set, str, tuple)}
_PLAIN_VALUES = _PLAIN_TYPES | {"collections.OrderedDict": collections.OrderedDict, "builtins.Ellipsis": ...}
_QUANTISED_DTYPES = {"QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32", "QUInt4x2": "quint4x2"}
_FROM_TYPE = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_JAGGED = "torch.nested._internal.nested_tensor._rebuild_njt"


class Builder:
    def __init__(self, storages: Mapping[Record, torch.UntypedStorage], allowed: Collection[Any]) -> None:
        """`allowed` holds further classes and functions, or their dotted names."""
        self._storages = storages
        self._allowed = {
            (item if isinstance(item, str) else f"{item.__module__}.{item.__qualname__}"): item for item in allowed
        }
        self._built: dict[int, Any] = {}
        self._recipes: list[Inert] = []
        """Recipes made here, kept so that their ids are not used again."""

    def build(self, value: Any, depth: int = 0) -> Any:
        if value is None or isinstance(value, str | int | float | bytes | bytearray | complex):
            return value
        if id(value) not in self._built:
            if depth > MAX_NESTING:
                path = next((record.file.path for record in self._storages), None)
                raise over_limit(path, f"{MAX_NESTING} levels of nesting")
            self._built[id(value)] = self._make(value, depth + 1)
        return self._built[id(value)]

    def _make(self, value: Any, depth: int) -> Any:
        if isinstance(value, SavedTensor):
            return self._tensor(value, depth)
        if isinstance(value, Storage):
            return self._typed_storage(value)
        if isinstance(value, Global):
            return self._constant(value)
        if isinstance(value, Inert):
            return self._object(value, depth)
        if isinstance(value, Size):
            return torch.Size(value)
        if isinstance(value, tuple | set | frozenset):
            return type(value)(self.build(item, depth) for item in value)
        # Registered before it is filled, since it may hold itself.
        container = self._built[id(value)] = type(value)()
        self._fill(container, value if isinstance(value, list) else [], value if isinstance(value, dict) else {}, depth)
        if isinstance(value, collections.OrderedDict):
            vars(container).update({name: self.build(item, depth) for name, item in vars(value).items()})
        return container

    def _fill(self, target: Any, items: list[Any], entries: dict[Any, Any], depth: int) -> None:
        for item in items:
            target.append(self.build(item, depth))
        for key, item in entries.items():
            target[self.build(key, depth)] = self.build(item, depth)

    def _tensor(self, saved: SavedTensor, depth: int) -> Any:
        storage = self._storages[saved.storage.record]
        tensor = torch.empty(0, dtype=torch_dtype(saved.dtype), device=storage.device)
        tensor.set_(storage, saved.offset, saved.shape, saved.strides)
        tensor.requires_grad_(saved.requires_grad)
        attributes = self.build(saved.attributes, depth)
        if saved.is_parameter or str(saved.subclass) == "torch.nn.parameter.Parameter":
            tensor = torch.nn.Parameter(tensor, saved.requires_grad)
        elif saved.subclass is not None and str(saved.subclass) != "torch.Tensor":
            if str(saved.subclass) not in self._allowed:
                return Inert(saved.subclass, (tensor,), state=attributes)
            tensor = tensor.as_subclass(self._constant(saved.subclass))
        return _with_attributes(tensor, attributes)

    def _marked_tensor(self, name: str, recipe: Inert, depth: int) -> Any:
        """Build a tensor that is no plain array and has a class or attributes of its own. Otherwise return None."""
        if name == "torch._utils._rebuild_parameter_with_state":
            data, requires_grad, _, attributes = self.build(recipe.args, depth)
            is_built = isinstance(data, torch.Tensor)
            return _with_attributes(torch.nn.Parameter(data, requires_grad), attributes) if is_built else None
        if name not in _FROM_TYPE:
            return None
        rebuild, subclass, args, attributes = recipe.args
        if str(rebuild) == _JAGGED:
            parts = self.build(args, depth)[0]
            layout = (parts["values"], parts["offsets"], parts["lengths"], parts["_ragged_idx"])
            return torch.nested.nested_tensor_from_jagged(*layout)
        if str(subclass) in self._allowed and str(rebuild) == "torch._utils._rebuild_wrapper_subclass":
            from_type: Any = torch._tensor._rebuild_from_type_v2
            return from_type(torch._utils._rebuild_wrapper_subclass, *self.build(recipe.args, depth)[1:])
        if str(subclass) == "torch.Tensor" and isinstance(rebuild, Global) and str(rebuild) in _SAFE_MAKERS:
            self._recipes.append(Inert(rebuild, args))
            if isinstance(tensor := self.build(self._recipes[-1], depth), torch.Tensor):
                return _with_attributes(tensor, self.build(attributes, depth))
        return None

    def _typed_storage(self, saved: Storage) -> Any:
        quantised = _QUANTISED_DTYPES.get(saved.saved_class.name.removesuffix("Storage"))
        dtype = getattr(torch, quantised) if quantised else torch_dtype(saved.dtype)
        typed: Any = torch.storage.TypedStorage
        return typed(wrap_storage=self._storages[saved.record], dtype=dtype, _internal=True)

    def _constant(self, name: Global) -> Any:
        if (allowed := self._allowed.get(str(name))) is not None:
            return _import(name) if isinstance(allowed, str) else allowed
        # Not getattr, which would import torch's lazy submodules.
        in_torch = vars(torch).get(name.name) if name.module == "torch" else None
        return in_torch if isinstance(in_torch, torch.dtype | torch.qscheme) else _PLAIN_VALUES.get(str(name), name)

    def _object(self, recipe: Inert, depth: int) -> Any:
        name = str(recipe.maker) if isinstance(recipe.maker, Global) else ""
        if (made := numpy_value(recipe)) is not None or (made := self._marked_tensor(name, recipe, depth)) is not None:
            return made
        args, kwargs = (tuple(self.build(arg, depth) for arg in recipe.args), self.build(recipe.kwargs, depth))
        is_plain = not any(isinstance(arg, Inert | Global | range) for arg in args)
        if name in self._allowed and isinstance(recipe.maker, Global):
            maker = self._constant(recipe.maker)
        elif name in _SAFE_MAKERS and is_plain and (recipe.state is None or name == "argparse.Namespace"):
            maker = _SAFE_MAKERS[name]
        else:
            record = self._built[id(recipe)] = Inert(self.build(recipe.maker, depth), args, kwargs, recipe.via_new)
            record.maker = recipe.maker if isinstance(recipe.maker, Global) else record.maker
            self._fill(record.list_items, recipe.list_items, {}, depth)
            self._fill(record.dict_items, [], recipe.dict_items, depth)
            record.state = self.build(recipe.state, depth)
            return record
        made = maker.__new__(maker, *args, **kwargs) if recipe.via_new else maker(*args)
        self._built[id(recipe)] = made
        self._fill(made, recipe.list_items, recipe.dict_items, depth)
        if recipe.state is not None:
            _set_state(made, self.build(recipe.state, depth))
        return made


def _with_attributes(tensor: torch.Tensor, attributes: Any) -> torch.Tensor:
    for part in attributes if isinstance(attributes, tuple) else (attributes,):
        vars(tensor).update(part or {})
    return tensor


def _import(name: Global) -> Any:
    found: Any = importlib.import_module(name.module)
    for part in name.name.split("."):
        found = getattr(found, part)
    return found


def _set_state(target: Any, state: Any) -> None:
    if restore := getattr(type(target), "__setstate__", None):
        restore(target, state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        setattr(target, name, value)
