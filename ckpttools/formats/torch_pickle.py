"""What the calls and persistent ids in torch's pickles mean. Anything not named here stays inert."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ckpttools.errors import UnsupportedError
from ckpttools.formats.limits import MAX_RANK, MAX_TENSORS, over_limit
from ckpttools.formats.numpy_pickle import numpy_value
from ckpttools.formats.tree import Global, Inert, InlineRecord, SavedTensor, Size, Storage
from ckpttools.formats.unpickle import PickleFeatureError, PickleLimitError, safe_key, unpickle
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.dtypes import ALL_DTYPES, BFLOAT16, BY_NAME, FLOAT32, UINT8, Array, DType, from_float32
from ckpttools.tensors.strided import contiguous_strides

FindRecord = Callable[[str, int], Record]
"""From a storage's key and its size in bytes to its record."""

_TYPED_STORAGES = {dtype.storage_class: dtype for dtype in ALL_DTYPES if dtype.storage_class}
_STORAGE_DTYPES = {
    **_TYPED_STORAGES,
    "UntypedStorage": UINT8,
    "_UntypedStorage": UINT8,
    # Quantised tensors stay inert, but a legacy file cannot be walked without the size of each storage.
    "QInt8Storage": BY_NAME["int8"],
    "QUInt8Storage": UINT8,
    "QInt32Storage": BY_NAME["int32"],
    "QUInt4x2Storage": UINT8,
    "QUInt2x4Storage": UINT8,
}
# Plug-ins for other devices are named like torch_npu.
_STORAGE_MODULE = re.compile(r"torch(\.cuda|\.storage|_[a-z][\w.]*)?")
# A view with strides of 0 has more elements than its storage. Real ones are masks and position ids.
_MAX_EXPANDED_ELEMENTS = 1 << 35
_VARIABLE_CLASSES = {("torch.nn.parameter", "Parameter"): True, ("torch.autograd.variable", "Variable"): False}
"""Classes that torch up to 0.4 pickled by name, and whether each is a parameter."""


class TorchUnpickler:
    """Reads the pickles of one file, which share its storages."""

    def __init__(self, find_record: FindRecord, file: SourceFile | None = None) -> None:
        self.storages: dict[str, Storage] = {}
        self.inline_storages: list[Storage] = []
        """Those whose bytes lie inside the pickle."""
        self._find_record = find_record
        self._file = file
        self._empty_storages: dict[DType, Storage] = {}

    def load(self, data: bytes, start: int = 0) -> tuple[Any, int]:
        """Return the value of the pickle at `start`, and the position after it."""
        with self.naming_limits():
            return unpickle(data, start, self)

    @contextmanager
    def naming_limits(self) -> Iterator[None]:
        """Turn what is sound but cannot be read into errors that name the file."""
        path = self._file.path if self._file else None
        try:
            yield
        except PickleLimitError as error:
            raise over_limit(path, str(error)) from None
        except PickleFeatureError as error:
            message = f"{path or 'The file'} holds {error}, which ckpt does not read."
            fix = "Load it with the torch that wrote it, and save its tensors alone."
            raise UnsupportedError("unsupported", message, fix, path) from None

    def persistent(self, identifier: Any) -> Any:
        kind, *fields = identifier
        if kind == "module":  # Legacy files keep a module class's source code beside it.
            return fields[0]
        storage_class, key, device, count, *view = fields
        if kind != "storage" or not isinstance(storage_class, Global) or not isinstance(key, str):
            raise ValueError("a persistent id is not a storage")
        if not _STORAGE_MODULE.fullmatch(storage_class.module):
            raise ValueError(f"{storage_class} is not one of torch's storages")
        if any(view):
            raise PickleFeatureError("a storage that is a view of another")
        if (dtype := _STORAGE_DTYPES.get(storage_class.name)) is None:
            raise PickleFeatureError(f"a storage of the class {storage_class}")
        nbytes = _count(count) * dtype.itemsize
        storage = self.storages.get(key)
        if storage is None:
            if len(self.storages) == MAX_TENSORS:
                raise PickleLimitError(f"{MAX_TENSORS:,} tensors")
            if not isinstance(device, str):
                raise TypeError("a device is not a name")
            storage = self.storages[key] = Storage(self._find_record(key, nbytes), dtype, device, storage_class)
        elif storage.nbytes != nbytes or (nbytes and storage.dtype is not dtype):
            raise ValueError(f"storage {key} is described in two ways")
        elif storage.dtype is not dtype:  # torch lets tensors of any dtype share an empty storage.
            return Storage(storage.record, dtype, storage.device, storage_class)
        return storage

    def call(self, maker: Any, args: tuple[Any, ...]) -> Any:
        if isinstance(maker, Global):
            if (builder := _BUILDERS.get((maker.module, maker.name))) is not None:
                value = builder(*args)
            elif (method := _METHODS.get((maker.module, maker.name))) is not None:
                value = method(self, *args)
            elif meant := _misspelt(maker.module, maker.name):
                raise ValueError(f"{maker} stands for {meant}")
            else:
                value = NotImplemented
            if value is not NotImplemented:
                return value
        elif not isinstance(maker, Inert):
            raise TypeError(f"a {type(maker).__name__} is called")
        return Inert(maker, args)

    def new(self, maker: Global | Inert, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(maker, Global) and not kwargs and (maker.module, maker.name) in _VARIABLE_CLASSES:
            return self.call(maker, args)
        return Inert(maker, args, kwargs, via_new=True)

    def set_state(self, target: Any, state: Any) -> None:
        """Do what `Tensor.__setstate__` does with the three kinds of state that torch up to 0.3 wrote."""
        if not isinstance(target, SavedTensor):
            raise TypeError(f"a {type(target).__name__} is given a state")
        match state:
            case (requires_grad, _, _):
                target.requires_grad = requires_grad is True
            case (Storage() as storage, offset, shape, strides):
                target.become(_tensor_v2(storage, offset, shape, strides))
            case (SavedTensor() as data, _, _, requires_grad, _):
                target.become(data)
                target.requires_grad = requires_grad is True
            case _:
                raise PickleFeatureError("a tensor with a state of an unknown form")

    def _tensor_with_attributes(self, rebuild: Any, subclass: Any, args: Any, attributes: Any) -> Any:
        is_known = isinstance(rebuild, Global) and "from_type" not in rebuild.name and isinstance(subclass, Global)
        tensor = self.call(rebuild, tuple(args)) if is_known else None
        if not isinstance(tensor, SavedTensor):
            return NotImplemented
        tensor.subclass, tensor.attributes = subclass, attributes
        return tensor

    def _device_tensor_from_numpy(self, recipe: Any, dtype_name: Any, device: Any, requires_grad: Any) -> Any:
        array, dtype = numpy_value(recipe), BY_NAME.get(dtype_name.name) if isinstance(dtype_name, Global) else None
        if not isinstance(array, np.ndarray) or dtype is None or self._file is None:
            return NotImplemented
        if dtype is BFLOAT16 and array.dtype == FLOAT32.carrier:  # numpy has no bfloat16, so torch widened it.
            array = from_float32(array.ravel(), BFLOAT16).reshape(array.shape)
        elif array.dtype.name != dtype.name:
            return NotImplemented
        storage = self._inline_storage(self._file, array.astype(dtype.carrier, copy=False), dtype)
        tensor = _tensor_v2(storage, 0, array.shape, contiguous_strides(array.shape))
        return _device_tensor(tensor, dtype_name, device, requires_grad)

    def _empty_tensor(self, *args: Any, dtype: DType) -> Any:
        """`torch.FloatTensor()` and its like, which a state then fills."""
        if args or self._file is None:
            return NotImplemented
        if dtype not in self._empty_storages:
            self._empty_storages[dtype] = self._inline_storage(self._file, np.empty(0, dtype.carrier), dtype)
        return SavedTensor(self._empty_storages[dtype], dtype, 0, (0,), (1,))

    def _variable(self, data: Any = None, requires_grad: Any = None, *, is_parameter: bool) -> Any:
        data = self._empty_tensor(dtype=FLOAT32) if data is None else data
        if not isinstance(data, SavedTensor):
            return NotImplemented
        tensor = data.view()
        tensor.is_parameter = is_parameter
        tensor.requires_grad = is_parameter if requires_grad is None else requires_grad is True
        return tensor

    def _inline_storage(self, file: SourceFile, array: Array, dtype: DType) -> Storage:
        if dtype.storage_class is None:
            raise PickleFeatureError(f"a {dtype} tensor as a numpy array")
        record = InlineRecord(file, f"array {len(self.inline_storages)} of the pickle", array.tobytes())
        self.inline_storages.append(Storage(record, dtype, "cpu", Global("torch", dtype.storage_class)))
        return self.inline_storages[-1]


@lru_cache(maxsize=256)
def _misspelt(module: str, name: str) -> str | None:
    """Return the function of every state dict from which this one differs in one letter. Legacy files have no CRC."""
    spelt = f"{module}.{name}"
    for known in ("collections.OrderedDict", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter"):
        changes = [old + new for old, new in zip(known, spelt, strict=False) if old != new]
        if len(known) == len(spelt) and len(changes) == 1 and not changes[0].isdigit():  # A digit may be a version.
            return known
    return None


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a size is not a whole number in range")
    return value


def _counts(values: Any) -> tuple[int, ...]:
    counts = tuple(map(_count, values))
    if len(counts) > MAX_RANK:
        raise PickleLimitError(f"{MAX_RANK} dimensions in a tensor")
    return counts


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
    tensor = SavedTensor(storage, dtype, _count(offset), _counts(shape), _counts(strides))
    if tensor.numel > max(tensor.base.numel, _MAX_EXPANDED_ELEMENTS):
        raise PickleLimitError(f"{_MAX_EXPANDED_ELEMENTS:,} elements in an expanded view")
    tensor.requires_grad = requires_grad is True
    return tensor


def _tensor_v2(
    storage: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any = False, _: Any = None, metadata: Any = None
) -> Any:
    if not isinstance(storage, Storage):
        return NotImplemented
    return _tensor_v3(storage, offset, shape, strides, requires_grad, None, storage.dtype, metadata)


def _device_tensor(data: Any, dtype: Any, device: Any, requires_grad: Any) -> Any:
    """A tensor from a device that has no storages, such as a TPU, is saved as a copy on the CPU."""
    if not (isinstance(data, SavedTensor) and isinstance(device, str) and dtype == Global("torch", data.dtype.name)):
        return NotImplemented
    tensor = data.view()
    tensor.requires_grad = requires_grad is True
    tensor.storage.device, tensor.storage.is_cpu_copy = device, True
    return tensor


def _parameter(data: Any, requires_grad: Any, _: Any, attributes: Any = None) -> Any:
    if not isinstance(data, SavedTensor):
        return NotImplemented
    tensor = data.view()
    tensor.is_parameter, tensor.requires_grad, tensor.attributes = True, requires_grad is True, attributes
    return tensor


def _size(sizes: Any = ()) -> Size:
    for size in sizes:
        if type(size) is not int:
            raise ValueError("a size is not a whole number")
    return Size(sizes)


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
    ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"): _device_tensor,
    ("torch._utils", "_rebuild_parameter"): _parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): _parameter,
    ("torch", "Size"): _size,
    ("collections", "OrderedDict"): _ordered_dict,
    ("builtins", "set"): lambda items=(): set(map(safe_key, items)),
    ("builtins", "frozenset"): lambda items=(): frozenset(map(safe_key, items)),
    ("builtins", "complex"): complex,
    ("builtins", "bytes"): _from_bytes(bytes),
    ("builtins", "bytearray"): _from_bytes(bytearray),
    ("_codecs", "encode"): _from_bytes(bytes),
}
# Builders that need the unpickler.
_METHODS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch._tensor", "_rebuild_from_type_v2"): TorchUnpickler._tensor_with_attributes,
    ("torch._tensor", "_rebuild_from_type"): TorchUnpickler._tensor_with_attributes,
    ("torch.tensor", "_rebuild_from_type"): TorchUnpickler._tensor_with_attributes,
    ("torch._utils", "_rebuild_device_tensor_from_numpy"): TorchUnpickler._device_tensor_from_numpy,
    ("torch._utils", "_rebuild_xla_tensor"): TorchUnpickler._device_tensor_from_numpy,
    ("torch._utils", "_rebuild_mlc_tensor"): TorchUnpickler._device_tensor_from_numpy,
    **{name: partial(TorchUnpickler._variable, is_parameter=flag) for name, flag in _VARIABLE_CLASSES.items()},
    **{
        (module, storage_class.replace("Storage", "Tensor")): partial(TorchUnpickler._empty_tensor, dtype=dtype)
        for module in ("torch", "torch.cuda")
        for storage_class, dtype in _TYPED_STORAGES.items()
    },
}
