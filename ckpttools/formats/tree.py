"""What a torch file holds besides plain data: tensors that are still on disk, and objects that were never built."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ckpttools.storage.records import Record
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import Shape, Stored
from ckpttools.tensors.strided import Strided

MAX_NESTING = 100
MAX_RANK = 32
MAX_TENSORS = 1_000_000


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


class Storage(Stored):
    """One of a file's flat buffers. An untyped one counts bytes, and its tensors say what they hold."""

    __slots__ = ("device", "saved_class")

    def __init__(self, record: Record, dtype: DType, device: str, saved_class: Global) -> None:
        super().__init__(record, dtype, (record.nbytes // dtype.itemsize,))
        self.device = device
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

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for tied weights, even for empty placeholders, whose link `torch.load` loses."""
        return self.storage, self.dtype, self.offset, self.shape, self.strides


def attributes_of(value: object) -> dict[str, Any]:
    """The attributes of an inert object; empty for anything else."""
    return value.state if isinstance(value, Inert) and isinstance(value.state, dict) else {}


def mapping_of(value: object) -> dict[Any, Any]:
    """The entries of a dict, or of an inert dict subclass; empty for anything else."""
    if isinstance(value, Inert):
        return value.dict_items
    return value if isinstance(value, dict) else {}
