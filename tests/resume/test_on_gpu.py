"""What a CPU cannot run: the scalers, the strategies and the full state dicts that the frameworks use on a GPU."""

import pytest
import torch

from tests.resume.launching import OldRun, assert_carries_on, assert_rescued, launch, python, steps, torchrun

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = ("--device", "cuda")


@pytest.fixture(autouse=True)
def deepspeed_on_the_gpu(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")


@pytest.mark.parametrize("state", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_trainer_under_fsdp1_goes_on_in_fp32_on_fewer_ranks(tmp_path, state):
    flags = (*ON_GPU, "--version", 1, "--loop", "trainer", "--state", state, "--mixed", "bf16")
    flags += ("--growth", 0, "--stop", 13)
    old = OldRun.train(tmp_path, torchrun(2, "fsdp", *flags))

    new = old.resume(tmp_path / "new", ["--step", 10, "--fp32", "--lr-scale", 0.5], torchrun(1, "fsdp", *flags))

    assert old.steps[11]["dtype"] == "bfloat16"
    assert_carries_on(new, old, 10, rate=0.5, dtype="float32")
    assert (new[11]["parts"], new[11]["batch"]) == (2, 8)


@pytest.mark.parametrize("version", [1, 2])
def test_fp32_reaches_a_loops_own_policy(tmp_path, version):
    flags = (*ON_GPU, "--version", version, "--growth", 0, "--stop", 13)
    old = OldRun.train(tmp_path, torchrun(1, "fsdp", *flags))

    new = old.resume(tmp_path / "new", ["--fp32"], torchrun(1, "fsdp", *flags, "--resume", old.path / "step_10"))

    assert old.steps[11]["dtype"] == "bfloat16"
    assert_carries_on(new, old, 10, rate=1, dtype="float32")


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(torchrun(1, "fsdp", "--version", 1, "--loop", "trainer", "--mixed", "fp16"), id="Trainer, FSDP1"),
        pytest.param(python("lightning"), id="Lightning"),
        pytest.param(python("lightning", "--strategy", "fsdp"), id="Lightning, FSDP1"),
        pytest.param(python("lightning", "--strategy", "sharded"), id="Lightning, FSDP1, sharded saves"),
        pytest.param(python("lightning", "--strategy", "deepspeed_stage_2"), id="Lightning, ZeRO-2"),
    ],
)
def test_auto_rescues_an_fp16_overflow(tmp_path, command):
    options = ("--auto", "--in-place", "--json")

    status, result = launch("run", *options, "--", *command, *ON_GPU, "--output_dir", "out", cwd=tmp_path)

    assert (status, result.get("outcome")) == (0, "finished"), result
    assert len(result["attempts"]) > 1
    assert_rescued(steps(tmp_path / "out"))


@pytest.mark.parametrize("strategy", ["auto", "fsdp", "sharded", "deepspeed_stage_2"])
def test_lightning_goes_on_from_the_saved_state_in_fp32(tmp_path, strategy):
    script = python("lightning", *ON_GPU, "--strategy", strategy, "--precision", "bf16", "--growth", 0, "--stop", 20)
    old = OldRun.train(tmp_path, script)

    options = ("--json", "--step", 10, "--fp32", "--lr-scale", 0.5, "--output", "new")
    version = old.path / "lightning_logs/version_0"
    status, result = launch("resume", version, *options, "--", *script, "--output_dir", "logs", cwd=tmp_path)

    assert (status, result.get("outcome")) == (0, "finished"), result
    assert_carries_on(steps(tmp_path / "logs"), old, 10, rate=0.5, dtype="float32")
