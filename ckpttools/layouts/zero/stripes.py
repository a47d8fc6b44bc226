"""Stage 3 the other way: from whole parameters to the vector of one rank."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from ckpttools.tensors.dtypes import Array
from ckpttools.tensors.lazy import LazyTensor, Workspace
from ckpttools.tensors.striped import stripe_length


class Stripes:
    """Tensors cut for stage 3. All ranks share one, so that a plan does not grow with parameters times ranks."""

    def __init__(self, tensors: Sequence[LazyTensor], world_size: int) -> None:
        self.tensors = tensors
        self.starts = [0, *accumulate(stripe_length(tensor.shape, world_size) for tensor in tensors)]

    def of_rank(self, rank: int) -> LazyTensor:
        """Return that rank's stripe of each tensor, back to back, padded with zeros."""
        return _RankVector(self, rank)


class _RankVector(LazyTensor):
    __slots__ = ("_rank", "_stripes")

    def __init__(self, stripes: Stripes, rank: int) -> None:
        super().__init__(stripes.tensors[0].dtype, stripes.starts[-1:])
        self._stripes = stripes
        self._rank = rank

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        starts, done = self._stripes.starts, 0
        while done < len(out):
            index = bisect_right(starts, start + done) - 1
            tensor, stripe = self._stripes.tensors[index], starts[index + 1] - starts[index]
            within = start + done - starts[index]
            part = out[done : done + stripe - within]
            first = self._rank * stripe + within
            if real := max(0, min(len(part), tensor.numel - first)):
                tensor.read_into(first, part[:real], workspace)
            part[real:] = 0
            done += len(part)
