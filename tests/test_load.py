"""`ckpttools.load` gives what `torch.load` gives, and runs nothing."""

import argparse
import collections
import dataclasses
import datetime
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckpttools
from tests.support import SAMPLES, assert_same_tensors, flip_bit, offset_of
from tests.test_formats import awkward_tensors


@dataclasses.dataclass
class Settings:
    weights: torch.Tensor


class Tagged(torch.Tensor):
    pass


def everything():
    marked = torch.ones(2, requires_grad=True)
    marked.ds_id = 7
    return {
        "tensors": awkward_tensors(),
        "special": [marked, torch.eye(2).to_sparse(), torch.tensor([1j]).conj(), torch.empty(2, device="meta")],
        "newer dtypes": [torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2, dtype=torch.uint16)],
        "torch": [torch.Size([1]), torch.bfloat16, torch.device("cpu"), torch.__version__],
        "numpy": [np.random.RandomState(0).get_state(), np.float32(1.5), np.arange(6).reshape(2, 3).T, np.dtype(">i2")],
        "python": [
            random.Random(0).getstate(),
            range(3),
            slice(1, 2),
            {1},
            b"\xff",
            Path("a"),
            datetime.date(2020, 1, 2),
        ],
        "containers": [argparse.Namespace(a=1), collections.Counter("aab"), collections.defaultdict(list, a=[1])],
        "state": torch.nn.Linear(2, 2).state_dict(),
    }


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_same_objects_as_torch(tmp_path, protocol):
    torch.save(everything(), tmp_path / "x.pt", pickle_protocol=protocol)

    ours, theirs = ckpttools.load(tmp_path / "x.pt"), torch.load(tmp_path / "x.pt", weights_only=False)

    assert repr(ours) == repr(theirs)
    assert ours["state"]._metadata == theirs["state"]._metadata
    assert ours["special"][0].ds_id == 7


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_keep_their_strides_and_share_their_storage(tmp_path, small_blocks, is_zip):
    torch.save(awkward_tensors(), tmp_path / "x.pt", _use_new_zipfile_serialization=is_zip)

    loaded = ckpttools.load(tmp_path / "x.pt")

    assert loaded["whole"].untyped_storage().resizable()
    assert_same_tensors(loaded, awkward_tensors())
    assert [t.stride() for t in loaded.values()] == [t.stride() for t in awkward_tensors().values()]
    loaded["whole"].zero_()
    assert not loaded["column"].any()


def test_safetensors_and_folders():
    file = SAMPLES / "trainer-zero2/model.safetensors"

    assert_same_tensors(ckpttools.load(file), load_file(file))
    assert ckpttools.load(file.parent)["model.norm.weight"].dtype == torch.float32


@pytest.mark.parametrize("map_location", ["meta", torch.device("meta"), {"cpu": "meta"}])
def test_map_location(tmp_path, map_location):
    torch.save({"w": torch.ones(2, 3).t()}, tmp_path / "x.pt")

    tensor = ckpttools.load(tmp_path / "x.pt", map_location)["w"]

    assert (tensor.device.type, tensor.shape) == ("meta", (3, 2))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_file_from_a_gpu_on_a_machine_without_one(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.serialization.location_tag", lambda _: "cuda:3")
    torch.save(torch.ones(2), tmp_path / "x.pt")

    with pytest.raises(ckpttools.CkptError, match='map_location="cpu"'):
        ckpttools.load(tmp_path / "x.pt")
    for map_location in ("cpu", {"cuda:3": "cpu"}, lambda storage, _: storage):
        assert ckpttools.load(tmp_path / "x.pt", map_location).tolist() == [1, 1]


def test_no_code_runs(tmp_path):
    class Explodes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save([Explodes(), np.array([Explodes()], dtype=object)], tmp_path / "x.pt")

    record, array = ckpttools.load(tmp_path / "x.pt")

    assert not (tmp_path / "ran").exists()
    assert (record.maker.name, record.args[1]) == ("open", "w")
    assert isinstance(array, ckpttools.Inert)


@pytest.mark.parametrize("allow", [[Settings, Tagged], ["tests.test_load.Settings", "tests.test_load.Tagged"]])
def test_a_class_is_inert_until_it_is_allowed(tmp_path, allow):
    torch.save([Settings(torch.ones(2)), torch.ones(1).as_subclass(Tagged)], tmp_path / "x.pt")

    inert = ckpttools.load(tmp_path / "x.pt")
    assert [str(record.maker) for record in inert] == ["tests.test_load.Settings", "tests.test_load.Tagged"]
    assert inert[0].state["weights"].tolist() == [1, 1]

    built = ckpttools.load(tmp_path / "x.pt", allow=allow)
    assert [type(value) for value in built] == [Settings, Tagged]
    assert built[0].weights.tolist() == [1, 1]


def test_a_flipped_bit_that_torch_loads_without_a_word(tmp_path):
    torch.save(torch.arange(100.0), tmp_path / "x.pt")
    flip_bit(tmp_path / "x.pt", offset_of(tmp_path / "x.pt", torch.arange(100.0)) + 40)
    assert torch.load(tmp_path / "x.pt")[10] != 10

    with pytest.raises(ckpttools.DamagedError, match="CRC"):
        ckpttools.load(tmp_path / "x.pt")
