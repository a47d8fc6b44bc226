"""The compiled kernel against numpy, on every path that this processor has."""

import ctypes
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpttools.tensors import kernel
from ckpttools.tensors.compare import compare_values
from ckpttools.tensors.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, all_finite, convert, from_float32, to_float32
from ckpttools.tensors.lazy import InMemory, Workspace
from ckpttools.tensors.low_rank import LowRankSum, Product
from ckpttools.tensors.matrices import transposed
from ckpttools.tensors.stream import peek

FLOATS = [FLOAT32, BFLOAT16, FLOAT16]
floats, seeds = st.sampled_from(FLOATS), st.integers(0, 1 << 32)
lengths = st.integers(0, 70) | st.integers(500, 1100)
every_path = pytest.mark.parametrize("path", kernel.PATHS)
is_built = pytest.mark.skipif(not kernel.PATHS, reason="run `python build_kernel.py`")


def on(path, function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "path", kernel.choose(path))
        return function(*arguments)


def hard_values(dtype):
    """Every 16-bit pattern. For float32, each under the low halves that lie at and beside a tie of either type."""
    if dtype is not FLOAT32:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype.carrier)
    ties = [0, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xC000, 0xE000, 0xF000]
    lows = np.array([(tie + step) & 0xFFFF for tie in ties for step in (-1, 0, 1)], np.uint32)
    return (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lows).reshape(-1).view(np.float32)


def draw(seed, dtype, count, wild):
    """Ordinary weights, of which `wild` are replaced by zeros, subnormals, large values, infinities or NaN."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(count, np.float32)
    odd = np.array([0, -0.0, 1e-40, 3e-8, 65519, 65520, 3.4e38, np.inf, -np.inf, np.nan, -np.nan], np.float32)
    if count:
        values[rng.integers(count, size=wild)] = rng.choice(odd, wild)
    return on("numpy", from_float32, values, dtype)


def misaligned(values, skew):
    """A copy that starts at any address and ends where its allocation does, so that a sanitizer sees an overrun."""
    memory = (ctypes.c_char * (values.nbytes + skew))()
    copy = np.frombuffer(memory, values.dtype, values.size, skew)
    copy[:] = values
    return copy


def cast(path, values, source, target, skew=0):
    out = misaligned(np.zeros(len(values), target.carrier), skew)
    return on(path, convert, values, source, out, target), out.tobytes()


@every_path
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_casts_give_numpys_bits_for_every_hard_value(path, source, target):
    values = hard_values(source)
    assert cast(path, values, source, target) == cast("numpy", values, source, target)


@every_path
@given(floats, floats, seeds, lengths, st.integers(0, 3), st.integers(1, 64))
def test_casts_at_any_length_and_address(path, source, target, seed, count, wild, skew):
    values = draw(seed, source, count, wild)

    is_finite, bits = cast(path, misaligned(values, skew), source, target, skew)

    assert (is_finite, bits) == cast("numpy", values, source, target)
    assert is_finite == np.isfinite(to_float32(np.frombuffer(bits, target.carrier), target)).all()


@every_path
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_value_is_found_wherever_it_stands(path, dtype, bad):
    for index in range(131):
        values = np.full(131, -65000, np.float32)
        assert on(path, all_finite, from_float32(values, dtype), dtype)
        values[index] = bad
        assert not on(path, all_finite, from_float32(values, dtype), dtype)


def read_as(path, tensor, dtype, start, count):
    out = misaligned(np.zeros(count, dtype.carrier), 4)
    return on(path, tensor.read_as, dtype, start, out, Workspace(None)), out


@every_path
@given(floats, floats, seeds, st.integers(1, 11), lengths.filter(bool), st.sampled_from([1, 3, 16, 130]), st.data())
def test_a_low_rank_sum_is_rounded_once_and_alike_in_any_run(path, source, target, seed, rows, columns, rank, data):
    base = draw(seed, source, rows * columns, data.draw(st.integers(0, 2))).reshape(rows, columns)
    left = draw(seed + 1, FLOAT32, rows * rank, 0).reshape(rows, rank)
    right = draw(seed + 2, FLOAT32, rank * columns, 0).reshape(rank, columns)
    tensor = LowRankSum(InMemory(base, source), [Product(InMemory(left, FLOAT32), InMemory(right, FLOAT32), 0.5)])
    start = data.draw(st.integers(0, tensor.numel - 1))
    count = data.draw(st.integers(1, tensor.numel - start))

    whole = read_as(path, tensor, FLOAT32, 0, tensor.numel)[1]
    is_finite, run = read_as(path, tensor, target, start, count)

    exact = to_float32(base, source) + left.astype(np.float64) @ right * 0.5
    np.testing.assert_allclose(whole, exact.reshape(-1), rtol=1e-6, atol=1e-6 * rank)
    assert (is_finite, run.tobytes()) == cast("numpy", whole[start : start + count], FLOAT32, target)
    if path == "avx512":
        assert whole.tobytes() == read_as("avx2", tensor, FLOAT32, 0, tensor.numel)[1].tobytes()


@every_path
@given(floats, floats, seeds, lengths, st.integers(0, 9), st.sampled_from([0, 1e-3, 1, math.inf]))
def test_comparing_gives_numpys_tally(path, x_dtype, y_dtype, seed, count, wild, atol):
    xs, ys = misaligned(draw(seed, x_dtype, count, wild), 4), misaligned(draw(seed, y_dtype, count, wild // 2), 4)
    arguments = (compare_values, xs, x_dtype, ys, y_dtype, atol)
    assert on(path, *arguments) == on("numpy", *arguments)


@pytest.mark.parametrize("path", ["numpy", *kernel.PATHS[-1:]])
@given(st.sampled_from(["uint8", "int16", "int32", "int64", "complex128"]), st.integers(1, 150), st.integers(1, 150))
def test_transposing_any_shape_and_width(path, name, rows, columns):
    dtype = BY_NAME[name]
    values = np.random.default_rng(rows).integers(0, 250, (rows, columns)).astype(dtype.carrier)
    assert on(path, peek, transposed(InMemory(values, dtype)), 0, values.size).tobytes() == values.T.tobytes()


@is_built
def test_buffers_that_do_not_fit_a_call_are_refused():
    compiled, wide, narrow = kernel.compiled, np.zeros(64, np.float32), np.zeros(64, np.uint16)
    frozen = np.frombuffer(bytes(128), np.uint16)
    left, right = np.zeros(1, np.float32), np.zeros(64, np.float32)
    assert compiled.add_low_rank(0, wide, 0, narrow, 1, left, right, 1, 64, 0)
    for function, *arguments in [
        (compiled.convert, len(kernel.PATHS), wide, 0, narrow, 1),
        (compiled.convert, 0, wide, 3, narrow, 1),
        (compiled.convert, 0, wide, 0, narrow[1:], 1),
        (compiled.convert, 0, wide, 0, frozen, 1),
        (compiled.convert, 0, wide[::2], 0, narrow[:32], 1),
        (compiled.convert, 0, wide, 0, wide.view(np.uint16)[:64], 1),
        (compiled.compare, 0, wide, 0, narrow[1:], 1, 0.0),
        (compiled.add_low_rank, 0, wide, 0, narrow, 1, left, right, 0, 64, 0),
        (compiled.add_low_rank, 0, wide, 0, narrow, 1, left, right, 1 << 62, 64, 0),
        (compiled.add_low_rank, 0, wide, 0, narrow, 1, left, right, 1, 0, 0),
        (compiled.add_low_rank, 0, wide, 0, narrow, 1, left, right, 1, 65, 0),
        (compiled.add_low_rank, 0, wide, 0, narrow, 1, left, right, 1, 64, 1),
        (compiled.transpose, wide, 9, right, 8, 8, 8, 4),
        (compiled.transpose, wide, 8, right, 1 << 63, 8, 8, 4),
        (compiled.transpose, wide, 8, right, 8, 8, 8, 3),
        (compiled.transpose, wide, -8, right, 8, 8, 8, 4),
    ]:
        with pytest.raises((ValueError, TypeError, OverflowError)):
            function(*arguments)


@pytest.mark.parametrize("path", ["numpy", *kernel.PATHS])
def test_the_version_names_the_kernel_in_use(path):
    command, environment = [sys.executable, "-m", "ckpttools", "--version"], os.environ | {"CKPT_KERNEL": path}

    first, second = subprocess.check_output(command, env=environment, text=True).splitlines()

    assert first.startswith("ckpttools 0.")
    assert second.startswith("kernel: numpy" if path == "numpy" else f"kernel: compiled, {path}")
