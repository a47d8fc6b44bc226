"""Stage 3 the other way: from whole parameters to the vector of one rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from ckpttools.storage.read_ahead import Span
from ckpttools.tensors.dtypes import Array
from ckpttools.tensors.lazy import LazyTensor, Workspace, runs_across
from ckpttools.tensors.striped import stripe_length


class Stripes:
    """Tensors cut for stage 3. All ranks share one, so that a plan does not grow with parameters times ranks."""

    def __init__(self, tensors: Sequence[LazyTensor], world_size: int) -> None:
        self.tensors = tensors
        self.lengths = [stripe_length(tensor.shape, world_size) for tensor in tensors]
        self.ends = list(accumulate(self.lengths))

    def of_rank(self, rank: int) -> LazyTensor:
        """Return that rank's stripe of each tensor, back to back, padded with zeros."""
        return _RankVector(self, rank)


class _RankVector(LazyTensor):
    __slots__ = ("_rank", "_stripes")

    def __init__(self, stripes: Stripes, rank: int) -> None:
        super().__init__(stripes.tensors[0].dtype, stripes.ends[-1:])
        self._stripes = stripes
        self._rank = rank

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        out[:] = 0
        for tensor, first, done, count in self._runs(start, len(out)):
            tensor.read_into(first, out[done : done + count], workspace)

    def spans(self, start: int, count: int) -> Iterator[Span]:
        for tensor, first, _, taken in self._runs(start, count):
            yield from tensor.spans(first, taken)

    def _runs(self, start: int, count: int) -> Iterator[tuple[LazyTensor, int, int, int]]:
        """Yield (tensor, place in it, place in the run, length) for all of a run that is not padding."""
        for index, within, done, taken in runs_across(self._stripes.ends, start, count):
            tensor, first = self._stripes.tensors[index], self._rank * self._stripes.lengths[index] + within
            if first < tensor.numel:
                yield tensor, first, done, min(taken, tensor.numel - first)
