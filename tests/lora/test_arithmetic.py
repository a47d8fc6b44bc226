"""The lazy operations against numpy, for runs that start and end anywhere."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckpttools.models.vocabulary import with_rows
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import InMemory
from ckpttools.tensors.low_rank import LowRankSum, Product
from ckpttools.tensors.matrices import Multiplied, WithRowNorms, replace_rows, transposed
from ckpttools.tensors.reductions import column_norms
from ckpttools.tensors.stream import peek, to_array

sizes = st.integers(1, 40)


def matrix(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def lazy(values):
    return InMemory(np.ascontiguousarray(values), FLOAT32)


def assert_reads_as(tensor, want, data):
    whole = to_array(tensor)
    np.testing.assert_allclose(whole, want, rtol=1e-4, atol=1e-5)
    start = data.draw(st.integers(0, tensor.numel - 1))
    count = data.draw(st.integers(1, tensor.numel - start))
    assert peek(tensor, start, count).tobytes() == whole.reshape(-1)[start : start + count].tobytes()


@given(sizes, sizes, st.integers(1, 5), st.integers(1, 200), st.booleans(), st.data())
def test_low_rank_sum_gives_the_same_bits_for_any_run(rows, columns, rank, tile, flipped, data):
    base, left, right = matrix(rows, columns), matrix(rows, rank), matrix(rank, columns)
    products = [Product(lazy(left), lazy(right), 0.5), Product(lazy(left[:, :1]), lazy(right[:1]), -2)]
    want = base + 0.5 * left @ right - 2 * left[:, :1] @ right[:1]
    if flipped:
        base, want, products = base.T, want.T, [product.transposed() for product in products]
    with mock.patch("ckpttools.tensors.low_rank._TILE_ELEMENTS", tile):
        assert_reads_as(LowRankSum(lazy(base), products), want, data)


@given(sizes, sizes, st.sampled_from(["row", "column", "value"]), st.data())
def test_multiplying_broadcasts(rows, columns, kind, data):
    base, other = matrix(rows, columns), matrix(rows if kind == "column" else 1, columns if kind == "row" else 1)
    assert_reads_as(Multiplied(lazy(base), lazy(other)), base * other, data)


@given(sizes, sizes, st.data())
def test_norms_of_rows_and_columns(rows, columns, data):
    base, lengths = matrix(rows, columns), matrix(rows)
    want = base * (lengths / np.linalg.norm(base, axis=1))[:, None]
    assert_reads_as(WithRowNorms(lazy(base), lazy(lengths)), want, data)
    with mock.patch("ckpttools.tensors.reductions._STEP_ELEMENTS", 20):
        assert_reads_as(column_norms(transposed(lazy(base))), np.linalg.norm(base, axis=1)[None], data)


@given(sizes, sizes, sizes, st.data())
def test_resizing_cuts_or_appends_the_mean(rows, columns, new_rows, data):
    base = matrix(rows, columns)
    want = np.concatenate([base, np.tile(base.mean(0), (new_rows, 1))])[:new_rows]
    assert_reads_as(with_rows(lazy(base), new_rows), want, data)


@given(sizes, sizes, st.data())
def test_replacing_rows_in_any_order(rows, columns, data):
    indices = data.draw(st.lists(st.integers(0, rows - 1), min_size=1, max_size=8))
    base, new = matrix(rows, columns), matrix(len(indices), columns) + 9
    want = base.copy()
    for index, row in zip(indices, new, strict=True):
        want[index] = row
    assert_reads_as(replace_rows(lazy(base), indices, lazy(new)), want, data)
