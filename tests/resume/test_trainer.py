import json
import shutil

import pytest
import torch

from tests.resume.launching import (
    HALF,
    OldRun,
    assert_carries_on,
    assert_moves_at,
    assert_replays,
    assert_rescued,
    launch,
    needs_fp16,
    on_request,
    one_rank,
    python,
    steps,
    wide,
)
from tests.support import fingerprint, flip_bit, offset_of

SCRIPT = python("trainer", "--dropout", 0.05)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return OldRun.train(tmp_path_factory.mktemp("trainer"), SCRIPT)


def test_unchanged_resume_replays_the_run_and_reports_its_death(old, tmp_path):
    status, result = old.try_resume(tmp_path / "new", ["--step", 10], SCRIPT)

    assert_replays(steps(tmp_path / "new"), old, 11, 80)
    assert status == 0
    if old.died:
        assert result["outcome"] in ("loss_scale", "nan_loss")
        assert "--fp32 --lr-scale 0.5" in result["advice"]


@needs_fp16
def test_dead_run_is_rescued_and_a_bare_second_resume_does_not_compound(old, tmp_path):
    assert old.died
    new = old.resume(tmp_path / "new", ["--fp32", "--lr-scale", 0.5], [*SCRIPT, "--keep", "3"])

    assert_carries_on(new, old, 30, rate=0.5, dtype="float32")
    assert_moves_at(new, 31)
    assert_rescued(new)
    assert not (tmp_path / "new" / "checkpoint-30").exists(), "rotation took the links"
    history = json.loads((tmp_path / "new" / "checkpoint-80" / "trainer_state.json").read_text())["log_history"]
    assert history[49]["learning_rate"] in (new[50]["rates"][0], new[51]["rates"][0]), "4.x logs the next step's"

    status, result = launch("resume", "--json", "--step", 60, "--lr-scale", 0.5, cwd=tmp_path)

    assert (status, result["output"]) == (0, str(tmp_path / "new-resume-1"))
    assert_replays(steps(tmp_path / "new-resume-1"), OldRun(tmp_path / "new"), 61, 80)
    assert fingerprint(old.path) == old.files


def test_fp32_lasts_exactly_the_steps_asked_for(old, tmp_path):
    new = old.resume(tmp_path / "new", ["--step", 10, "--fp32-steps", 7, "--lr-scale", 0.25], SCRIPT)

    assert [row["dtype"] for row in new.values()] == ["float32"] * 7 + [HALF] * 63
    assert [new[step]["data"] for step in range(11, 81)] == [old.steps[step]["data"] for step in range(11, 81)]
    assert new[18]["rates"] == [0.25 * rate for rate in old.steps[18]["rates"]]
    assert_moves_at(new, 17)
    assert_rescued(new)


@needs_fp16
def test_auto_escalates_while_rotation_keeps_one_checkpoint(tmp_path):
    # At this growth half the rate overflows too, whichever save the watch had time to vouch for.
    script = python("trainer", "--keep", 1, "--growth", 24, "--output_dir", "out")

    status, result = launch("run", "--auto", "--json", "--", *script, cwd=tmp_path)

    tried = [(attempt["changes"]["lr_scale"], attempt["changes"]["precision"]) for attempt in result["attempts"]]
    assert (status, tried) == (0, [(1, None), (0.5, None), (0.5, "fp32")])
    assert result["attempts"][1]["step"] in (10, 20), "the watch needs some steps to know that a save is good"
    assert result["output"] == str(tmp_path / "out-resume-1")
    assert_rescued(steps(tmp_path / "out-resume-1"))


@wide
def test_folder_fixed_in_the_script_is_warned_of_and_keeps_its_checkpoints(old, tmp_path):
    run = shutil.copytree(old.path, tmp_path / "fixed-in-script")
    saves = {path: fingerprint(path) for path in run.glob("checkpoint-*")}

    status, result = launch("resume", run, "--json", "--bf16", "--step", 20, "--", *SCRIPT, "--keep", 1, cwd=tmp_path)

    assert status == 0
    assert any("written into it" in warning for warning in result["warnings"])
    assert {path: fingerprint(path) for path in run.glob("checkpoint-*")} == saves
    assert (tmp_path / "fixed-in-script-resume-1" / "checkpoint-80" / "optimizer.pt").is_file()
    assert steps(run)[80]["dtype"] == "bfloat16", "the script's own log"


@pytest.mark.parametrize("zero", ["3", *on_request("1", "2", "2+offload", "3+offload")])
def test_zero_run_is_rescued_with_a_split_batch(zero, tmp_path):
    old = OldRun.train(tmp_path, one_rank("trainer", "--zero", zero))
    assert old.died == (HALF == "float16")

    options = ["--fp32", "--lr-scale", 0.5, "--split-batch", 4, *([] if old.died else ["--step", 30])]
    new = old.resume(tmp_path / "new", options, one_rank("trainer", "--zero", zero))

    assert_carries_on(new, old, 30, rate=0.5, dtype="float32")
    assert {(row["batch"], row["parts"]) for row in new.values()} == {(4, 4)}
    assert new[32]["exp_avg"] == pytest.approx(old.steps[32]["exp_avg"], rel=0.02), "the first gradient is the same"
    assert_rescued(new)


@pytest.mark.parametrize("zero", [pytest.param("3", marks=wide), *on_request(None, "2")])
def test_lora_on_a_half_precision_base_goes_on_in_fp32_with_less_memory(zero, tmp_path):
    script = (one_rank("trainer", "--zero", zero) if zero else python("trainer")) + ["--lora", "1", "--stop", "20"]
    old = OldRun.train(tmp_path, script)

    options = ["--step", 10, "--fp32", "--lr-scale", 0.5, "--gradient-checkpointing", "--split-batch", 2]
    new = old.resume(tmp_path / "new", options, script)

    assert_carries_on(new, old, 10, rate=0.5, dtype="float32")
    assert (old.steps[11]["dtype"], old.steps[11]["checkpointing"]) == (HALF, False)
    assert {(row["checkpointing"], row["batch"]) for row in new.values()} == {(True, 8)}
    assert new[12]["exp_avg"] == pytest.approx(old.steps[12]["exp_avg"], rel=0.02), "the first gradient is the same"


@wide
def test_zero_run_replays_bit_for_bit_and_moves_to_bf16(tmp_path):
    script = one_rank("trainer", "--zero", 3, "--dropout", 0.05, "--stop", 30)
    old = OldRun.train(tmp_path, script)

    assert_replays(old.resume(tmp_path / "same", ["--step", 10], script), old, 11, 30)
    assert_carries_on(
        old.resume(tmp_path / "bf16", ["--step", 10, "--bf16"], script), old, 10, rate=1, dtype="bfloat16"
    )


def test_a_run_in_a_bucket_is_judged_there_and_only_the_chosen_checkpoint_is_downloaded(old, tmp_path, s3, proxy):
    for step in (10, 20, 30):
        s3.upload(old.path / f"checkpoint-{step}", f"runs/old/checkpoint-{step}")
    damaged = shutil.copy(old.path / "checkpoint-30/optimizer.pt", tmp_path / "damaged.pt")
    flip_bit(damaged, offset_of(damaged, torch.load(damaged)["state"][0]["exp_avg"]))
    s3.upload(damaged, "runs/old/checkpoint-30/optimizer.pt")
    (here := tmp_path / "here").mkdir()
    command = ("--", *SCRIPT, "--output_dir", "old")

    _, planned = launch("resume", f"{s3.url}/runs/old", "--json", "--dry-run", *command, cwd=here)
    assert (planned["attempts"][0]["step"], list(here.iterdir())) == (20, [])
    status, result = launch("resume", f"{s3.url}/runs/old", "--json", *command, cwd=here)

    assert (status, result["output"]) == (0, str(here / "old-resume-1"))
    assert_replays(steps(here / "old-resume-1"), old, 21, 80)
    (copy,) = here.glob("old-downloaded-*/*")
    assert (copy.name, fingerprint(copy)) == ("checkpoint-20", fingerprint(old.path / "checkpoint-20"))
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}

    _, again = launch("resume", f"{s3.url}/runs/old", "--json", "--auto", "--dry-run", *command, cwd=here)
    assert again["output"] == result["output"], "the same arguments go on in the same folder"


def test_going_on_from_another_runs_checkpoint_takes_its_best_model_and_no_stale_save(tmp_path):
    script = python("trainer", "--precision", "bf16", "--growth", 0, "--stop", 40)
    base = OldRun.train(tmp_path, script).path
    shutil.copytree(base / "checkpoint-40", tmp_path / "out/checkpoint-40")
    state = base / "checkpoint-10/trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"best_model_checkpoint": "old/checkpoint-10"}))
    flags = ("--resume", "old/checkpoint-10", "--fault", "kill", "--output_dir", "out")

    status, result = launch("run", "--auto", "--json", "--", *script, *flags, cwd=tmp_path)

    assert (status, [attempt["step"] for attempt in result["attempts"]]) == (0, [None, 20])
    final = json.loads((tmp_path / "out-resume-1/checkpoint-40/trainer_state.json").read_text())
    assert final["best_model_checkpoint"] == str(base / "checkpoint-10")
