"""A tree to a pickle that `torch.load` reads. Protocol 2, the only one that `weights_only=True` takes whole."""

from __future__ import annotations

import struct
from _compat_pickle import REVERSE_IMPORT_MAPPING, REVERSE_NAME_MAPPING
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ckpttools.errors import UnsupportedError
from ckpttools.formats.limits import MAX_NESTING
from ckpttools.formats.tree import Global, Inert, SavedTensor, Size, Storage
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.strided import contiguous_strides

_UNTYPED = Global("torch.storage", "UntypedStorage")
_ORDERED_DICT = Global("collections", "OrderedDict")


@dataclass(frozen=True, slots=True)
class _StorageOf:
    contents: LazyTensor


def pickle_tree(tree: Any, *, keep_views: bool) -> tuple[bytes, list[LazyTensor]]:
    """The pickle, and the contents of the storages that it calls "0", "1" and so on.

    With `keep_views`, a `SavedTensor` is written as it was read: storage, strides, device and class. Every other
    lazy tensor becomes a plain contiguous CPU tensor with a storage of its own.
    """
    pickler = _Pickler(keep_views)
    pickler.save(tree, 0)
    return b"\x80\x02" + pickler.out + b".", list(pickler.storage_keys)


class _Pickler:
    def __init__(self, keep_views: bool) -> None:
        self.out = bytearray()
        self.storage_keys: dict[LazyTensor, str] = {}
        self._keep_views = keep_views
        # Holds the value too, so that its id is not reused.
        self._memo: dict[object, tuple[int, object]] = {}
        self._memo_length = 0

    def save(self, value: Any, depth: int) -> None:
        if value is None or isinstance(value, bool):
            self.out += b"N" if value is None else b"\x88" if value else b"\x89"
        elif isinstance(value, int):
            self._save_int(value)
        elif isinstance(value, float):
            self.out += b"G" + struct.pack(">d", value)
        elif isinstance(value, _StorageOf):
            self._save_storage(value.contents, depth)
        elif (known := self._memo.get(_memo_key(value))) is not None:
            self.out += b"h" + bytes([known[0]]) if known[0] < 256 else b"j" + struct.pack("<I", known[0])
        elif depth > MAX_NESTING:
            message = f"The data is nested deeper than the limit of {MAX_NESTING} levels."
            raise UnsupportedError("limit", message, "Write the tensors alone with `ckpt convert`.")
        else:
            self._save_object(value, depth + 1)

    def _save_int(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += b"K" + bytes([value])
        elif -(1 << 31) <= value < 1 << 31:
            self.out += b"J" + struct.pack("<i", value)
        else:
            raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            self.out += (b"\x8a" + bytes([len(raw)]) if len(raw) < 256 else b"\x8b" + struct.pack("<i", len(raw))) + raw

    def _save_object(self, value: Any, depth: int) -> None:
        if isinstance(value, str):
            raw = value.encode("utf-8", "surrogatepass")
            self.out += b"X" + struct.pack("<I", len(raw)) + raw
            self._remember(value)
        elif isinstance(value, Global):
            spelled = (REVERSE_IMPORT_MAPPING.get(value.module, value.module), value.name)
            module, name = REVERSE_NAME_MAPPING.get((value.module, value.name), spelled)
            self.out += f"c{module}\n{name}\n".encode()
            self._remember(value)
        elif type(value) is tuple:
            self._save_marked(value, b"t", depth)
            self._remember(value)
        elif type(value) is list or type(value) is dict:
            self.out += b"]" if type(value) is list else b"}"
            self._remember(value)
            self._save_items(value, depth)
        elif isinstance(value, Storage):
            self._save_storage(value, depth)
        else:
            self._save_recipe(value, self._recipe(value), depth)

    def _save_recipe(self, value: Any, recipe: Inert, depth: int) -> None:
        if recipe.kwargs:  # Protocol 2 has no opcode for these.
            self.save(Global("copyreg", "__newobj_ex__"), depth)
            self._save_marked((recipe.maker, recipe.args, recipe.kwargs), b"tR", depth)
        else:
            self.save(recipe.maker, depth)
            self._save_marked(recipe.args, b"t\x81" if recipe.via_new else b"tR", depth)
        self._remember(value)
        self._save_items(recipe.list_items, depth)
        self._save_items(recipe.dict_items, depth)
        if recipe.state is not None:
            self.save(recipe.state, depth)
            self.out += b"b"

    def _save_items(self, items: list[Any] | dict[Any, Any], depth: int) -> None:
        if items and isinstance(items, list):
            self._save_marked(items, b"e", depth)
        elif items and isinstance(items, dict):
            self._save_marked((part for pair in items.items() for part in pair), b"u", depth)

    def _save_marked(self, values: Iterable[Any], closing: bytes, depth: int) -> None:
        self.out += b"("
        for value in values:
            self.save(value, depth)
        self.out += closing

    def _save_storage(self, contents: LazyTensor, depth: int) -> None:
        key = self.storage_keys.setdefault(contents, str(len(self.storage_keys)))
        if isinstance(contents, Storage):
            fields = (contents.saved_class, key, "cpu" if contents.is_cpu_copy else contents.device, contents.numel)
        elif contents.dtype.storage_class:
            fields = (Global("torch", contents.dtype.storage_class), key, "cpu", contents.numel)
        else:
            fields = (_UNTYPED, key, "cpu", contents.nbytes)
        self._save_marked(("storage", *fields), b"tQ", depth)

    def _remember(self, value: object) -> None:
        index = self._memo_length
        self._memo_length += 1
        self._memo[_memo_key(value)] = (index, value)
        self.out += b"q" + bytes([index]) if index < 256 else b"r" + struct.pack("<I", index)

    def _recipe(self, value: Any) -> Inert:
        if isinstance(value, Inert):
            return value
        if isinstance(value, SavedTensor) and self._keep_views:
            return _saved_tensor_recipe(value)
        if isinstance(value, LazyTensor):
            layout = (0, value.shape, contiguous_strides(value.shape), False)
            return _tensor_recipe(value, value, layout, is_typed=value.dtype.storage_class is not None)
        if isinstance(value, OrderedDict):
            return Inert(_ORDERED_DICT, dict_items=value, state=vars(value) or None)
        if isinstance(value, Size):
            return Inert(Global("torch", "Size"), (tuple(value),))
        if isinstance(value, bytes):
            return Inert(Global("_codecs", "encode"), (value.decode("latin1"), "latin1"))
        maker = Global("builtins", type(value).__name__)
        if isinstance(value, set | frozenset):
            return Inert(maker, (list(value),))
        if isinstance(value, bytearray):
            return Inert(maker, (bytes(value),))
        if isinstance(value, complex):
            return Inert(maker, (value.real, value.imag))
        raise TypeError(f"a {type(value).__name__} cannot be part of a tree")


def _memo_key(value: object) -> object:
    return value if isinstance(value, str | Global) else id(value)


def _no_hooks() -> Inert:
    return Inert(_ORDERED_DICT)


def _tensor_recipe(tensor: LazyTensor, contents: LazyTensor, layout: tuple[Any, ...], *, is_typed: bool) -> Inert:
    args = (_StorageOf(contents), *layout, _no_hooks())
    if is_typed:
        return Inert(Global("torch._utils", "_rebuild_tensor_v2"), args)
    return Inert(Global("torch._utils", "_rebuild_tensor_v3"), (*args, Global("torch", tensor.dtype.name)))


def _saved_tensor_recipe(tensor: SavedTensor) -> Inert:
    layout = (tensor.offset, tensor.shape, tensor.strides, tensor.requires_grad and not tensor.is_parameter)
    is_typed = tensor.storage.saved_class != _UNTYPED
    plain = _tensor_recipe(tensor, tensor.storage, layout, is_typed=is_typed)
    if tensor.storage.is_cpu_copy:
        move = (plain, Global("torch", tensor.dtype.name), tensor.storage.device, layout[-1])
        plain = Inert(Global("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"), move)
    if tensor.is_parameter:
        args = (plain, tensor.requires_grad, _no_hooks())
        if tensor.attributes is None:
            return Inert(Global("torch._utils", "_rebuild_parameter"), args)
        return Inert(Global("torch._utils", "_rebuild_parameter_with_state"), (*args, tensor.attributes))
    if tensor.subclass is None:
        return plain
    rebuild = Global("torch._tensor", "_rebuild_from_type_v2")
    return Inert(rebuild, (plain.maker, tensor.subclass, plain.args, tensor.attributes))
