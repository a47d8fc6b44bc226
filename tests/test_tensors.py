"""Index arithmetic and rounding, against numpy and torch."""

import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpttools.errors import UsageError
from ckpttools.storage.records import PiecewiseCrc
from ckpttools.tensors import strided
from ckpttools.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, all_finite, from_float32, to_float32
from ckpttools.tensors.lazy import InMemory, Joined
from ckpttools.tensors.stream import peek
from ckpttools.tensors.striped import Striped
from ckpttools.wording import parse_size


def assert_any_run_matches(data, tensor, wanted):
    flat = wanted.reshape(-1)
    start = data.draw(st.integers(0, len(flat)))
    count = data.draw(st.integers(0, len(flat) - start))
    assert tensor.shape == wanted.shape
    assert peek(tensor, start, count).tolist() == flat[start : start + count].tolist()


@given(st.data(), st.lists(st.tuples(st.integers(0, 6), st.integers(0, 40)), max_size=4), st.integers(0, 9))
def test_any_view(data, axes, offset):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    values = np.arange(offset + strided.span(shape, strides) + 1)
    wanted = torch.from_numpy(values).as_strided(shape, strides, offset).numpy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strided, "_LONGEST_SPAN_BYTES", data.draw(st.sampled_from([8, 200, 10**6])))
        patch.setattr(strided, "_SHORT_GAP_BYTES", data.draw(st.sampled_from([8, 10**6])))
        assert_any_run_matches(data, strided.Strided(InMemory(values, INT64), offset, shape, strides), wanted)


@given(st.data(), st.lists(st.integers(0, 5), min_size=1, max_size=8))
def test_any_join(data, lengths):
    values = np.arange(sum(lengths))
    parts = [InMemory(part, INT64) for part in np.split(values, np.cumsum(lengths)[:-1])]
    assert_any_run_matches(data, Joined(parts), values)


@given(st.data(), st.integers(0, 40), st.integers(1, 12), st.integers(0, 3))
def test_any_striping(data, count, ranks, offset):
    stripe = -(-count // ranks)
    rows = np.arange(stripe * ranks).reshape(ranks, stripe)
    vectors = [InMemory(np.concatenate([np.full(offset, -1), row]), INT64) for row in rows]
    assert_any_run_matches(data, Striped(vectors, offset, stripe, (count,)), np.arange(count))


@given(st.binary(min_size=1, max_size=60), st.lists(st.tuples(st.integers(0, 59), st.integers(1, 20)), max_size=12))
def test_a_crc_from_overlapping_pieces_in_any_order(content, reads):
    crc = PiecewiseCrc()
    for start, length in reads:
        if piece := content[start : start + length]:
            crc.add(start, start + len(piece), zlib.crc32(piece))
    for start, end in crc.gaps(len(content)):
        crc.add(start, end, zlib.crc32(content[start:end]))
    assert crc.whole(len(content)) == zlib.crc32(content)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_rounding_matches_torch_at_every_tie_and_beside_it(dtype):
    low_halves = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = ((np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) | low_halves).view(np.float32).reshape(-1)
    wanted = torch.from_numpy(values).to(getattr(torch, dtype.name))

    rounded = from_float32(values, dtype)

    is_number = ~np.isnan(values)
    assert np.array_equal(rounded.view(np.int16)[is_number], wanted.view(torch.int16).numpy()[is_number])
    assert np.array_equal(to_float32(rounded, dtype), wanted.float().numpy(), equal_nan=True)


@given(st.sampled_from([BFLOAT16, FLOAT16, FLOAT32]), st.lists(st.floats(width=32), max_size=5))
def test_finiteness_from_bit_patterns(dtype, numbers):
    values = from_float32(np.array(numbers, np.float32), dtype)
    assert all_finite(values, dtype) == np.isfinite(to_float32(values, dtype)).all()


@pytest.mark.parametrize(
    ("text", "nbytes"), [("5gb", 5 * 10**9), (" 1.5 GiB ", 3 << 29), ("500M", 5 * 10**8), ("123", 123), (7, 7)]
)
def test_sizes_as_people_type_them(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "0", "-1GB", "5 gigs", "1,5GB"])
def test_what_is_no_size(text):
    with pytest.raises(UsageError):
        parse_size(text)
