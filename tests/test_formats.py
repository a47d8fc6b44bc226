"""Our readers on what torch and safetensors write, and their loaders on what we write."""

import argparse
import json
import pickle
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import ckpttools
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.pickle_write import pickle_tree
from ckpttools.formats.torch_pickle import TorchUnpickler
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.output.writer import write_files
from ckpttools.tensors.dtypes import ALL_DTYPES
from tests.support import SAMPLES, assert_same_tensors, ckpt, ckpt_json, load_weights, opened


def awkward_tensors():
    base = torch.arange(6000.0).reshape(10, 20, 30)
    return {
        "whole": base,
        "permuted": base.permute(2, 0, 1),
        "column": base[:, 3, 5],
        "expanded": torch.arange(3.0).expand(4, 3),
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.empty(0, 4),
        "parameter": torch.nn.Parameter(torch.ones(3, dtype=torch.float16)),
        "naïve name [1]": torch.tensor([True]),
    }


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_views_in_every_protocol_and_container(tmp_path, small_blocks, protocol, is_zip, suffix):
    torch.save(awkward_tensors(), tmp_path / "in", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)

    output = ckpttools.convert(tmp_path / "in", tmp_path / f"out{suffix}").output

    assert_same_tensors(load_weights(output), awkward_tensors())


def test_every_dtype_through_both_formats(tmp_path):
    raw = (torch.arange(64) % 2).to(torch.uint8)
    tensors = {d.name: raw.clone().view(getattr(torch, d.name)) for d in ALL_DTYPES if d.safetensors_name}
    save_file(tensors, tmp_path / "a.safetensors")
    torch.save(tensors, tmp_path / "a.bin")

    assert_same_tensors(load_weights(ckpttools.convert(tmp_path / "a.safetensors", tmp_path / "b.bin").output), tensors)
    assert_same_tensors(load_weights(ckpttools.convert(tmp_path / "a.bin", tmp_path / "b.safetensors").output), tensors)


def test_torch_files_have_true_crcs_and_map_aligned(tmp_path, small_blocks):
    torch.save(awkward_tensors(), tmp_path / "in.pt")
    ckpttools.convert(tmp_path / "in.pt", tmp_path / "out.pt")

    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    mapped = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
    assert_same_tensors(mapped, awkward_tensors())
    assert {tensor.data_ptr() % 64 for tensor in mapped.values()} == {0}


def test_a_file_that_was_zipped_again_with_compression(tmp_path, small_blocks):
    torch.save(awkward_tensors(), tmp_path / "in.pt")
    with (
        zipfile.ZipFile(tmp_path / "in.pt") as old,
        zipfile.ZipFile(tmp_path / "z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))

    assert_same_tensors(load_weights(ckpttools.convert(tmp_path / "z.pt", tmp_path / "o").output), awkward_tensors())


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers() | st.tuples(st.integers()), inner)
        | st.dictionaries(st.text(), inner).map(OrderedDict)
        | st.sets(st.integers())
        | st.frozensets(st.text())
    ),
    max_leaves=12,
)


@given(PLAIN_DATA, st.integers(1, 5))
def test_plain_data_agrees_with_the_standard_library(value, protocol):
    read, _ = TorchUnpickler(None).load(pickle.dumps(value, protocol))

    assert read == value
    assert pickle.loads(pickle_tree(read, keep_views=False)[0]) == value


def test_any_tree_is_written_back_as_it_came(tmp_path):
    marked = torch.ones(2)
    marked.ds_id = 7
    flat, loop = torch.arange(10.0), []
    loop.append(loop)
    tree = {
        "state": torch.nn.Linear(2, 2).state_dict(),
        "views": [flat[:4], flat[4:].view(2, 3).t()],
        "objects": [argparse.Namespace(lr=0.1), torch.Size([1, 2]), torch.float16, tmp_path, 1 + 2j],
        "array": np.arange(3),
        "tensors": [marked, torch.nn.Parameter(torch.ones(1)), torch.eye(2).to_sparse()],
        "loop": loop,
    }
    torch.save(tree, tmp_path / "in.pt")

    write_files(
        {tmp_path / "out.pt": plan_torch_file(read_torch_file(opened(tmp_path / "in.pt")).tree, keep_views=True)}
    )

    back = torch.load(tmp_path / "out.pt", weights_only=False)
    assert repr(back) == repr(tree)
    assert back["state"]._metadata == tree["state"]._metadata
    assert back["views"][0].untyped_storage().data_ptr() == back["views"][1].untyped_storage().data_ptr()
    assert back["tensors"][0].ds_id == 7


@pytest.mark.parametrize("tensor", [torch.eye(2).to_sparse(), torch.tensor([1j]).conj(), torch.empty(2, device="meta")])
def test_a_tensor_that_is_no_plain_array_is_refused_by_name(tmp_path, tensor):
    torch.save({"fine": torch.ones(1), "odd": tensor}, tmp_path / "in.pt")

    with pytest.raises(ckpttools.UnsupportedError, match="'odd'"):
        ckpttools.convert(tmp_path / "in.pt", tmp_path / "out")


def test_a_training_checkpoint_is_flattened_or_picked_from(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    torch.save({"epoch": 3, "state_dict": model.state_dict(), "whole": model}, tmp_path / "in.ckpt")

    everything = ckpttools.convert(tmp_path / "in.ckpt", tmp_path / "all")
    assert "state_dict.0.weight" in load_weights(everything.output)
    assert "epoch" in everything.warnings[0]
    assert "--key state_dict" in everything.notes[0]
    for key in ("state_dict", "whole"):
        picked = ckpttools.convert(tmp_path / "in.ckpt", tmp_path / key, key=key)
        assert_same_tensors(load_weights(picked.output), model.state_dict())


@pytest.fixture
def sharded(tmp_path):
    return ckpttools.zero_to_fp32(SAMPLES / "trainer-zero3", tmp_path / "model", max_shard_size="5kB").output


def test_a_model_folder_round_trip(sharded, tmp_path):
    ckpttools.convert(sharded, tmp_path / "bin", file_format="torch", max_shard_size="7kB")
    ckpttools.convert(tmp_path / "bin", tmp_path / "back")

    assert_same_tensors(load_weights(tmp_path / "back"), load_weights(sharded))
    assert (tmp_path / "back/tokenizer.json").read_bytes() == (sharded / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("entry", "code"),
    [
        ({"ghost": "model-00001-of-00005.safetensors"}, "bad_index"),
        ({"model.norm.weight": "model-00001-of-00005.safetensors"}, "bad_index"),
        ({"ghost": "gone.safetensors"}, "missing_shard"),
        ({"ghost": "../outside.safetensors"}, "unsafe_name"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(sharded, entry, code):
    index = sharded / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | entry}))

    with pytest.raises(ckpttools.CkptError) as caught:
        ckpttools.inspect(sharded)
    assert caught.value.code == code


def test_inspect_describes_a_zero_checkpoint():
    status, report = ckpt_json("inspect", SAMPLES / "trainer-zero3")

    assert status == 0
    assert [report[key] for key in ("kind", "step", "stage", "world_size", "precision")] == [
        "zero",
        20,
        3,
        2,
        "bfloat16",
    ]
    assert report["tied"] == [["model.embed_tokens.weight", "lm_head.weight"]]
    assert report["tensors"][0] == {
        "name": "model.embed_tokens.weight",
        "dtype": "float32",
        "shape": [18, 16],
        "nbytes": 1152,
    }


def test_names_from_a_file_cannot_drive_the_terminal(tmp_path):
    save_file({"\x1b[2J[bold]x": torch.ones(1)}, tmp_path / "in.safetensors")

    assert r"\x1b[2J[bold]x" in ckpt("inspect", tmp_path / "in.safetensors").stdout


def test_a_stage3_module_is_not_converted_into_an_empty_model(tmp_path):
    with pytest.raises(ckpttools.DamagedError, match="zero-to-fp32"):
        ckpttools.convert(next(SAMPLES.glob("trainer-zero3/*/*model_states.pt")), tmp_path, key="module")
