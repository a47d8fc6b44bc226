"""Expert, pipeline and tensor parallelism, and FSDP, against the live models."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckpttools
from ckpttools.layouts.zero.tensor_parallel import whole_from_slices
from ckpttools.tensors.dtypes import FLOAT32, INT64
from ckpttools.tensors.lazy import InMemory
from ckpttools.tensors.mosaic import from_tiles
from ckpttools.tensors.stream import to_array
from tests.support import assert_same_tensors, flip_bit, load_weights, offset_of, rewrite, torchrun
from tests.test_tensors import assert_any_run_matches

CASES = ["fsdp", "fsdp-2d", "moe", "moe-replicated", "pipeline", "auto-tp"]


@pytest.fixture(scope="module")
def parallel(made_once):
    return made_once("parallel", lambda folder: torchrun(4, "tests.training.model_parallel", folder, *CASES))


@pytest.fixture
def copy(parallel, tmp_path):
    return lambda case: shutil.copytree(parallel / case, tmp_path / case)


@pytest.mark.parametrize("case", CASES)
def test_output_equals_the_live_model(parallel, tmp_path, small_blocks, case):
    result = ckpttools.convert(parallel / case, tmp_path)

    assert_same_tensors(load_weights(tmp_path), torch.load(parallel / f"{case}.pt"))
    assert result.warnings == []
    assert result.details["world_size"] == 4
    assert ckpttools.diff(parallel / case, tmp_path).same
    report = ckpttools.doctor(parallel / case)
    assert report.healthy
    assert [checkpoint.findings for checkpoint in report.checkpoints] == [[]]


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("moe", "layer_1_expert_7_mp_rank_00_model_states.pt"),
        ("moe", "bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt"),
        ("pipeline", "layer_04-model_states.pt"),
        ("pipeline", "mp_rank_01_model_states.pt"),
        ("auto-tp", "zero_pp_rank_1_mp_rank_01_optim_states.pt"),
        ("fsdp", "__2_0.distcp"),
        ("fsdp", ".metadata"),
    ],
)
def test_a_missing_file_is_named(copy, tmp_path, case, name):
    folder = copy(case)
    next(folder.rglob(name)).unlink()

    with pytest.raises(ckpttools.NotFoundError) as caught:
        ckpttools.convert(folder, tmp_path / "out")
    assert caught.value.path.name == name
    assert not ckpttools.doctor(folder).healthy


def test_experts_on_other_ranks_than_the_config_says_are_noticed(copy, tmp_path):
    folder = copy("moe-replicated")
    model_file = next(folder.glob("*/mp_rank_00_model_states.pt"))
    rewrite(model_file, lambda tree: tree["ds_config"].update(use_data_before_expert_parallelism=True))

    with pytest.raises(ckpttools.MismatchError):
        ckpttools.convert(folder, tmp_path / "out")


def test_experts_on_consecutive_ranks(parallel, copy, tmp_path):
    folder = copy("moe-replicated")
    rewrite(
        next(folder.glob("*/mp_rank_00_*")),
        lambda tree: tree["ds_config"].update(use_data_before_expert_parallelism=True),
    )
    paths = [next(folder.glob(f"*/*rank_{rank}_mp*optim_states.pt")) for rank in (1, 2)]
    trees = [torch.load(path, weights_only=False) for path in paths]
    first, second = (tree["optimizer_state_dict"]["single_partition_of_fp32_groups"] for tree in trees)
    first[1:], second[1:] = second[1:], first[1:]
    for tree, path in zip(trees, paths, strict=True):
        torch.save(tree, path)

    ckpttools.convert(folder, tmp_path / "out")

    assert_same_tensors(load_weights(tmp_path / "out"), torch.load(parallel / "moe-replicated.pt"))


@pytest.mark.parametrize(
    ("forget", "words"),
    [
        (lambda info: info.pop("affine_map"), "no universal_checkpoint_info.affine_map"),
        (lambda info: info["affine_map"]["params"].pop(r"^lm_head\.weight$"), "no entry for lm_head"),
    ],
)
def test_an_unrecorded_split_is_refused_not_guessed(copy, tmp_path, forget, words):
    folder = copy("auto-tp")
    rewrite(next(folder.glob("*/mp_rank_00_model_states.pt")), lambda tree: forget(tree["universal_checkpoint_info"]))

    with pytest.raises(ckpttools.UnsupportedError, match=words):
        ckpttools.zero_to_fp32(folder, tmp_path / "out")


def test_deepspeeds_other_kinds_of_split():
    from deepspeed.checkpoint import affine

    whole = torch.randn(12, 6)
    for split in (
        affine.sub_param_map((12, 6), [6, 3, 3], [[4, 2], [2, 1], [1, 2]], 0),
        affine.sub_param_map((12, 6), [4, 2], [[2, 2], [1, 1]], 1),
        affine.replicated_map((12, 6), 2, scale=0.5),
    ):
        slices = [InMemory(split.extract(whole, rank).numpy(), FLOAT32) for rank in range(2)]
        assert np.array_equal(to_array(whole_from_slices("w", split.to_dict(), slices, [])), whole.numpy())


def test_a_pipeline_resumes_on_fewer_data_parallel_ranks(parallel, tmp_path):
    ckpttools.reshard(parallel / "pipeline", tmp_path / "pipeline", world_size=2)

    torchrun(2, "tests.training.model_parallel", tmp_path, "pipeline")

    assert_same_tensors(torch.load(tmp_path / "pipeline.pt"), torch.load(parallel / "pipeline.pt"))


def test_fsdp_keys_can_be_chosen_and_agree_with_torchs_converter(parallel, tmp_path):
    dcp_to_torch_save(parallel / "fsdp", tmp_path / "theirs.pt")
    wanted = torch.load(tmp_path / "theirs.pt")["app"]["optim"]["state"]

    ckpttools.convert(parallel / "fsdp", tmp_path / "out", key="app.optim.state")

    flat = {f"{name}.{key}": tensor for name, state in wanted.items() for key, tensor in state.items()}
    assert_same_tensors(load_weights(tmp_path / "out"), flat)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_fsdp_as_trainer_and_accelerate_lay_it_out(tmp_path):
    weights = torch.nn.Linear(2, 3).state_dict()
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "in/pytorch_model_fsdp_0")
    dcp.save({"optimizer": {"state": {"weight": {"step": torch.ones(())}}}}, checkpoint_id=tmp_path / "in/optimizer_0")
    (tmp_path / "in/config.json").write_text("{}")

    ckpttools.convert(tmp_path / "in", tmp_path / "out")

    assert_same_tensors(load_weights(tmp_path / "out"), weights)
    assert (tmp_path / "out/config.json").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_two_models_in_one_fsdp_checkpoint_need_a_key(tmp_path):
    dcp.save({"actor": {"w": torch.ones(1)}, "critic": {"w": torch.zeros(1)}}, checkpoint_id=tmp_path)

    with pytest.raises(ckpttools.NotFoundError, match="actor, critic"):
        ckpttools.inspect(tmp_path)


@pytest.mark.parametrize("code", ["crc_mismatch", "truncated"])
def test_damage_in_an_fsdp_file(parallel, copy, tmp_path, code):
    path = copy("fsdp") / "__1_0.distcp"
    position = offset_of(path, torch.load(parallel / "fsdp.pt")["embed.weight"][6])
    flip_bit(path, position) if code == "crc_mismatch" else os.truncate(path, position)

    with pytest.raises(ckpttools.DamagedError) as caught:
        ckpttools.convert(path.parent, tmp_path / "out")
    assert (caught.value.code, caught.value.path) == (code, path)
    assert ckpttools.doctor(path.parent).checkpoints[0].findings[0].code == code


def cut_up(data, corner, values):
    axes = [axis for axis, size in enumerate(values.shape) if size > 1]
    if not axes or not data.draw(st.integers(0, 2)):
        return [(corner, InMemory(values.copy(), INT64))]
    axis = data.draw(st.sampled_from(axes))
    at = data.draw(st.integers(1, values.shape[axis] - 1))
    first, second = np.split(values, [at], axis)
    return cut_up(data, (*corner[:axis], corner[axis] + at, *corner[axis + 1 :]), second) + cut_up(data, corner, first)


@given(st.data(), st.lists(st.integers(1, 5), max_size=3).map(tuple))
def test_any_tiling(data, shape):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    tiles = cut_up(data, (0,) * len(shape), values)

    assert_any_run_matches(data, from_tiles(INT64, shape, tiles), values)
    with pytest.raises(ValueError, match="parts"):
        from_tiles(INT64, shape, tiles[1:])


def test_tiles_that_overlap_by_as_much_as_they_leave_out():
    half = InMemory(np.zeros((2, 2), np.int64), INT64)

    with pytest.raises(ValueError, match="overlap"):
        from_tiles(INT64, (2, 4), [((0, 0), half), ((0, 1), half)])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_fsdp_tensor_is_empty_only_if_its_chunk_is(tmp_path):
    dcp.save({"empty": torch.ones(0, 2), "full": torch.ones(3)}, checkpoint_id=tmp_path)
    assert ckpttools.load(tmp_path)["empty"].shape == (0, 2)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    entry = metadata.state_dict_metadata["full"]
    entry.size = entry.chunks[0].sizes = torch.Size([0])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))

    with pytest.raises(ckpttools.DamagedError):
        ckpttools.load(tmp_path)
