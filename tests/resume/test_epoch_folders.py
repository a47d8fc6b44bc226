"""Loops whose folders are named by their epoch, and whose first start cannot have the flag for resuming."""

import shlex
import subprocess

import pytest

from tests.resume.launching import launch, on_request, only_on_request, python


@pytest.mark.parametrize(
    ("options", "flags"), [((), ("--accelerate",)), *on_request(((), ()), (("--in-place",), ("--accelerate",)))]
)
def test_only_the_bad_batch_is_skipped_and_the_rate_comes_back(tmp_path, options, flags):
    script = python("epoch_folders", "--output_dir", "out", *flags, "--bad_batch", 43, "--crash", 85)

    status, result = launch("run", "--auto", "--json", *options, "--", *script, cwd=tmp_path)

    last = result["attempts"][-1]
    moved = dict(line.split() for line in (tmp_path / "moved.txt").read_text().splitlines())
    assert (status, last["detail"], last["skipped_steps"]) == (0, "finished at step 120", [43])
    assert (last["checkpoint"].endswith("epoch_3"), last["changes"]["lr_scale"]) == (True, 1)
    assert [step for step in moved if moved[step] == "False"] == ["43"]


@only_on_request
def test_folders_that_nobody_watched_are_counted_by_their_optimizer_and_a_typed_command_needs_its_flag(tmp_path):
    script = python("epoch_folders", "--output_dir", "out", "--crash", 45)
    subprocess.run(script, cwd=tmp_path, capture_output=True)

    _, refused = launch("resume", "out", "--json", "--", *script, cwd=tmp_path)
    _, result = launch("resume", "out", "--json", "--auto", "--", *script, cwd=tmp_path)

    assert (refused["error"]["code"], "--resume_from_checkpoint" in refused["error"]["fix"]) == ("not_resumed", True)
    assert [(attempt["step"], attempt["last_step"]) for attempt in result["attempts"]] == [(1, 120)]


@only_on_request
def test_a_wrapper_learns_of_the_checkpoint_from_the_environment(tmp_path):
    line = shlex.join(python("epoch_folders", "--output_dir", "out", "--crash", 45))
    wrapper = ["sh", "-c", f'{line} ${{CKPT_CHECKPOINT:+--start_at "$CKPT_CHECKPOINT"}}']

    status, result = launch("run", "--auto", "--json", "--", *wrapper, cwd=tmp_path)

    assert (status, [attempt["last_step"] for attempt in result["attempts"]]) == (0, [44, 120])
