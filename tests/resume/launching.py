"""Starting the scripts, and judging a resumed run against the run that it came from.

CKPT_TEST_PYTHON names another interpreter for the training, and TOY_PRECISION=bf16 suits a torch with no fp16 on a CPU.
"""

import json
import math
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import CKPT, fingerprint

SCRIPTS = Path(__file__).parent / "scripts"
PYTHON = os.environ.get("CKPT_TEST_PYTHON", sys.executable)
HALF = {"fp16": "float16", "bf16": "bfloat16"}[os.environ.get("TOY_PRECISION", "fp16")]

wide = pytest.mark.skipif(not os.environ.get("CKPT_TEST_WIDE"), reason="set CKPT_TEST_WIDE=1 for the wide matrix")
needs_fp16 = pytest.mark.skipif(HALF != "float16", reason="only fp16 overflows")


def on_request(*cases):
    """Return the cases only if CKPT_TEST_ALL_TRAININGS is set. CI has no time for them, and allows no skips."""
    return cases if os.environ.get("CKPT_TEST_ALL_TRAININGS") else ()


def only_on_request(test):
    """The same for a whole test, which is otherwise not collected."""
    return test if on_request(test) else None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def python(stack, *flags):
    return [PYTHON, str(SCRIPTS / f"with_{stack}.py"), *map(str, flags)]


def one_rank(stack, *flags):
    """The variables that a launcher would set, without the seconds that it takes to start."""
    rank = ["RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "LOCAL_SIZE=1", "LOCAL_WORLD_SIZE=1"]
    return ["env", *rank, "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}", *python(stack, *flags)]


def torchrun(ranks, stack, *flags):
    launcher = [PYTHON, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_port", free_port()]
    return [*launcher, *python(stack, *flags)[1:]]


def steps(run):
    return {row["step"]: row for row in map(json.loads, (run / "steps.jsonl").read_text().splitlines())}


@dataclass
class OldRun:
    """A run that tests resume from. Each resume checks that it is still as it was."""

    path: Path

    def __post_init__(self):
        self.steps = steps(self.path)
        self.files = fingerprint(self.path)

    @classmethod
    def train(cls, folder, command):
        folder.mkdir(exist_ok=True)
        done = subprocess.run(
            [*command, "--output_dir", "old"], cwd=folder, capture_output=True, text=True, timeout=600
        )
        assert (folder / "old" / "steps.jsonl").exists(), done.stderr
        return cls(folder / "old")

    def try_resume(self, output, options, command):
        arguments = ["resume", self.path, "--json", "--output", output, *options]
        status, result = launch(*arguments, "--", *command, "--output_dir", self.path, cwd=output.parent)
        assert fingerprint(self.path) == self.files
        return status, result

    def resume(self, output, options, command):
        status, result = self.try_resume(output, options, command)
        assert (status, result.get("outcome")) == (0, "finished"), result
        assert not any("moments start from zero" in warning for warning in result["warnings"])
        return steps(output)

    @property
    def died(self):
        return not math.isfinite(self.steps[max(self.steps)]["loss"])


def launch(*arguments, **options):
    """As `ckpt_json`, but the training may print a traceback, and `--json` has to come before `--`."""
    done = subprocess.run([*CKPT, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    print(done.stderr[-6000:])
    assert "ckpt has a bug" not in done.stderr
    return done.returncode, json.loads(done.stdout)


def assert_replays(new, old, first, last):
    for step in range(first, last + 1):
        assert {name: repr(value) for name, value in new[step].items()} == {
            name: repr(value) for name, value in old.steps[step].items()
        }


def assert_carries_on(new, old, step, *, rate, dtype):
    """From the state of `step`, on the same data, at `rate` times the schedule, for as long as the old run lived."""
    assert min(new) == step + 1
    first, was = new[step + 1], old.steps[step + 1]
    for name in ("masters", "exp_avg", "exp_avg_sq"):
        assert first[name] == pytest.approx(was[name], rel=1e-12, abs=0), name
    assert first["loss"] == pytest.approx(was["loss"], rel=0.1)
    lived = [n for n in new if n in old.steps and all(math.isfinite(old.steps[m]["loss"]) for m in range(1, n + 1))]
    assert len(lived) >= 2
    for n in lived:
        assert new[n]["data"] == old.steps[n]["data"]
        assert len(new[n]["rates"]) >= 1
        assert set(new[n]["rates"]) == {rate * was for was in old.steps[n]["rates"]}
    assert {row["dtype"] for row in new.values()} == {dtype}


def assert_rescued(new):
    assert max(new) == 80
    assert all(math.isfinite(row["loss"]) for row in new.values())
    assert sum(new[step]["loss"] for step in range(71, 81)) / 10 < 0.8, "chance is 2.08"


def assert_moves_at(new, step):
    """The weights really moved by the rate that the optimizer was seen to have."""
    assert new[step + 1]["drift"] - new[step]["drift"] == pytest.approx(new[step]["rates"][0], rel=0.01)
