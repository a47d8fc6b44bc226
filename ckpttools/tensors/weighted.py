"""A weighted sum of tensors of one shape."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckpttools.tensors.dtypes import BY_NAME, FLOAT32, Array
from ckpttools.tensors.lazy import LazyTensor, Workspace, read_cast

_STEP = 1 << 16


class WeightedSum(LazyTensor):
    """Summed in float64, so that equal tensors with weights that add up to one come out as they are."""

    __slots__ = ("_terms",)

    def __init__(self, terms: Sequence[tuple[float, LazyTensor]]) -> None:
        first = terms[0][1]
        super().__init__(BY_NAME["float64"] if all(t.dtype.itemsize == 8 for _, t in terms) else FLOAT32, first.shape)
        if any(tensor.shape != self.shape for _, tensor in terms):
            raise ValueError(f"{[tensor for _, tensor in terms]} differ in shape")
        self._terms = [(np.float64(weight), tensor) for weight, tensor in terms if weight]

    def inputs(self) -> Sequence[LazyTensor]:
        return [tensor for _, tensor in self._terms]

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        with workspace.scratch(len(out), np.dtype(np.float64)) as total, np.errstate(all="ignore"):
            total[:] = -0.0
            for weight, tensor in self._terms:
                read_cast(tensor, self.dtype, start, out, workspace)
                for done in range(0, len(out), _STEP):
                    total[done : done + _STEP] += np.multiply(out[done : done + _STEP], weight, dtype=np.float64)
            out[:] = total
