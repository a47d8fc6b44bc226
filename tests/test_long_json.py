"""Streaming one list out of a JSON object gives what `json.loads` gives."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpttools import DamagedError
from ckpttools.storage.long_json import read_json_around
from tests.support import opened

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('ab,]["\\ é'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab]", max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(VALUES, max_size=12),
    VALUES,
    st.sampled_from([None, 2]),
    st.sampled_from(["utf-8-sig", "utf-16"]),
    st.integers(8, 80),
)
def test_items_and_the_rest_come_out_whatever_the_chunk_size(
    tmp_path, monkeypatch, items, other, indent, encoding, chunk
):
    monkeypatch.setattr("ckpttools.storage.long_json._CHUNK_CHARACTERS", chunk)
    text = json.dumps({"step": 1, "log": items, "other": other}, indent=indent, ensure_ascii=False)
    (tmp_path / "state.json").write_text(text, encoding, newline="\r\n")
    taken = []

    rest = read_json_around(opened(tmp_path / "state.json"), "log", taken.append)

    assert (taken, rest) == (items, {"step": 1, "log": [], "other": other})


@given(st.data())
def test_a_file_that_is_cut_anywhere_is_damaged(tmp_path, data):
    text = json.dumps({"log": [{"loss": 1.25, "step": step} for step in range(4)], "last": 10})
    (tmp_path / "state.json").write_text(text[: data.draw(st.integers(0, len(text) - 1))])

    with pytest.raises(DamagedError):
        read_json_around(opened(tmp_path / "state.json"), "log", bool)
