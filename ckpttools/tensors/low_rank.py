"""A matrix plus products of thin factors, computed a tile of rows at a time."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from threadpoolctl import threadpool_limits

from ckpttools.tensors.dtypes import FLOAT32, Array
from ckpttools.tensors.lazy import LazyTensor, Workspace, read_float32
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


@dataclass(slots=True)
class _Tile:
    owner: LowRankSum
    right: Array
    values: Array
    index: int | None = None


# Each thread keeps its last tile, and a right factor lives only as long as a tile uses it.
_last_tiles: WeakKeyDictionary[Workspace, _Tile] = WeakKeyDictionary()
_right_factors: WeakValueDictionary[LowRankSum, Array] = WeakValueDictionary()


class LowRankSum(LazyTensor):
    """In float32. BLAS rounds according to the shape of a call, so the tiles are fixed, whatever run is asked for."""

    __slots__ = ("__weakref__", "_lock", "_products", "_tile_rows", "base")

    def __init__(self, base: LazyTensor, products: Sequence[Product]) -> None:
        super().__init__(FLOAT32, base.shape)
        if any(product.shape != (base.shape[0], row_length(base)) for product in products):
            raise ValueError(f"{list(products)} do not fit {base!r}")
        self.base = base
        self._products = tuple(products)
        rank = sum(product.right.shape[0] for product in products)
        self._tile_rows = max(1, _TILE_ELEMENTS // max(1, row_length(base)), min(rank, _TILE_ROWS_AT_HIGH_RANK))
        self._lock = threading.Lock()

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        tile_elements = self._tile_rows * row_length(self)
        done = 0
        while done < len(out):
            index, within = divmod(start + done, tile_elements)
            part = out[done : done + tile_elements - within]
            with np.errstate(all="ignore"):
                update = self._tile(index, workspace)[within : within + len(part)]
                read_float32(self.base, start + done, part, workspace)
                part += update
            done += len(part)

    def _tile(self, index: int, workspace: Workspace) -> Array:
        tile = _last_tiles.get(workspace)
        if tile is None or tile.owner is not self:
            values = np.empty((min(self._tile_rows, self.shape[0]), row_length(self)), np.float32)
            tile = _last_tiles[workspace] = _Tile(self, self._right_factor(workspace), values)
        if tile.index != index:
            first = index * self._tile_rows
            count = min(self._tile_rows, self.shape[0] - first)
            lefts = [read_rows(product.left, first, count, workspace) for product in self._products]
            np.matmul(np.hstack(lefts) if lefts[1:] else lefts[0], tile.right, out=tile.values[:count])
            tile.index = index
        return tile.values.reshape(-1)

    def _right_factor(self, workspace: Workspace) -> Array:
        with self._lock:
            if (right := _right_factors.get(self)) is None:
                parts = [read_rows(product.right, 0, product.right.shape[0], workspace) for product in self._products]
                for part, product in zip(parts, self._products, strict=True):
                    part *= np.float32(product.scale)
                right = _right_factors[self] = np.vstack(parts) if parts[1:] else parts[0]
            return right


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The writer's threads fill the cores already, and BLAS's own would make the result depend on their number."""
    with threadpool_limits(limits=1, user_api="blas"):
        yield
