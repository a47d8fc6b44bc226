import shutil

import pytest

from tests.resume.launching import (
    HALF,
    PYTHON,
    OldRun,
    assert_carries_on,
    assert_moves_at,
    assert_replays,
    assert_rescued,
    launch,
    on_request,
    one_rank,
    only_on_request,
    python,
    steps,
    torchrun,
    wide,
)
from tests.support import fingerprint

FRESH = python("accelerate", "--dropout", 0.05)
SCRIPT = [*FRESH, "--resume", "newest"]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return OldRun.train(tmp_path_factory.mktemp("accelerate"), SCRIPT)


def test_dead_run_is_rescued_under_accelerate_launch(old, tmp_path):
    assert old.died == (HALF == "float16")
    launcher = [PYTHON, "-m", "accelerate.commands.launch", "--num_processes", "1", "--mixed_precision", "fp16"]
    command = [*launcher, *FRESH[1:], f"--resume={old.path / 'step_80'}"]

    new = old.resume(tmp_path / "new", ["--fp32", "--lr-scale", 0.5, "--step", 20], command)

    assert_carries_on(new, old, 20, rate=0.5, dtype="float32")
    assert_moves_at(new, 21)
    assert_rescued(new)


def test_unchanged_resume_replays_and_may_save_over_its_first_checkpoint(old, tmp_path):
    new = old.resume(tmp_path / "new", ["--step", 10], [*SCRIPT, "--save_first", "1", "--stop", "20"])

    assert_replays(new, old, 11, 20)
    assert [path for path in (tmp_path / "new" / "step_10").iterdir() if path.is_symlink()] == []


def test_bf16_needs_no_scaler(old, tmp_path):
    new = old.resume(tmp_path / "new", ["--step", 20, "--bf16"], SCRIPT)

    assert_carries_on(new, old, 20, rate=1, dtype="bfloat16")
    assert_rescued(new)


def test_script_that_starts_from_scratch_is_stopped_before_its_first_step(old, tmp_path):
    status, result = old.try_resume(tmp_path / "new", ["--fp32"], FRESH)

    assert (status, result["error"]["code"]) == (1, "not_resumed")
    assert list(tmp_path.iterdir()) == []


@wide
def test_script_that_scans_the_old_folder_itself_is_refused(old, tmp_path):
    run = shutil.copytree(old.path, tmp_path / "fixed-in-script")

    status, result = launch("resume", run, "--json", "--step", 20, "--", *SCRIPT, cwd=tmp_path)

    assert (status, result["error"]["code"]) == (1, "other_checkpoint")
    assert fingerprint(run) == old.files


def test_wrapper_that_drops_the_hook_is_stopped(old, tmp_path):
    status, result = old.try_resume(tmp_path / "new", ["--fp32"], ["env", "PYTHONPATH=.", *FRESH, "--fault", "wait"])

    assert (status, result["error"]["code"]) == (1, "hook_not_loaded")
    assert "PYTHONPATH=mine:$PYTHONPATH" in result["error"]["fix"]


def test_out_of_memory_names_the_options_and_passes_the_status_on(old, tmp_path):
    status, result = old.try_resume(tmp_path / "new", ["--step", 10, "--fp32"], [*SCRIPT, "--fault", "memory"])

    assert (status, result["outcome"]) == (1, "out_of_memory")
    assert "--gradient-checkpointing" in result["advice"]
    assert "--split-batch" in result["advice"]


def test_auto_gives_up_on_a_crash_that_repeats(tmp_path):
    command = [*SCRIPT, "--fault", "raise", "--output_dir", "out"]
    status, result = launch("run", "--auto", "--json", "--", *command, cwd=tmp_path)

    assert (status, [(a["step"], a["outcome"]) for a in result["attempts"]]) == (
        1,
        [(None, "crashed"), (20, "crashed")],
    )
    assert "a bug in the script" in result["attempts"][1]["detail"]
    assert "crashed twice" in result["advice"]


def test_auto_leaves_a_healthy_run_alone_and_records_no_environment(old, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_to_be_recorded")
    status, result = launch("run", "--auto", "--json", "--", *SCRIPT, "--stop", 20, "--output_dir", "out", cwd=tmp_path)

    assert (status, len(result["attempts"]), result["warnings"]) == (0, 1, [])
    assert_replays(steps(tmp_path / "out"), old, 1, 20)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".ckpt-last-run.json", "out"]
    assert b"hf_not" not in (tmp_path / ".ckpt-last-run.json").read_bytes()
    for folder in (tmp_path, tmp_path / "out"):
        _, plan = launch("resume", "--json", "--dry-run", "--fp32", cwd=folder)
        assert plan["attempts"][0]["command"][-1] == plan["output"] == str(tmp_path / "out-resume-1")
        assert (plan["attempts"][0]["step"], plan["cwd"]) == (20, str(tmp_path))


@wide
def test_automatic_naming_counts_on_and_fp32_ends_at_a_save(tmp_path):
    script = [*SCRIPT, "--automatic", "1", "--growth", "0"]
    old = OldRun.train(tmp_path, [*script, "--stop", "20"])

    new = old.resume(tmp_path / "new", ["--fp32-steps", 3], [*script, "--stop", "40"])

    assert [row["dtype"] for row in new.values()] == ["float32"] * 10 + [HALF] * 10
    assert sorted(path.name for path in (tmp_path / "new" / "checkpoints").iterdir()) == [
        f"checkpoint_{n}" for n in (1, 2, 3)
    ]


@pytest.mark.parametrize("zero", ["2", *on_request("3")])
def test_zero_run_is_rescued(zero, tmp_path):
    script = one_rank("accelerate", "--zero", zero, "--resume", "newest")
    old = OldRun.train(tmp_path, script)
    assert old.died == (HALF == "float16")

    new = old.resume(tmp_path / "new", ["--step", 20, "--fp32", "--lr-scale", 0.5], script)

    assert_carries_on(new, old, 20, rate=0.5, dtype="float32")
    assert_rescued(new)


@only_on_request
def test_two_ranks_carry_on_and_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    flags = ["--resume", "newest", "--precision", "bf16", "--stop", "20"]
    old = OldRun.train(tmp_path, torchrun(2, "accelerate", *flags))

    new = old.resume(tmp_path / "new", ["--step", 10, "--fp32", "--lr-scale", 0.5], torchrun(2, "accelerate", *flags))
    status, result = old.try_resume(tmp_path / "one", ["--step", 10], python("accelerate", *flags))

    assert_carries_on(new, old, 10, rate=0.5, dtype="float32")
    assert (status, result["error"]["code"]) == (1, "rank_count")


@only_on_request
def test_loop_that_saves_on_its_main_process_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    script = torchrun(2, "accelerate", "--resume", "newest", "--precision", "bf16", "--stop", 30, "--main_saves", 1)
    old = OldRun.train(tmp_path, script)

    _, result = old.try_resume(tmp_path / "new", ["--step", 10], script)
    new = old.resume(tmp_path / "new", ["--step", 10, "--trained-on", 2, "--fp32-steps", 5], script)

    assert "--trained-on 2" in result["error"]["fix"]
    assert [row["dtype"] for row in new.values()] == ["float32"] * 10 + ["bfloat16"] * 10


@wide
def test_auto_knows_the_folder_of_a_script_that_resumed_by_itself(old, tmp_path):
    run = shutil.copytree(old.path, tmp_path / "out", ignore=shutil.ignore_patterns("step_[3-8]0"))

    status, result = launch(
        "run", "--auto", "--json", "--", *SCRIPT, "--fault", "kill", "--output_dir", run, "--stop", 28, cwd=tmp_path
    )

    assert (status, [(a["step"], a["outcome"]) for a in result["attempts"]]) == (
        0,
        [(None, "crashed"), (20, "finished")],
    )
