"""`.metadata`: the tensors of a DCP checkpoint, their chunks, and the place of each chunk in a file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ckpttools.errors import NotFoundError, UnsupportedError, damaged
from ckpttools.formats.limits import over_limit
from ckpttools.formats.tree import attributes_of, mapping_of
from ckpttools.formats.unpickle import PickleError
from ckpttools.layouts.chunked import Chunked, Grid
from ckpttools.layouts.dcp.archives import LONGEST_FRAME_BYTES, Archives
from ckpttools.layouts.dcp.index_pickle import Columns, read_index_pickle, shape_in
from ckpttools.log import showing_progress
from ckpttools.storage.catalog import Folder
from ckpttools.storage.read_ahead import Span
from ckpttools.storage.source import FileSection, SourceFile
from ckpttools.storage.text import require_real_content
from ckpttools.tensors.dtypes import BY_NAME, Array, DType
from ckpttools.tensors.lazy import LazyTensor, TensorMap
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.mosaic import MOST_GRID_CELLS, IrregularTilesError
from ckpttools.wording import listed

METADATA = ".metadata"
SAVE_AGAIN = "Load it with torch, and save it with the default options."


@dataclass(frozen=True, slots=True)
class Places:
    """Where the chunks of one tensor lie, in the order of its grid."""

    file_numbers: Array
    offsets: Array
    lengths: Array


class Index:
    """The content of `.metadata`. Objects are made only for the entries that are asked for."""

    def __init__(self, folder: Folder) -> None:
        self.path = folder.path / METADATA
        self.has_safetensors = False
        """Whether a tensor that was asked for lies in safetensors files."""
        self._folder = folder
        tree, self._columns = _read(folder.file(METADATA))
        with self._described():
            metadata = attributes_of(tree)
            entries = {name: attributes_of(entry) for name, entry in metadata["state_dict_metadata"].items()}
            self._entries = {name: entry for name, entry in entries.items() if "size" in entry}
            nesting = mapping_of(metadata.get("planner_data"))
            self.paths = {name: tuple(map(_part_text, nesting.get(name, (name,)))) for name in self._entries}
            """The keys that lead to each tensor in the state dict that was saved."""
            self.other_names = [name for name in entries if name not in self._entries]
            """Those of the entries that are no tensors."""
            rows = _rows([self._columns.place_rows(*item) for item in metadata["storage_data"].items()])
        self.files = [folder.path_named(name, self.path) for name in self._columns.files.values]
        keys = _keys(np.asarray(self._columns.place_names)[rows], np.asarray(self._columns.place_corners)[rows])
        order = np.argsort(keys, kind="stable")
        self._place_keys, self._place_rows = keys[order], rows[order]

    def tensors(self, names: Iterable[str]) -> TensorMap:
        """Return those tensors. Raises unless their chunks cover them and lie within files that are there."""
        grids: dict[tuple[object, ...], Grid] = {}
        found, empty, in_safetensors = {}, {}, []
        with self._described():
            for name in names:
                entry = self._entries[name]
                dtype, shape = self._dtype(entry["properties"], name), shape_in(entry["size"])
                rows = _rows([self._columns.chunk_rows(item) for item in entry["chunks"]])
                corners = np.asarray(self._columns.chunk_corners)[rows]
                sizes = np.asarray(self._columns.chunk_sizes)[rows]
                if (key := (shape, corners.tobytes(), sizes.tobytes())) not in grids:
                    grids[key] = self._grid(name, shape, corners, sizes)
                found[name] = dtype, (grid := grids[key]), (places := self._places(name, corners[grid.order]))
                if grid.ends and places.lengths[0] == grid.ends[0] * dtype.itemsize:  # A torch file would be longer.
                    in_safetensors.append(name)
                # An empty tensor is never read, so its one chunk is checked now.
                if 0 in shape and len(rows) == 1:
                    empty[name] = self._places(name, corners)
        files = self._open({**{name: places for name, (_, _, places) in found.items()}, **empty})
        archives = Archives()
        for name in in_safetensors:
            _require_placed(name, *found[name][1:], files, archives)
        self.has_safetensors |= bool(in_safetensors)
        for name, place in empty.items():
            section = _section(place, files)
            archives.open(section.whole, section.start, section.size, found[name][0], found[name][1].shape, name)
        return {
            name: Chunked(
                dtype,
                grid,
                partial(_chunk, name, dtype, grid, places, files, archives),
                partial(_chunk_spans, dtype, grid, places, files, archives, name),
            )
            for name, (dtype, grid, places) in found.items()
        }

    def dtype_of(self, name: str) -> DType:
        with self._described():
            return self._dtype(self._entries[name]["properties"], name)

    def other_entries(self, names: Iterable[str] | None = None) -> dict[str, FileSection]:
        """Return the bytes of those entries that are no tensors, by default of all."""
        no_corner = np.array([self._columns.shapes.number(())])
        with self._described():
            places = {name: self._places(name, no_corner) for name in names or self.other_names}
        files = self._open(places)
        return {name: _section(place, files) for name, place in places.items()}

    @contextmanager
    def _described(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise damaged(self.path, f"does not describe a whole checkpoint ({error})") from error

    def _dtype(self, properties: Any, name: str) -> DType:
        spelled = (properties.state["dtype"] if isinstance(properties.state, dict) else properties.state[0]).name
        if spelled not in BY_NAME:
            message = f"{self.path} lists {name!r} as {spelled}, a dtype that ckpt does not read."
            raise UnsupportedError("unsupported", message, "Use torch's `dcp_to_torch_save`.", self.path)
        return BY_NAME[spelled]

    def _grid(self, name: str, shape: tuple[int, ...], corners: Array, sizes: Array) -> Grid:
        shapes = self._columns.shapes.values
        try:
            return Grid(shape, [shapes[number] for number in corners], [shapes[number] for number in sizes])
        except IrregularTilesError:
            raise over_limit(self.path, f"{MOST_GRID_CELLS:,} cells in the grid that cuts {name!r}") from None
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error

    def _places(self, name: str, corners: Array) -> Places:
        """Of two places for one corner, the later counts, as in a dict."""
        columns = self._columns
        keys = _keys(np.array([columns.names.number(name)]), corners)
        found = np.searchsorted(self._place_keys, keys, side="right") - 1
        if (found < 0).any() or (self._place_keys[found] != keys).any():
            raise ValueError(f"a part of {name} has no place")
        rows = self._place_rows[found]
        return Places(
            *(np.asarray(c)[rows] for c in (columns.place_files, columns.place_offsets, columns.place_lengths))
        )

    def _open(self, wanted: dict[str, Places]) -> dict[int, SourceFile]:
        """Return the files that hold those places, by number."""
        is_used = np.zeros(len(self.files), bool)
        for places in wanted.values():
            is_used[places.file_numbers] = True
        numbers = [int(number) for number in np.flatnonzero(is_used)]
        self._require_present([self.files[number] for number in numbers])
        if self._columns.has_transforms:
            message = f"{self._folder.path} is compressed or encoded by an extension of torch.distributed.checkpoint."
            fix = "Load it with that extension and save it without."
            raise UnsupportedError("unsupported", message, fix, self._folder.path)
        opened = read_each([self.files[number] for number in numbers], self._real_file)
        files, sizes = dict(zip(numbers, opened, strict=True)), np.zeros(len(self.files), np.int64)
        sizes[numbers] = [file.size for file in opened]
        for name, places in wanted.items():
            for index in np.flatnonzero(places.offsets + places.lengths > sizes[places.file_numbers])[:1]:
                file = files[places.file_numbers.item(index)]
                file.require_range(places.offsets.item(index), places.lengths.item(index), repr(name))
        return files

    def _real_file(self, path: Path) -> SourceFile:
        require_real_content(file := self._folder.catalog.file(path))
        return file

    def _require_present(self, needed: list[Path]) -> None:
        if lacking := [path for path in needed if not self._folder.holds(path)]:
            missing = [path.name for path in self.files if not self._folder.holds(path)]
            message = f"{lacking[0].parent} lacks {len(missing)} of its {len(self.files)} files: {listed(missing)}."
            fix = "Gather every node's files, or use an earlier checkpoint."
            raise NotFoundError("missing_rank", message, fix, lacking[0])


def _read(file: SourceFile) -> tuple[Any, Columns]:
    require_real_content(file)
    try:
        with showing_progress(file.size, "B") as advance:
            return read_index_pickle(file, advance)
    except PickleError as error:
        raise damaged(file.path, f"cannot be read ({error})") from error


def _chunk(
    name: str, dtype: DType, grid: Grid, places: Places, files: dict[int, SourceFile], archives: Archives, index: int
) -> LazyTensor:
    file, start = files[places.file_numbers.item(index)], places.offsets.item(index)
    return archives.open(file, start, places.lengths.item(index), dtype, grid.sizes[index], name)


def _chunk_spans(
    dtype: DType,
    grid: Grid,
    places: Places,
    files: dict[int, SourceFile],
    archives: Archives,
    name: str,
    index: int,
    first: int,
    count: int,
) -> Iterator[Span]:
    file, start = files[places.file_numbers.item(index)], places.offsets.item(index)
    nbytes = places.lengths.item(index)
    if not (frame := nbytes - math.prod(grid.sizes[index]) * dtype.itemsize):  # Its header has been read.
        yield from _chunk(name, dtype, grid, places, files, archives, index).spans(first, count)
    elif 0 < frame <= LONGEST_FRAME_BYTES:
        yield file, start, frame
        yield file, start + first * dtype.itemsize, count * dtype.itemsize + frame
        yield file, start + nbytes - min(nbytes, LONGEST_FRAME_BYTES), min(nbytes, LONGEST_FRAME_BYTES)


def _require_placed(name: str, grid: Grid, places: Places, files: dict[int, SourceFile], archives: Archives) -> None:
    """Raise unless each safetensors header puts its chunk where `.metadata` does."""
    for number, start, corner in zip(places.file_numbers.tolist(), places.offsets.tolist(), grid.corners, strict=True):
        form = archives.safetensors_at(files[number], start).form(name)
        if form is None or form.box.corner != corner:
            problem = f"does not hold the part of {name!r} that {METADATA} puts in it: it is another rank's or save's"
            raise damaged(files[number].path, problem)


def _section(place: Places, files: dict[int, SourceFile]) -> FileSection:
    return FileSection(files[place.file_numbers.item(0)], place.offsets.item(0), place.lengths.item(0))


def _rows(runs: list[range]) -> Array:
    return np.concatenate([np.arange(run.start, run.stop, dtype=np.int32) for run in (range(0), *runs)])


def _keys(names: Array, corners: Array) -> Array:
    return np.asarray(names.astype(np.int64) << 32 | corners)


def _part_text(part: object) -> str:
    if not isinstance(part, str | int):
        raise TypeError("a name is not text")
    return str(part)
