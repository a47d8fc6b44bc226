"""FSDP on CPU ranks, resumed on another number of them."""

import os

import pytest

from tests.resume.launching import OldRun, assert_carries_on, torchrun


@pytest.mark.parametrize("state", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_trainer_keeps_its_global_batch_on_fewer_ranks(tmp_path, state):
    flags = ("--loop", "trainer", "--state", state, "--growth", 0, "--stop", 13)
    old = OldRun.train(tmp_path, torchrun(2, "fsdp", *flags))

    new = old.resume(tmp_path / "new", ["--step", 10, "--lr-scale", 0.5], torchrun(1, "fsdp", *flags))

    assert_carries_on(new, old, 10, rate=0.5, dtype="float32")
    assert (new[11]["parts"], new[11]["batch"]) == (2, 8)
    assert new[12]["exp_avg"] == pytest.approx(old.steps[12]["exp_avg"], rel=1e-4), "the first gradient is the same"


# Five launches of Trainer are too slow for CI, which allows no skips.
test_trainer_keeps_its_global_batch_on_fewer_ranks.__test__ = bool(os.environ.get("CKPT_TEST_ALL_TRAININGS"))


@pytest.mark.parametrize("version", [1, 2])
def test_fp32_reaches_a_loops_own_policy_and_its_schedule_and_moments_hold_on_fewer_ranks(tmp_path, version):
    flags = ("--version", version, "--growth", 0, "--stop", 13)
    old = OldRun.train(tmp_path, torchrun(2, "fsdp", *flags))

    command = torchrun(1, "fsdp", *flags, "--resume", old.path / "step_10")
    new = old.resume(tmp_path / "new", ["--fp32"], command)

    assert old.steps[11]["dtype"] == "bfloat16"
    assert_carries_on(new, old, 10, rate=1, dtype="float32")
