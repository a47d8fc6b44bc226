"""Tensors that ZeRO-3 has dealt out to its ranks, one equal stripe of each to every rank."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ckpttools.storage.read_ahead import Span
from ckpttools.tensors.dtypes import Array
from ckpttools.tensors.lazy import STEP_BYTES, LazyTensor, Shape, TensorMap, Workspace

_BAND_BYTES = 1 << 22
# A read of this size costs little more than the copying of its bytes.
_WIDEST_BAND_BYTES = 1 << 16


def stripe_length(shape: Sequence[int], world_size: int) -> int:
    return -(-math.prod(shape) // world_size)


def unstripe(shapes: Mapping[str, Shape], vectors: Sequence[LazyTensor]) -> TensorMap:
    """Return the tensors whose stripes lie back to back in each rank's vector."""
    stripes = {name: stripe_length(shape, len(vectors)) for name, shape in shapes.items()}
    widest = min(_WIDEST_BAND_BYTES, _BAND_BYTES // len(vectors)) // vectors[0].dtype.itemsize
    tensors: TensorMap = {}
    offset = 0
    for names in _neighbours(stripes, widest):
        band = _Band(vectors, offset, sum(stripes[name] for name in names)) if len(names) > 1 else None
        for name in names:
            tensors[name] = Striped(vectors, offset, stripes[name], shapes[name], band)
            offset += stripes[name]
    return tensors


class Striped(LazyTensor):
    """A tensor dealt out in equal stripes, each at the same offset of another vector. Surplus elements are padding.

    One object serves any number of stripes, so a plan's size does not grow with tensors times ranks.
    """

    __slots__ = ("_band", "_offset", "_stripe", "_vectors")

    def __init__(
        self, vectors: Sequence[LazyTensor], offset: int, stripe: int, shape: Sequence[int], band: _Band | None = None
    ) -> None:
        first = vectors[0]
        super().__init__(first.dtype, shape)
        if stripe * len(vectors) < self.numel or offset + stripe > first.numel:
            raise ValueError(f"stripes of {stripe} at {offset} do not make {self!r}")
        self._vectors = vectors
        self._offset = offset
        self._stripe = stripe
        self._band = band

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        index, within = divmod(start, self._stripe)
        # A reader that takes a small part, as resharding does for each new rank, would leave most of a band unused.
        is_pooled = workspace.is_in_pool and not workspace.reads_ahead  # Reading ahead joins the stripes already.
        if self._band is not None and is_pooled and 2 * out.nbytes >= min(self.nbytes, STEP_BYTES // 2):
            stripes = self._band.columns(self._offset, self._stripe, workspace)
            out[:] = stripes[index : -(-(start + len(out)) // self._stripe)].reshape(-1)[within : within + len(out)]
            return
        done = 0
        while done < len(out):
            count = min(self._stripe - within, len(out) - done)
            self._vectors[index].read_into(self._offset + within, out[done : done + count], workspace)
            done += count
            index, within = index + 1, 0

    def spans(self, start: int, count: int) -> Iterator[Span]:
        for index in range(start // self._stripe, -(-(start + count) // self._stripe)):
            first, last = max(0, start - index * self._stripe), min(self._stripe, start + count - index * self._stripe)
            yield from self._vectors[index].spans(self._offset + first, last - first)


class _Band:
    """The same short range of every vector. It holds the stripes of several tensors, and takes one read a rank."""

    __slots__ = ("_offset", "_vectors", "_width")

    def __init__(self, vectors: Sequence[LazyTensor], offset: int, width: int) -> None:
        self._vectors = vectors
        self._offset = offset
        self._width = width

    def columns(self, offset: int, count: int, workspace: Workspace) -> Array:
        """Return `count` elements from `offset` on, as one row for each vector."""
        # The cache lives as long as the ledger does, so bytes from it are always among those that get verified.
        nbytes = len(self._vectors) * self._width * self._vectors[0].dtype.itemsize
        rows = workspace.cache.get(self, nbytes, partial(self._read, workspace))
        return rows[:, offset - self._offset : offset - self._offset + count]

    def _read(self, workspace: Workspace) -> Array:
        rows = np.empty((len(self._vectors), self._width), self._vectors[0].dtype.carrier)
        for vector, row in zip(self._vectors, rows, strict=True):
            vector.read_into(self._offset, row, workspace)
        return rows


def _neighbours(stripes: dict[str, int], widest: int) -> Iterator[list[str]]:
    """Yield the names in order, in groups whose stripes fit a band. A wider stripe is a group of its own."""
    names: list[str] = []
    width = 0
    for name, stripe in stripes.items():
        if names and width + stripe > widest:
            yield names
            names, width = [], 0
        names.append(name)
        width += stripe
    yield names
