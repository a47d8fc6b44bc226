"""The pieces of tensors that the files of many ranks hold, kept as a few numbers each until they are read."""

from __future__ import annotations

import threading
import weakref
from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ckpttools.formats.distributed import Box
from ckpttools.formats.tree import SavedTensor
from ckpttools.formats.zip_read import ZipRecord
from ckpttools.layouts.chunked import Chunked, Grid
from ckpttools.storage.records import Record
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import LazyTensor, Shape, Stored, Window

_ABSENT = -1
_IN_NO_ZIP = -1


class Form(NamedTuple):
    """What a piece is, apart from where its bytes lie."""

    dtype: DType
    box: Box


class Pieces:
    """One file's pieces, by the numbers that a `PieceTable` gave to their names."""

    def __init__(self, file: SourceFile, table: PieceTable) -> None:
        self.file = file
        self._table = table
        self._forms, self._offsets, self._sizes, self._crcs = array("i"), array("q"), array("q"), array("q")
        self._irregular: dict[int, LazyTensor] = {}
        # A record must be one object for as long as a ledger sums its CRC.
        self._records: weakref.WeakValueDictionary[int, ZipRecord] = weakref.WeakValueDictionary()

    def add(self, number: int, form: int, tensor: LazyTensor) -> None:
        for column in (self._forms, self._offsets, self._sizes, self._crcs):
            column.extend([_ABSENT] * (number + 1 - len(column)))
        self._forms[number] = form
        if isinstance(tensor, Stored):
            self._offsets[number], self._sizes[number] = tensor.record.offset, tensor.nbytes
            return
        record = tensor.storage.record if isinstance(tensor, SavedTensor) else None
        if isinstance(tensor, SavedTensor) and type(record) is ZipRecord and tensor.is_contiguous and not tensor.offset:
            self._offsets[number], self._sizes[number] = record.offset, record.nbytes
            self._crcs[number] = record.crc or 0
        else:
            self._irregular[number] = tensor

    def form_number(self, name: str) -> int:
        number = self._table.names.get(name, len(self._forms))
        return self._forms[number] if number < len(self._forms) else _ABSENT

    def form(self, name: str) -> Form | None:
        return None if (number := self.form_number(name)) == _ABSENT else self._table.forms[number]

    def place(self, name: str) -> object:
        """Return something that is equal for two names only if they hold the same bytes of the file."""
        number = self._table.names[name]
        odd = self._irregular.get(number)
        return self._offsets[number] if odd is None else odd.identity if isinstance(odd, SavedTensor) else odd

    def checksum(self, name: str) -> int | None:
        """Return the stored CRC of a piece, if there is one of just its bytes."""
        number = self._table.names[name]
        is_alone = self._crcs[number] > 0 and self._sizes[number] == self.tensor(name).nbytes
        return self._crcs[number] if is_alone else None

    def tensor(self, name: str) -> LazyTensor:
        number = self._table.names[name]
        if number in self._irregular:
            return self._irregular[number]
        dtype, box = self._table.forms[self._forms[number]]
        offset, nbytes = self._offsets[number], self._sizes[number]
        if self._crcs[number] == _IN_NO_ZIP:
            return Stored(Record(self.file, name, offset, nbytes), dtype, box.sizes)
        with self._table.lock:
            if (record := self._records.get(offset)) is None:
                record = self._records[offset] = ZipRecord(self.file, name, offset, nbytes, self._crcs[number])
        return Window(Stored(record, dtype, (nbytes // dtype.itemsize,)), 0, box.sizes)


class PieceTable:
    """The names and forms that all files share. Safe to use from many threads."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}
        self.forms: list[Form] = []
        self.lock = threading.Lock()
        self._form_numbers: dict[Form, int] = {}
        self._grids: dict[tuple[Shape, bytes], Grid] = {}

    def digest(self, file: SourceFile, found: Mapping[str, tuple[Box, LazyTensor]]) -> Pieces:
        """Keep what is needed to read the pieces of a file later. Their tensors need not outlive this call."""
        pieces = Pieces(file, self)
        with self.lock:
            for name, (box, tensor) in found.items():
                form = Form(tensor.dtype, box)
                if (known := self._form_numbers.setdefault(form, len(self.forms))) == len(self.forms):
                    self.forms.append(form)
                pieces.add(self.names.setdefault(name, len(self.names)), known, tensor)
        return pieces

    def copies(self, name: str, files: Sequence[Pieces]) -> dict[Form, list[Pieces]]:
        """Return the files that hold each distinct piece of a tensor."""
        holders: dict[int, list[Pieces]] = {}
        for file in files:
            holders.setdefault(file.form_number(name), []).append(file)
        return {self.forms[number]: group for number, group in holders.items() if number != _ABSENT}

    def joined(self, name: str, shape: Shape, holders: Mapping[Form, Sequence[Pieces]]) -> LazyTensor:
        """Join a tensor from the first holder of each piece. Raises ValueError unless those cover it exactly once."""
        forms = list(holders)
        if len(dtypes := {form.dtype for form in forms}) != 1:
            raise ValueError(f"its parts have {len(dtypes)} dtypes")
        key = shape, array("i", [self._form_numbers[form] for form in forms]).tobytes()
        if key not in self._grids:
            self._grids[key] = Grid(shape, [form.box.corner for form in forms], [form.box.sizes for form in forms])
        grid = self._grids[key]
        return Chunked(forms[0].dtype, grid, partial(_piece, name, [holders[forms[index]][0] for index in grid.order]))


def _piece(name: str, files: Sequence[Pieces], index: int) -> LazyTensor:
    return files[index].tensor(name)
