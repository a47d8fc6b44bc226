"""What PiSSA and OLoRA took out of a weight before training began. The adapter is relative to the remainder."""

from __future__ import annotations

import threading

import numpy as np

from ckpttools.tensors.dtypes import FLOAT32, Array
from ckpttools.tensors.lazy import LazyTensor, Window, cast
from ckpttools.tensors.low_rank import Product
from ckpttools.tensors.reductions import Deferred
from ckpttools.tensors.stream import to_array

_one_matrix_at_a_time = threading.Lock()
_GRAM_ROWS = 1024


def initial_removal(weight: LazyTensor, init: str, rank: int, scale: float) -> Product:
    """Return the product to add to `weight`, which is [out, in]. Either method projects it onto `rank` directions."""
    rows, columns = weight.shape
    rank = min(rank, rows, columns)

    def factors() -> Array:
        with _one_matrix_at_a_time:
            matrix = to_array(cast(weight, FLOAT32))
            if not np.isfinite(matrix).all():
                return np.full((rows + columns) * rank, np.nan)
            left, right = _top_singular_part(matrix, rank) if init == "pissa" else _leading_qr_part(matrix, rank)
        return np.concatenate([left.reshape(-1), right.reshape(-1)])

    both = Deferred(((rows + columns) * rank,), factors)
    left, right = Window(both, 0, (rows, rank)), Window(both, rows * rank, (rank, columns))
    return Product(left, right, -1.0 if init == "pissa" else -scale)


def _top_singular_part(matrix: Array, rank: int) -> tuple[Array, Array]:
    """Factor the top singular part by the smaller Gram matrix in float64, which is as exact as an SVD and faster."""
    if matrix.shape[0] < matrix.shape[1]:
        left, right = _top_singular_part(matrix.T, rank)
        return right.T, left.T
    gram = np.zeros((matrix.shape[1],) * 2)
    for first in range(0, len(matrix), _GRAM_ROWS):
        band = matrix[first : first + _GRAM_ROWS].astype(np.float64)
        gram += band.T @ band
    directions = np.linalg.eigh(gram)[1][:, -rank:].astype(np.float32)
    return matrix @ directions, directions.T


def _leading_qr_part(matrix: Array, rank: int) -> tuple[Array, Array]:
    """Factor the leading part of a QR decomposition, which depends on the matrix's first columns alone."""
    directions = np.linalg.qr(matrix[:, :rank])[0]
    return directions, directions.T @ matrix
