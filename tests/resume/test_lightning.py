"""Lightning, whose fp16 run overflows part of the way through."""

import ckpttools
from tests.resume.launching import OldRun, assert_carries_on, assert_rescued, launch, python, steps


def test_a_resume_within_an_epoch_has_the_new_rate_and_precision_and_the_old_batches(tmp_path):
    script = python("lightning", "--package", "pytorch_lightning", "--precision", "bf16", "--growth", 0, "--stop", 30)
    old = OldRun.train(tmp_path, script)
    version, new = old.path / "lightning_logs/version_0", tmp_path / "new"

    options = ("--json", "--step", 10, "--fp32", "--lr-scale", 0.5, "--output", new)
    status, result = launch("resume", version, *options, "--", *script, "--output_dir", "logs", cwd=tmp_path)

    assert (status, result["outcome"]) == (0, "finished")
    assert_carries_on(steps(tmp_path / "logs"), old, 10, rate=0.5, dtype="float32")
    saves = {save.path.name: save.step for save in ckpttools.doctor(new).checkpoints}
    assert (saves["last.ckpt"], sorted(saves.values())) == (30, [10, 20, 30, 30])
    assert OldRun(old.path).files == old.files


def test_auto_rescues_a_run_whose_rotation_keeps_one_checkpoint(tmp_path):
    script = python("lightning", "--keep", 1, "--output_dir", "out")

    status, result = launch("run", "--auto", "--in-place", "--json", "--", *script, cwd=tmp_path)

    assert (status, result["outcome"]) == (0, "finished")
    assert len(result["attempts"]) > 1
    assert_rescued(steps(tmp_path / "out"))
    saves = tmp_path / "out/lightning_logs/version_0/checkpoints"
    assert ckpttools.doctor(saves.parent).last_good.step == 80
    assert [path.name for path in saves.glob("last*")] == ["last.ckpt"]
    assert not (saves / "_ckpt").exists()
