"""Lazy decoding of quantised values: fields of a few bits, tables of values, and scales for blocks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckpttools.tensors.dtypes import FLOAT32, UINT8, Array
from ckpttools.tensors.lazy import LazyTensor, Workspace, read_float32

# The passes over this many float32 values stay in the core's cache.
_STEP_ELEMENTS = 1 << 18
_LOOKUP_ELEMENTS = 1 << 15


class Unpacked(LazyTensor):
    """A byte for each field of `bits` bits in `base`, lowest first, along the last axis.

    With `order`, element k of each item of `base` is its field `order[k]`.
    """

    __slots__ = ("_bits", "_order", "_per_item", "base")

    def __init__(self, base: LazyTensor, bits: int, order: Sequence[int] = ()) -> None:
        if bits not in (1, 2, 4, 8) or not base.shape:
            raise ValueError(f"{base!r} has no fields of {bits} bits")
        self.base, self._bits, self._order = base, bits, tuple(order)
        self._per_item = 8 * base.dtype.itemsize // bits
        super().__init__(UINT8, (*base.shape[:-1], base.shape[-1] * self._per_item))

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        first, within = divmod(start, self._per_item)
        with workspace.scratch(-(-(within + len(out)) // self._per_item), self.base.dtype.carrier) as items:
            self.base.read_into(first, items, workspace)
            fields = _fields(items.view(np.uint8), self._bits)
            if self._order:
                stored, fields = fields, np.empty_like(fields)
                for place, field in enumerate(self._order):
                    fields[place :: self._per_item] = stored[field :: self._per_item]
            out[:] = fields[within : within + len(out)]


def _fields(values: Array, bits: int) -> Array:
    """Split each byte in two until the fields have the wanted width."""
    for width in (width for width in (4, 2, 1) if width >= bits):
        pairs = values.astype("<u2")
        pairs |= pairs << (8 - width)
        pairs &= ((1 << width) - 1) * 0x101
        values = pairs.view(np.uint8)
    return values


class LookedUp(LazyTensor):
    """`table[byte]` for each element of a one-byte tensor."""

    __slots__ = ("_table", "base")

    def __init__(self, base: LazyTensor, table: Array) -> None:
        if base.dtype.itemsize != 1:
            raise ValueError(f"{base!r} does not hold bytes")
        super().__init__(FLOAT32, base.shape)
        self.base = base
        self._table = table if len(table) == 256 else np.resize(table, 256)

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        with workspace.scratch(len(out), self.base.dtype.carrier) as stored:
            self.base.read_into(start, stored, workspace)
            codes = stored.view(np.uint8)
            for done in range(0, len(out), _LOOKUP_ELEMENTS):
                part = slice(done, done + _LOOKUP_ELEMENTS)
                np.take(self._table, codes[part], out=out[part], mode="clip")


class BlockScaled(LazyTensor):
    """`(base - zeros) * scales` in float32, with one scale and zero for each block of the last two axes.

    Blocks at the edges may be short. `groups`, if given, names each column's block.
    """

    __slots__ = ("_block", "_groups", "_scales", "_zeros", "base")

    def __init__(
        self,
        base: LazyTensor,
        scales: LazyTensor,
        block: tuple[int, int],
        zeros: LazyTensor | None = None,
        groups: Array | None = None,
    ) -> None:
        super().__init__(FLOAT32, base.shape)
        if scales.shape != grid_shape(base.shape, block) or (zeros is not None and zeros.shape != scales.shape):
            raise ValueError(f"scales of shape {list(scales.shape)} do not fit weights of shape {list(base.shape)}")
        if groups is not None and (groups.shape != base.shape[-1:] or not _are_below(groups, scales.shape[-1])):
            raise ValueError("its g_idx does not give each column one of the groups")
        self.base, self._scales, self._zeros, self._block = base, scales, zeros, block
        is_in_order = groups is None or np.array_equal(groups, np.arange(len(groups)) // block[1])
        self._groups = None if is_in_order else groups

    def inputs(self) -> Sequence[LazyTensor]:
        return [self.base, self._scales, *([self._zeros] if self._zeros else [])]

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        columns, done = self.shape[-1], 0
        while done < len(out):
            row, within = divmod(start + done, columns)
            if not within and (whole := (len(out) - done) // columns * columns):
                self._read_rows(row, out[done : done + whole].reshape(-1, columns), workspace)
                done += whole
                continue
            part = out[done : done + columns - within]
            with workspace.scratch(columns, FLOAT32.carrier) as values:
                self._read_rows(row, values[None], workspace)
                part[:] = values[within : within + len(part)]
            done += len(part)

    def _read_rows(self, first: int, rows: Array, workspace: Workspace) -> None:
        (height, columns), (bands, width) = self.shape[-2:], self._scales.shape[-2:]
        matrix, row = np.divmod(np.arange(first, first + len(rows)), height)
        band_of = matrix * bands + row // self._block[0]
        top, grids = int(band_of[0]), []
        band_of -= top
        for operation, tensor in ((np.subtract, self._zeros), (np.multiply, self._scales)):
            if tensor is not None:
                grid = np.empty((band_of[-1] + 1, width), np.float32)
                read_float32(tensor, top * width, grid.reshape(-1), workspace)
                grids.append((operation, grid))
        step = max(1, _STEP_ELEMENTS // columns)
        for done in range(0, len(rows), step):
            part, own = rows[done : done + step], band_of[done : done + step]
            read_float32(self.base, (first + done) * columns, part.reshape(-1), workspace)
            for operation, grid in grids:
                self._apply(operation, part, grid[own[:1] if own[0] == own[-1] else own])

    def _apply(self, operation: np.ufunc, rows: Array, factors: Array) -> None:
        """`factors` has a row for each of `rows`, or one for all."""
        columns, size = self.shape[-1], self._block[1]
        if self._groups is not None:
            factors = factors.take(self._groups, axis=1)
        elif columns % size or len(factors) == 1:
            factors = factors.repeat(min(size, columns), axis=1)[:, :columns]
        elif size > 1:
            rows, factors = rows.reshape(len(rows), -1, size), factors[:, :, None]
        with np.errstate(all="ignore"):
            operation(rows, factors, out=rows)


def grid_shape(shape: Sequence[int], block: tuple[int, int]) -> tuple[int, ...]:
    """Return the shape that has one element for each block of the last two axes."""
    if len(shape) < 2 or min(block) < 1:
        raise ValueError(f"weights of shape {list(shape)} have no blocks of {list(block)}")
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def _are_below(indices: Array, limit: int) -> bool:
    return indices.dtype.kind in "iu" and bool(((indices >= 0) & (indices < limit)).all())
