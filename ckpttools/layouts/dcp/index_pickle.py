"""Reading the pickle of `.metadata` without making an object of each chunk.

It holds two records for each tensor on each rank, so millions of them. Python's pickler writes all but the first of
a run with the same opcodes, so a regular expression takes whole runs into columns of integers. Whatever does not
match goes through the ordinary unpickler.
"""

from __future__ import annotations

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from ckpttools.formats.torch_pickle import TorchUnpickler
from ckpttools.formats.tree import Global, Inert, attributes_of
from ckpttools.formats.unpickle import Machine, PickleCutError
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.lazy import Shape

Value = TypeVar("Value", bound=Hashable)

_WINDOW_BYTES = 1 << 22
_MOST_DECODED = 100_000

_CHUNK = Global("torch.distributed.checkpoint.metadata", "ChunkStorageMetadata")
_INDEX = Global("torch.distributed.checkpoint.metadata", "MetadataIndex")
_PLACE = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")

# In a template, bytes are a regular expression. Any other part is fetched from the memo.
_GET = rb"h.|j...."
_INTEGER = rb"K.|M..|J....|\x8a\x05.....|\x8a\x06......"
_NUMBER = rb"(%b)" % _INTEGER
_NAME = rb"(?=(.))(\x8c.[\x00-\x7f]*\x94|%b)" % _GET
_SIZE = (Global("torch", "Size"), rb"(\(?(?:%b)+[\x85\x86\x87t])\x94\x85\x94R\x94" % _INTEGER)
_NEW, _BUILD = rb"\)\x81\x94}\x94\(", rb"ub"
_CHUNK_TEMPLATE = (_CHUNK, _NEW, "offsets", *_SIZE, "sizes", *_SIZE, _BUILD)
_PLACE_TEMPLATE = (
    *(_INDEX, _NEW, "fqn", _NAME, "index", rb"(?:%b|N)" % _INTEGER, "offset", *_SIZE, _BUILD),
    *(_PLACE, _NEW, "relative_path", rb"(%b)" % _GET, "offset", _NUMBER, "length", _NUMBER, _BUILD),
)
# The entries that one record adds to the memo. A name that is spelled out adds one more, after the first two.
_CHUNK_MEMOS, _PLACE_MEMOS, _MEMOS_BEFORE_NAME = 8, 7, 2
_SPELLED_OUT = b"\x8c"


class Numbering(Generic[Value]):
    """Distinct values, numbered as they come."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.numbers: dict[Value, int] = {}

    def number(self, value: Value) -> int:
        if (number := self.numbers.setdefault(value, len(self.values))) == len(self.values):
            self.values.append(value)
        return number


class Columns:
    """Every chunk and every place of a file. Shapes, names and files are given by their numbers."""

    def __init__(self) -> None:
        self.shapes = Numbering[Shape]()
        self.names = Numbering[str]()
        self.files = Numbering[str]()
        self.chunk_corners, self.chunk_sizes = array("i"), array("i")
        self.place_names, self.place_corners, self.place_files = array("i"), array("i"), array("i")
        self.place_offsets, self.place_lengths = array("q"), array("q")
        self.has_transforms = False

    def chunk_rows(self, item: Any) -> range:
        """Return the rows of an item in a tensor's list of chunks."""
        if isinstance(item, range):
            return item
        self.chunk_corners.append(self.shapes.number(shape_in(attributes_of(item)["offsets"])))
        self.chunk_sizes.append(self.shapes.number(shape_in(attributes_of(item)["sizes"])))
        return range(len(self.chunk_sizes) - 1, len(self.chunk_sizes))

    def place_rows(self, key: Any, value: Any) -> range:
        """Return the rows of an item of `storage_data`."""
        if isinstance(key, range):
            return key
        which, place = attributes_of(key), attributes_of(value)
        self.has_transforms |= bool(place.get("transform_descriptors"))
        self.place_names.append(self.names.number(_text(which["fqn"])))
        self.place_corners.append(self.shapes.number(shape_in(which.get("offset") or ())))
        self.place_files.append(self.files.number(_text(place["relative_path"])))
        self.place_offsets.append(_count(place["offset"]))
        self.place_lengths.append(_count(place["length"]))
        return range(len(self.place_names) - 1, len(self.place_names))


def read_index_pickle(file: SourceFile, advance: Callable[[int], None]) -> tuple[Any, Columns]:
    """Return the pickle's tree, in which a `range` of rows stands for each run of chunks or of places."""
    unpickler = TorchUnpickler(_no_storages, file)
    machine, nbytes = _IndexMachine(file, unpickler), _WINDOW_BYTES
    while True:
        window = bytes(file.read(machine.window_start, min(nbytes, file.size - machine.window_start)))
        try:
            with unpickler.naming_limits():
                tree = machine.run(window)
        except PickleCutError as error:
            if machine.window_start + error.needed > file.size:
                raise
            nbytes = max(_WINDOW_BYTES, 2 * (error.needed - machine.position))
            machine.window_start += machine.position
            advance(machine.position)
        else:
            advance(file.size - machine.window_start)
            return tree, machine.columns


def shape_in(values: Any) -> Shape:
    if not isinstance(values, tuple | list):
        raise ValueError("a shape is not a list of sizes")
    return tuple(map(_count, values))


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError("a size is not a whole number in range")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def _no_storages(key: str, nbytes: int) -> NoReturn:
    raise ValueError("it holds a tensor")


class _Template:
    """The opcodes of one kind of record."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self._fetched = [part for part in parts if not isinstance(part, bytes)]
        self._any = self._compiled([rb"(?P<get%d>%b)" % (n, _GET) for n in range(len(self._fetched))], b"%b")
        self._exact: re.Pattern[bytes] | None = None

    def run_at(self, data: bytes, start: int, memo: dict[int, Any]) -> list[tuple[bytes, ...]]:
        """Return the records that follow each other from `start` on, each as its bytes and then its fields."""
        if self._exact is None:
            if (first := self._any.match(data, start)) is None:
                return []
            gets = [first[f"get{n}"] for n in range(len(self._fetched))]
            if [memo[int.from_bytes(get[1:], "little")] for get in gets] != self._fetched:
                return []
            # The second branch swallows the rest at the first mismatch, where `findall` would search on.
            self._exact = self._compiled(list(map(re.escape, gets)), b"(%b)|.+")
        records: list[tuple[bytes, ...]] = self._exact.findall(data, start)
        return records if not records or records[-1][0] else records[:-1]

    def _compiled(self, gets: list[bytes], around: bytes) -> re.Pattern[bytes]:
        remaining = iter(gets)
        parts = (part if isinstance(part, bytes) else next(remaining) for part in self._parts)
        return re.compile(around % b"".join(parts), re.DOTALL)


class _Decoded(dict[bytes, int]):
    """From the opcodes of a field to its entry in a column. Most fields repeat."""

    def __init__(self, evaluate: Callable[[bytes], Any], convert: Callable[[Any], int]) -> None:
        self._evaluate = evaluate
        self._convert = convert

    def __missing__(self, opcodes: bytes) -> int:
        if len(self) == _MOST_DECODED:
            self.clear()
        self[opcodes] = self._convert(self._evaluate(opcodes))
        return self[opcodes]


class _Memo(dict[int, Any]):
    """Lacks the objects inside a run, which nothing refers to as a rule. If something does, the run is read again."""

    def __init__(self, file: SourceFile, unpickler: TorchUnpickler) -> None:
        self._file = file
        self._unpickler = unpickler
        self._first_indices: list[int] = []
        self._runs: list[tuple[int, int] | None] = []

    def skip(self, first_index: int, start: int, nbytes: int) -> None:
        self._first_indices.append(first_index)
        self._runs.append((start, nbytes))

    def __missing__(self, index: int) -> Any:
        number = bisect_right(self._first_indices, index) - 1
        if number < 0 or (run := self._runs[number]) is None:
            raise KeyError(index)
        self._runs[number] = None
        machine = Machine(self._unpickler, self)
        machine.memo_length = self._first_indices[number]
        machine.run(bytes(self._file.read(*run)) + b".")
        return self[index]


class _IndexMachine(Machine):
    memo: _Memo

    def __init__(self, file: SourceFile, unpickler: TorchUnpickler) -> None:
        super().__init__(unpickler, _Memo(file, unpickler))
        self.columns = columns = Columns()
        self.window_start = 0
        memo = self.memo

        def evaluate(opcodes: bytes) -> Any:
            machine = Machine(unpickler, memo)
            field = opcodes[:-1] if opcodes.startswith(_SPELLED_OUT) else opcodes
            if field.startswith(_SPELLED_OUT) and field[1] != len(field) - 2:
                raise ValueError("a name has the wrong length")
            value = machine.run(field + b".")
            if machine.stack:
                raise ValueError("a shape has the wrong length")
            return value

        self._chunk, self._place = _Template(_CHUNK_TEMPLATE), _Template(_PLACE_TEMPLATE)
        self._shapes = _Decoded(evaluate, lambda value: columns.shapes.number(shape_in(value)))
        self._names = _Decoded(evaluate, lambda value: columns.names.number(_text(value)))
        self._files = _Decoded(evaluate, lambda value: columns.files.number(_text(value)))
        self._counts = _Decoded(evaluate, _count)

    def place(self) -> int:
        return self.window_start + self.position

    def after_build(self) -> None:
        maker = self.stack[-1].maker if isinstance(self.stack[-1], Inert) else None
        if maker == _CHUNK and (records := self._chunk.run_at(self.data, self.position, self.memo)):
            self._take_chunks(*zip(*records, strict=True))
        elif maker == _PLACE and (records := self._place.run_at(self.data, self.position, self.memo)):
            self._take_places(*zip(*records, strict=True))

    def _take_chunks(self, *fields: Sequence[bytes]) -> None:
        (records, corners, sizes), columns = fields, self.columns
        self._skip(records, _CHUNK_MEMOS * len(records))
        self.stack.append(range(len(columns.chunk_sizes), len(columns.chunk_sizes) + len(records)))
        columns.chunk_corners.extend(map(self._shapes.__getitem__, corners))
        columns.chunk_sizes.extend(map(self._shapes.__getitem__, sizes))

    def _take_places(self, *fields: Sequence[bytes]) -> None:
        (records, name_opcodes, names, corners, files, offsets, lengths), columns = fields, self.columns
        spelled_out = name_opcodes.count(_SPELLED_OUT)
        if 0 < spelled_out < len(records):
            self._memoize_names(names)
        self._skip(records, _PLACE_MEMOS * len(records) + spelled_out)
        self.stack += range(len(columns.place_names), len(columns.place_names) + len(records)), None
        columns.place_names.extend(map(self._names.__getitem__, names))
        columns.place_corners.extend(map(self._shapes.__getitem__, corners))
        columns.place_files.extend(map(self._files.__getitem__, files))
        columns.place_offsets.extend(map(self._counts.__getitem__, offsets))
        columns.place_lengths.extend(map(self._counts.__getitem__, lengths))

    def _memoize_names(self, names: Sequence[bytes]) -> None:
        """A rank with several chunks of one tensor spells its name once, and refers to that for the others."""
        index = self.memo_length
        for name in names:
            if name.startswith(_SPELLED_OUT):
                self.memo[index + _MEMOS_BEFORE_NAME] = self.columns.names.values[self._names[name]]
                index += 1
            index += _PLACE_MEMOS

    def _skip(self, records: Sequence[bytes], memos: int) -> None:
        nbytes = sum(map(len, records))
        self.memo.skip(self.memo_length, self.place(), nbytes)
        self.memo_length += memos
        self.position += nbytes
