"""Unmodified DeepSpeed resumes a resharded checkpoint, and carries on as if nothing had happened."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpttools
from ckpttools.layouts.zero.stripes import Stripes
from ckpttools.tensors.dtypes import INT64
from ckpttools.tensors.lazy import InMemory
from tests.support import SAMPLES, assert_same_tensors, ckpt_json, fingerprint, flip_bit, offset_of, rewrite, torchrun
from tests.test_tensors import assert_any_run_matches
from tests.training.toy import CASES

SHARDED = [case for case in CASES if not case.startswith("z0")]


@pytest.fixture(scope="module", params=[1, 2, 4])
def resumed(request, trained, tmp_path_factory):
    """The three-rank checkpoints, resharded and then loaded and trained on by DeepSpeed."""
    folder = tmp_path_factory.mktemp("resumed")
    for case in SHARDED:
        ckpttools.reshard(trained / case / "checkpoint", folder / case, world_size=request.param)
    torchrun(request.param, "tests.training.data_parallel", "resume", folder)
    return folder


@pytest.mark.parametrize("case", SHARDED)
def test_state_is_equal_bit_for_bit_and_the_loss_curve_goes_on(trained, resumed, case):
    after, before = torch.load(resumed / f"{case}.pt"), torch.load(trained / case / "truth.pt")

    assert_same_tensors(after["weights"], before["weights"])
    assert_same_tensors(after["moments"], before["moments"])
    assert (after["step"], after["loss_scale"]) == (before["step"], before["loss_scale"])
    # Gradients are summed in another order, in the training's precision.
    tolerance = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}[case.split("-")[1]]
    assert after["next_losses"] == pytest.approx(before["next_losses"], rel=tolerance)


@pytest.mark.parametrize("case", SHARDED)
def test_there_and_back_gives_the_files_that_deepspeed_wrote(trained, tmp_path, small_blocks, case):
    ckpttools.reshard(trained / case / "checkpoint", tmp_path / "many", world_size=29)
    ckpttools.reshard(tmp_path / "many", tmp_path / "back", world_size=3)

    assert ckpttools.diff(tmp_path / "many", trained / case / "checkpoint").same
    for path in (trained / case / "checkpoint").glob("*/*optim_states.pt"):
        assert ckpttools.diff(path, tmp_path / "back" / path.parent.name / path.name).same


@pytest.mark.parametrize(
    ("size", "names"), [(1, ["rng_state.pth"]), (3, [f"rng_state_{rank}.pth" for rank in range(3)])]
)
def test_trainers_side_files_come_along(tmp_path, size, names):
    status, report = ckpt_json("reshard", SAMPLES / "trainer-zero3", tmp_path / "out", "--world-size", size)

    before, after = fingerprint(SAMPLES / "trainer-zero3"), fingerprint(tmp_path / "out")
    assert (status, report["global_batch"]) == (0, 4)
    assert [name for name in after if name.startswith("rng")] == names
    assert all(after[name] == before[name] for name in ("latest", "scheduler.pt", "trainer_state.json", "config.json"))
    assert ckpttools.doctor(tmp_path / "out").checkpoints[0].world_size == size


def test_a_flipped_bit_in_a_moment_is_not_passed_on(checkpoint, tmp_path):
    folder = checkpoint("z2-fp16")
    path = next(folder.glob("*/zero_pp_rank_1_*"))
    state = torch.load(path, weights_only=False)["optimizer_state_dict"]["base_optimizer_state"]["state"]
    flip_bit(path, offset_of(path, state[0]["exp_avg"]))

    with pytest.raises(ckpttools.DamagedError):
        ckpttools.reshard(folder, tmp_path / "out", world_size=2)
    assert not (tmp_path / "out").exists()


def test_quantised_optimizer_state_is_refused(checkpoint, tmp_path):
    folder = checkpoint("z2-fp16")
    for path in folder.glob("*/*optim_states.pt"):
        rewrite(
            path, lambda t: t["optimizer_state_dict"]["base_optimizer_state"]["state"][0].update(absmax=torch.ones(2))
        )

    with pytest.raises(ckpttools.UnsupportedError, match="absmax"):
        ckpttools.reshard(folder, tmp_path / "out", world_size=2)


@given(st.data(), st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(1, 9))
def test_any_restriping(data, lengths, ranks):
    arrays = [np.arange(1, length + 1) * (index + 1) for index, length in enumerate(lengths)]
    rank = data.draw(st.integers(0, ranks - 1))
    wanted = np.concatenate([np.pad(a, (0, -len(a) % ranks)).reshape(ranks, -1 if len(a) else 0)[rank] for a in arrays])

    assert_any_run_matches(data, Stripes([InMemory(array, INT64) for array in arrays], ranks).of_rank(rank), wanted)


def test_subfolders_come_along(sample, tmp_path):
    (folder := sample("trainer-zero3") / "additional_chat_templates").mkdir()
    (folder / "tools.jinja").write_text("{{ tools }}")

    ckpttools.reshard(folder.parent, tmp_path / "out", world_size=3)

    assert (tmp_path / "out/additional_chat_templates/tools.jinja").read_text() == "{{ tools }}"
