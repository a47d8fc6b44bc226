import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.resume.launching import (
    HALF,
    PYTHON,
    OldRun,
    assert_carries_on,
    assert_moves_at,
    assert_replays,
    assert_rescued,
    free_port,
    launch,
    on_request,
    one_rank,
    only_on_request,
    python,
    steps,
    torchrun,
    wide,
)


def loop(zero, *flags):
    return one_rank("deepspeed", "--zero", zero, *flags)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """ZeRO-2 on two ranks of 8 samples each."""
    return OldRun.train(tmp_path_factory.mktemp("deepspeed"), torchrun(2, "deepspeed", "--zero", 2))


def test_auto_rescues_two_ranks_under_a_shell_script_and_outlives_a_killed_rank(old, tmp_path):
    assert old.died == (HALF == "float16")
    inner = torchrun(2, "deepspeed", "--zero", 2, "--fault", "kill", "--output_dir", old.path)
    (tmp_path / "train.sh").write_text(shlex.join(inner) + "\n")

    options = ["--auto", "--step", 10, "--fp32", "--lr-scale", 0.5]
    status, result = old.try_resume(tmp_path / "new", options, ["sh", "train.sh"])

    assert (status, [(a["step"], a["outcome"]) for a in result["attempts"]]) == (0, [(10, "crashed"), (20, "finished")])
    first, second = steps(tmp_path / "new" / "_ckpt" / "attempt-1"), steps(tmp_path / "new")
    assert_carries_on(first, old, 10, rate=0.5, dtype="float32")
    assert first[11]["weights"] == pytest.approx(first[11]["masters"], rel=1e-12), "the first forward uses the masters"
    assert {row["scale"] for row in first.values()} == {1}
    assert [second[step] for step in range(21, 26)] == [first[step] for step in range(21, 26)]
    assert_moves_at(second, 40)
    assert_rescued(second)


def test_another_rank_count_is_resharded_and_keeps_the_global_batch(old, tmp_path):
    new = old.resume(tmp_path / "new", ["--step", 20, "--fp32"], loop(2, "--micro_batch", 8))

    assert_carries_on(new, old, 20, rate=1, dtype="float32")
    assert {(row["batch"], row["parts"]) for row in new.values()} == {(8, 2)}
    assert_rescued(new)


def test_rank_count_that_cannot_keep_the_batch_is_refused_before_launch(old, tmp_path):
    status, result = old.try_resume(tmp_path / "new", [], torchrun(3, "deepspeed", "--zero", 2))

    assert (status, result["error"]["code"]) == (1, "rank_count")
    assert "global batch of 16 does not divide by 3" in result["error"]["message"]
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "zero",
    [
        "0",
        "3+offload",
        *(pytest.param(z, marks=wide) for z in ("2", "3")),
        *on_request("1", "2+offload", "0+native", "2+offload+native"),
    ],
)
def test_each_stage_is_rescued_from_its_masters(zero, tmp_path):
    old = OldRun.train(tmp_path, loop(zero, "--stop", 40))

    new = old.resume(tmp_path / "new", ["--step", 20, "--fp32", "--lr-scale", 0.5], loop(zero))

    assert_carries_on(new, old, 20, rate=0.5, dtype="float32")
    if zero[0] != "3":
        assert new[21]["weights"] == pytest.approx(new[21]["masters"], rel=1e-12)
    assert_rescued(new)


def restarted_without_ckpt(old, step, script, folder):
    shutil.copytree(old.path / f"global_step{step}", folder / "old" / f"global_step{step}")
    (folder / "old" / "latest").write_text(f"global_step{step}")
    return OldRun.train(folder, script)


@only_on_request
@pytest.mark.parametrize("zero", ["3", "0", "0+native", "1"])
def test_each_stage_replays_moves_to_bf16_and_comes_back_from_fp32(zero, tmp_path):
    script = loop(zero, "--stop", 30)
    old = OldRun.train(tmp_path, script)

    # DeepSpeed's own Adam multiplies up its bias correction but uses pow() after a load, so no restart replays exactly.
    replayed = restarted_without_ckpt(old, 10, script, tmp_path / "plain") if "native" in zero else old
    assert_replays(old.resume(tmp_path / "same", ["--step", 10], script), replayed, 11, 30)
    assert_carries_on(
        old.resume(tmp_path / "bf16", ["--step", 10, "--bf16"], script), old, 10, rate=1, dtype="bfloat16"
    )
    fp32 = old.resume(tmp_path / "fp32", ["--step", 10, "--fp32"], script)
    back = old.resume(tmp_path / "back", ["--step", 10, "--fp32-steps", 7], script)

    assert [back[step]["dtype"] for step in range(11, 31)] == ["float32"] * 10 + [HALF] * 10
    for name in ("masters", "exp_avg", "exp_avg_sq"):
        assert back[21][name] == pytest.approx(fp32[21][name], rel=1e-12, abs=0)


def test_auto_splits_the_batch_until_it_fits(tmp_path):
    script = loop(1, "--fault", "memory", "--growth", 0, "--micro_batch", 8, "--output_dir", "out")
    status, result = launch("run", "--auto", "--json", "--", *script, cwd=tmp_path)

    tried = [(attempt["changes"]["split_batch"], attempt["outcome"]) for attempt in result["attempts"]]
    assert (status, tried) == (0, [(1, "out_of_memory"), (2, "finished")])
    before, after = steps(tmp_path / "out"), steps(tmp_path / "out-resume-1")
    assert (after[11]["batch"], after[11]["parts"], after[11]["data"]) == (4, 2, before[11]["data"])
    assert after[11]["loss"] == pytest.approx(before[11]["loss"], rel=0.01)


@wide
def test_loop_with_its_own_batch_size_or_no_load_is_refused(tmp_path):
    old = OldRun.train(tmp_path, loop(2, "--stop", 10))

    _, result = old.try_resume(tmp_path / "new", ["--split-batch", 2], loop(2, "--own_batch", 16))
    assert result["error"]["code"] == "cannot_split"
    _, result = old.try_resume(tmp_path / "new", [], loop(2, "--never_load", 1))
    assert result["error"]["code"] == "not_resumed"


@only_on_request
def test_deepspeed_launcher_and_torchrun_with_a_module(old, tmp_path):
    script = python("deepspeed", "--zero", 2, "--stop", 30)[1:]
    launcher = [PYTHON, "-m", "deepspeed.launcher.runner", "--master_port", free_port(), "--include", "localhost:0"]
    new = old.resume(tmp_path / "one", ["--step", 20, "--lr-scale", 0.5], [*launcher, *script])
    assert_carries_on(new, old, 20, rate=0.5, dtype=HALF)

    as_module = [*torchrun(2, "deepspeed")[:-1], "-m", "with_deepspeed", *script[1:]]
    with_path = ["sh", "-c", f'PYTHONPATH={shlex.quote(str(Path(script[0]).parent))}:$PYTHONPATH exec "$@"', "sh"]
    assert_replays(old.resume(tmp_path / "two", ["--step", 20], [*with_path, *as_module]), old, 21, 30)


@wide
def test_two_nodes_with_a_launcher_each(old, tmp_path):
    """The second launcher is started by hand, with the script's usual arguments and the hook on its path."""
    port, script = free_port(), python("deepspeed", "--zero", 2, "--stop", 30)[1:]

    def node(number):
        ranks = ["--nnodes=2", "--nproc_per_node=1", f"--node_rank={number}", "--master_port", port]
        return [PYTHON, "-m", "torch.distributed.run", *ranks, *script]

    hook = tmp_path / "new" / "_ckpt" / "hook"
    when_ready = [
        "sh",
        "-c",
        'until [ -e "$0/settings.json" ]; do sleep 0.2; done; PYTHONPATH="$0:$PYTHONPATH" exec "$@"',
        hook,
    ]
    with subprocess.Popen([*when_ready, *node(1), "--output_dir", old.path], cwd=tmp_path) as other:
        try:
            new = old.resume(tmp_path / "new", ["--step", 20, "--fp32", "--lr-scale", 0.5], node(0))
        finally:
            other.terminate()

    assert_carries_on(new, old, 20, rate=0.5, dtype="float32")
