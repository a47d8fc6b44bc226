"""What the calls and persistent ids in torch's pickles mean. Anything not named here stays inert."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ckpttools.formats.tree import MAX_RANK, MAX_TENSORS, Global, Inert, SavedTensor, Size, Storage
from ckpttools.formats.unpickle import safe_key, unpickle
from ckpttools.storage.records import Record
from ckpttools.tensors.dtypes import ALL_DTYPES, BY_NAME, UINT8

FindRecord = Callable[[str, int], Record]
"""From a storage's key and its size in bytes to its record."""

_STORAGE_DTYPES = {
    **{dtype.storage_class: dtype for dtype in ALL_DTYPES if dtype.storage_class},
    "UntypedStorage": UINT8,
    # Quantised tensors stay inert, but a legacy file cannot be walked without the size of each storage.
    "QInt8Storage": BY_NAME["int8"],
    "QUInt8Storage": UINT8,
    "QInt32Storage": BY_NAME["int32"],
    "QUInt4x2Storage": UINT8,
    "QUInt2x4Storage": UINT8,
}
# A view with strides of 0 has more elements than its storage. Real ones are masks and position ids.
_MAX_EXPANDED_ELEMENTS = 1 << 31


class TorchUnpickler:
    """Reads the pickles of one file, which share its storages."""

    def __init__(self, find_record: FindRecord) -> None:
        self.storages: dict[str, Storage] = {}
        self._find_record = find_record

    def load(self, data: bytes, start: int = 0) -> tuple[Any, int]:
        """The value of the pickle at `start`, and the position after it."""
        return unpickle(data, start, _call, self._persistent)

    def _persistent(self, identifier: Any) -> Any:
        kind, *fields = identifier
        if kind == "module":  # Legacy files keep a module class's source code beside it.
            return fields[0]
        storage_class, key, device, count, *view = fields
        if kind != "storage" or not isinstance(storage_class, Global) or not isinstance(key, str) or any(view):
            raise ValueError("a persistent id is not a whole storage")
        dtype = _STORAGE_DTYPES[storage_class.name]
        nbytes = _counts((count,))[0] * dtype.itemsize
        storage = self.storages.get(key)
        if storage is None:
            if len(self.storages) == MAX_TENSORS:
                raise ValueError(f"it has more than the limit of {MAX_TENSORS:,} storages")
            if not isinstance(device, str):
                raise TypeError("a device is not a name")
            storage = self.storages[key] = Storage(self._find_record(key, nbytes), dtype, device, storage_class)
        elif storage.nbytes != nbytes or (nbytes and storage.dtype is not dtype):
            raise ValueError(f"storage {key} is described in two ways")
        elif storage.dtype is not dtype:  # torch lets tensors of any dtype share an empty storage.
            return Storage(storage.record, dtype, storage.device, storage_class)
        return storage


def _call(maker: Any, args: tuple[Any, ...]) -> Any:
    if isinstance(maker, Global):
        builder = _BUILDERS.get((maker.module, maker.name))
        if builder is not None and (value := builder(*args)) is not NotImplemented:
            return value
    elif not isinstance(maker, Inert):
        raise TypeError(f"a {type(maker).__name__} is called")
    return Inert(maker, args)


def _counts(values: Any) -> tuple[int, ...]:
    if len(values) > MAX_RANK:
        raise ValueError(f"a tensor has more than the limit of {MAX_RANK} dimensions")
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 63:
            raise ValueError("a size is not a whole number in range")
    return tuple(values)


def _tensor_v3(
    storage: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any, _: Any, dtype: Any, metadata: Any = None
) -> Any:
    if not isinstance(storage, Storage):
        return NotImplemented
    if isinstance(dtype, Global):
        dtype = BY_NAME.get(dtype.name)
    elif dtype is not storage.dtype:
        raise TypeError("a dtype is not one of torch's")
    # The metadata flags a conjugated or negated view, whose stored bytes are not its values.
    if dtype is None or (isinstance(metadata, dict) and any(metadata.values())):
        return NotImplemented
    tensor = SavedTensor(storage, dtype, _counts((offset,))[0], _counts(shape), _counts(strides))
    if tensor.numel > max(tensor.base.numel, _MAX_EXPANDED_ELEMENTS):
        raise ValueError(f"a view expands past the limit of {_MAX_EXPANDED_ELEMENTS:,} elements")
    tensor.requires_grad = requires_grad is True
    return tensor


def _tensor_v2(
    storage: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any = False, _: Any = None, metadata: Any = None
) -> Any:
    if not isinstance(storage, Storage):
        return NotImplemented
    return _tensor_v3(storage, offset, shape, strides, requires_grad, None, storage.dtype, metadata)


def _parameter(data: Any, requires_grad: Any, _: Any, attributes: Any = None) -> Any:
    if not isinstance(data, SavedTensor):
        return NotImplemented
    tensor = SavedTensor(data.storage, data.dtype, data.offset, data.shape, data.strides)
    tensor.is_parameter, tensor.requires_grad, tensor.attributes = True, requires_grad is True, attributes
    return tensor


def _tensor_with_attributes(rebuild: Any, subclass: Any, args: Any, attributes: Any) -> Any:
    is_dense = isinstance(rebuild, Global) and rebuild.name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3")
    tensor = _call(rebuild, tuple(args)) if is_dense and isinstance(subclass, Global) else None
    if not isinstance(tensor, SavedTensor):
        return NotImplemented
    tensor.subclass, tensor.attributes = subclass, attributes
    return tensor


def _ordered_dict(pairs: Any = ()) -> Any:
    return OrderedDict((safe_key(key), value) for key, value in pairs) if pairs else OrderedDict()


def _from_bytes(kind: type[bytes] | type[bytearray]) -> Callable[..., Any]:
    def build(source: Any = b"", encoding: Any = None) -> Any:
        if isinstance(source, str) and encoding in ("latin1", "latin-1"):
            return kind(source.encode("latin1"))
        return kind(source) if isinstance(source, bytes) else NotImplemented

    return build


_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch._utils", "_rebuild_tensor"): _tensor_v2,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor_v2,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor_v3,
    ("torch._utils", "_rebuild_parameter"): _parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): _parameter,
    ("torch._tensor", "_rebuild_from_type_v2"): _tensor_with_attributes,
    ("torch._tensor", "_rebuild_from_type"): _tensor_with_attributes,
    ("torch", "Size"): lambda sizes=(): Size(_counts(sizes)),
    ("collections", "OrderedDict"): _ordered_dict,
    ("builtins", "set"): lambda items=(): set(map(safe_key, items)),
    ("builtins", "frozenset"): lambda items=(): frozenset(map(safe_key, items)),
    ("builtins", "complex"): complex,
    ("builtins", "bytes"): _from_bytes(bytes),
    ("builtins", "bytearray"): _from_bytes(bytearray),
    ("_codecs", "encode"): _from_bytes(bytes),
}
