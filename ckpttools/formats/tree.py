"""What a torch file holds besides plain data: tensors that are still on disk, and objects that were never built."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckpttools.storage.read_ahead import Span
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import Shape, Stored
from ckpttools.tensors.strided import Strided


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that a file names. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True, repr=False)
class Inert:
    """The recipe for an object, kept in place of the object. Written back, it gives the class it came from."""

    maker: Global | Inert
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    via_new: bool = False
    """Whether the recipe calls `maker.__new__` rather than `maker`."""
    state: Any = None
    """For an ordinary object, the dict of its attributes."""
    list_items: list[Any] = field(default_factory=list)
    dict_items: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<inert {self.maker if isinstance(self.maker, Global) else 'object'}>"


class Size(tuple[int, ...]):
    """A `torch.Size`."""

    __slots__ = ()


class InlineRecord(Record):
    """Bytes that came out of the pickle itself, and so are in memory already."""

    __slots__ = ("_data",)

    def __init__(self, file: SourceFile, name: str, data: bytes) -> None:
        super().__init__(file, name, 0, len(data), crc32(data))
        self._data = memoryview(data)

    def read_into(self, start: int, out: memoryview) -> None:
        out[:] = self._data[start : start + len(out)]

    def spans(self, start: int, nbytes: int) -> Iterator[Span]:
        yield from ()


class Storage(Stored):
    """One of a file's flat buffers. An untyped one counts bytes, and its tensors say what they hold."""

    __slots__ = ("device", "is_cpu_copy", "saved_class")

    def __init__(self, record: Record, dtype: DType, device: str, saved_class: Global) -> None:
        super().__init__(record, dtype, (record.nbytes // dtype.itemsize,))
        self.device = device
        self.is_cpu_copy = False
        """Whether the file holds it as a CPU storage, which a further call moves to `device`."""
        self.saved_class = saved_class


class SavedTensor(Strided):
    """A tensor as `torch.save` stored it: a view of a storage, and what else torch would restore."""

    __slots__ = ("attributes", "is_parameter", "requires_grad", "storage", "subclass")

    def __init__(self, storage: Storage, dtype: DType, offset: int, shape: Shape, strides: Shape) -> None:
        base = storage if dtype is storage.dtype else Stored(storage.record, dtype, (storage.nbytes // dtype.itemsize,))
        super().__init__(base, offset, shape, strides)
        self.storage = storage
        self.requires_grad = False
        self.is_parameter = False
        self.subclass: Global | None = None
        self.attributes: Any = None

    def view(self) -> SavedTensor:
        """Return a plain tensor over the same elements."""
        return SavedTensor(self.storage, self.dtype, self.offset, self.shape, self.strides)

    def become(self, other: SavedTensor) -> None:
        """Take the elements of `other`. Only the unpickler may do this, while nothing has read the tensor."""
        super().__init__(other.base, other.offset, other.shape, other.strides)
        self.storage = other.storage

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for tied weights, even for empty placeholders, whose link `torch.load` loses."""
        return self.storage, self.dtype, self.offset, self.shape, self.strides


def attributes_of(value: object) -> dict[str, Any]:
    """The attributes of an inert object; empty for anything else."""
    return value.state if isinstance(value, Inert) and isinstance(value.state, dict) else {}


def listed_buffers(tree: object) -> list[str]:
    """Return the names within `module` that a DeepSpeed model file calls buffers."""
    names = mapping_of(tree).get("buffer_names")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def mapping_of(value: object) -> dict[Any, Any]:
    """The entries of a dict, or of an inert dict subclass; empty for anything else."""
    if isinstance(value, Inert):
        return value.dict_items
    return value if isinstance(value, dict) else {}
