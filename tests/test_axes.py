"""Joining, cutting and swapping along any axis give what numpy gives, for any run of elements."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckpttools.tensors import axes
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import InMemory
from ckpttools.tensors.stream import peek


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_chain_of_rearrangements_equals_numpys(shape, data):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    tensor = InMemory(array, FLOAT32)
    for step in data.draw(st.lists(st.sampled_from(["swap", "join", "stack", "cut", "unstack"]), max_size=4)):
        axis, other = (data.draw(st.integers(-array.ndim, array.ndim - 1)) for _ in range(2))
        index, second = data.draw(st.integers(0, array.shape[axis] - 1)), InMemory(-array.copy(), FLOAT32)
        if step == "swap":
            array, tensor = array.swapaxes(axis, other), axes.swapped(tensor, axis, other)
        elif step == "join":
            array, tensor = np.concatenate([array, -array], axis), axes.concatenated([tensor, second], axis)
        elif step == "stack":
            array, tensor = np.stack([-array, array], axis), axes.stacked([second, tensor], axis)
        elif step == "cut" and index:
            tensor = axes.split(tensor, [index, array.shape[axis] - index], axis)[1]
            array = np.split(array, [index], axis)[1]
        elif step == "unstack" and array.ndim > 1:
            array, tensor = array.take(index, axis), axes.unstacked(tensor, axis)[index]
    start = data.draw(st.integers(0, array.size - 1))
    count = data.draw(st.integers(1, array.size - start))

    assert tensor.shape == array.shape
    assert peek(tensor, start, count).tolist() == array.reshape(-1)[start : start + count].tolist()
