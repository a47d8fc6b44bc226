"""A matrix plus products of thin factors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from ckpttools.storage.read_ahead import Span
from ckpttools.tensors import kernel
from ckpttools.tensors.dtypes import FLOAT32, Array, DType
from ckpttools.tensors.lazy import LazyTensor, Workspace, read_cast
from ckpttools.tensors.matrices import read_rows, row_length, transposed

_TILE_ELEMENTS = 1 << 17
# With fewer rows, a product of high rank spends its time fetching the right factor.
_TILE_ROWS_AT_HIGH_RANK = 32


@dataclass(frozen=True, slots=True)
class Product:
    """`scale * left @ right`, where `right` counts as a matrix of its first axis by all the others."""

    left: LazyTensor
    right: LazyTensor
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], row_length(self.right)

    def transposed(self) -> Product:
        return Product(transposed(self.right), transposed(self.left), self.scale)

    def times(self, factor: float) -> Product:
        return Product(self.left, self.right, self.scale * factor)


class LowRankSum(LazyTensor):
    """`base` plus the products, in float32. An element's bits do not depend on the run that it is read in."""

    __slots__ = ("_columns", "_rank", "base", "products")

    def __init__(self, base: LazyTensor, products: Sequence[Product]) -> None:
        super().__init__(FLOAT32, base.shape)
        if any(product.shape != (base.shape[0], row_length(base)) for product in products):
            raise ValueError(f"{list(products)} do not fit {base!r}")
        self.base = base
        self.products = tuple(products)
        self._columns = row_length(base)
        self._rank = sum(product.right.shape[0] for product in products)

    def inputs(self) -> Sequence[LazyTensor]:
        return [self.base, *(factor for product in self.products for factor in (product.left, product.right))]

    def spans(self, start: int, count: int) -> Iterator[Span]:
        yield from self.base.spans(start, count)
        top, bottom = start // self._columns, -(-(start + count) // self._columns)
        for product in self.products:
            if rank := row_length(product.left):
                yield from product.left.spans(top * rank, (bottom - top) * rank)
                yield from () if start else product.right.spans(0, product.right.numel)

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        if kernel.path is not None and self._rank:
            self.read_as(FLOAT32, start, out, workspace)
        else:
            self._add_with_numpy(start, out, workspace)

    def read_as(self, dtype: DType, start: int, out: Array, workspace: Workspace) -> bool:
        """Widen, add, round and test in one pass of the kernel, in place where the base has the wanted dtype."""
        path, kind, columns, rank = kernel.path, dtype.kernel_kind, self._columns, self._rank
        if path is None or kind is None or not rank:
            return super().read_as(dtype, start, out, workspace)
        wide = FLOAT32 if self.base.dtype.kernel_kind is None else self.base.dtype
        base_kind = wide.kernel_kind
        assert base_kind is not None
        right = workspace.cache.get(self, 4 * rank * columns, lambda: _in_panels(self._right_factor(workspace)))
        top = start // columns
        left = self._left_rows(top, (start + len(out) - 1) // columns + 1 - top, workspace)
        is_finite, step = True, max(workspace.step_bytes // 2, min(rank, _TILE_ROWS_AT_HIGH_RANK) * columns)
        with workspace.scratch(0 if wide is dtype else min(step, len(out)), wide.carrier) as spare:
            for done in range(0, len(out), step):
                part = out[done : done + step]
                base = part if wide is dtype else spare[: len(part)]
                read_cast(self.base, wide, start + done, base, workspace)
                row, skip = divmod(start + done - top * columns, columns)
                rows = left[row : row + (skip + len(part) - 1) // columns + 1]
                is_finite &= kernel.compiled.add_low_rank(
                    path, base, base_kind, part, kind, rows, right, rank, columns, skip
                )
        return is_finite

    def _add_with_numpy(self, start: int, out: Array, workspace: Workspace) -> None:
        """BLAS rounds according to the shape of a call, so the tiles are fixed, whatever run is asked for."""
        columns, done = self._columns, 0
        tile_rows = max(1, _TILE_ELEMENTS // columns, min(self._rank, _TILE_ROWS_AT_HIGH_RANK))
        right = workspace.cache.get(self, 4 * self._rank * columns, lambda: self._right_factor(workspace))
        while done < len(out):
            index, within = divmod(start + done, tile_rows * columns)
            part = out[done : done + tile_rows * columns - within]
            count = min(tile_rows, self.shape[0] - index * tile_rows)
            read_cast(self.base, FLOAT32, start + done, part, workspace)
            left = self._left_rows(index * tile_rows, count, workspace)
            with workspace.scratch(count * columns, FLOAT32.carrier) as tile, np.errstate(all="ignore"):
                np.matmul(left, right, out=tile.reshape(count, columns))
                part += tile[within : within + len(part)]
            done += len(part)

    def _left_rows(self, first: int, count: int, workspace: Workspace) -> Array:
        parts = [read_rows(product.left, first, count, workspace) for product in self.products]
        return np.hstack(parts) if parts[1:] else parts[0]

    def _right_factor(self, workspace: Workspace) -> Array:
        parts = [read_rows(product.right, 0, product.right.shape[0], workspace) for product in self.products]
        with np.errstate(all="ignore"):
            for part, product in zip(parts, self.products, strict=True):
                part *= np.float32(product.scale)
        return np.vstack(parts) if parts[1:] else parts[0]


def _in_panels(right: Array) -> Array:
    """Pack a right factor in the order in which the kernel reads it."""
    width = kernel.compiled.PANEL
    if spare := -right.shape[1] % width:
        right = np.pad(right, [(0, 0), (0, spare)])
    return np.ascontiguousarray(right.reshape(len(right), -1, width).transpose(1, 0, 2))


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold BLAS to one thread: the pool fills the cores already, and BLAS's bits depend on its number of threads."""
    with threadpool_limits(limits=1, user_api="blas"):
        yield
