"""Doctor's verdicts from Trainer's log, and its plot."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckpttools
from ckpttools.cli.plot import plot_run
from ckpttools.health.loss import find_divergence

FALLING = [3 / (1 + n / 4) + 0.02 * (n % 3) for n in range(30)]


def save(run, losses, steps, **logged):
    log = [{"step": step, "loss": loss} | logged for step, loss in enumerate(losses, 1)]
    for step in steps:
        (folder := run / f"checkpoint-{step}").mkdir(exist_ok=True)
        save_file({"weight": torch.ones(2, 2)}, folder / "model.safetensors")
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": log[:step]}))


def bad_steps(run):
    return [found.step for found in ckpttools.doctor(run).checkpoints if found.status == "bad"]


@pytest.mark.parametrize(
    ("losses", "logged", "bad"),
    [
        pytest.param(FALLING[:20] + [4.0] * 10, {}, [21, 25, 30], id="a lasting rise"),
        pytest.param(FALLING[:20] + [0.95] * 5 + FALLING[25:], {}, [], id="a swell that passed"),
        pytest.param(FALLING[:20] + [10.0**n for n in range(10)], {}, [21, 25, 30], id="an explosion"),
        pytest.param(FALLING[:20] + [40.0] + [math.nan] * 9, {}, [21, 25, 30], id="a leap and then NaN"),
        pytest.param([1.5] + [11.0] * 29, {}, [20, 21, 25, 30], id="a blow-up at the start"),
        pytest.param([0.3] + [4 * loss for loss in FALLING[1:]], {}, [], id="a low first entry"),
        pytest.param([0.3] + [0.0] * 29, {"grad_norm": math.nan}, [1, 20, 21, 25, 30], id="NaN gradients"),
        pytest.param(FALLING[:20] + [4.0] * 5 + [0.0] * 5, {"reward": 1}, [], id="rewards"),
        pytest.param(FALLING[:20] + [math.nan] * 10, {"reward": 1}, [21, 25, 30], id="rewards and NaN"),
    ],
)
def test_every_save_from_the_onset_is_bad(tmp_path, losses, logged, bad):
    save(tmp_path, losses, [1, 20, 21, 25, 30], **logged)

    assert bad_steps(tmp_path) == bad
    assert ckpttools.doctor(tmp_path).onset == (None if not bad else 2 if bad[0] == 20 else bad[0])


def test_a_save_left_from_before_a_rollback_does_not_condemn_the_new_ones(tmp_path):
    save(tmp_path, FALLING[:20] + [4.0] * 10, [20, 25, 30])
    save(tmp_path, FALLING, [25])

    assert bad_steps(tmp_path) == [30]


def test_a_high_spike_that_passed_condemns_only_the_saves_within_it(tmp_path):
    save(tmp_path, FALLING[:20] + [4.0] * 5 + FALLING[25:], [20, 25, 30])

    assert bad_steps(tmp_path) == [25]
    assert ckpttools.doctor(tmp_path).onset is None


def test_noise_alone_is_no_divergence():
    noise = random.Random(0)
    losses = [(0.5 + 2 / (1 + n / 10)) * noise.expovariate(1) for n in range(2000)]

    assert not any(find_divergence(losses[:end]) for end in range(20, 2000, 10))


@pytest.mark.parametrize(
    "values",
    [[1.0, 1.0], [None, None], [1.0, None], [-1.7e308, 1.7e308, 0.0], [5e-324, 1e300], [-1.2345e-100, 0.0]],
)
def test_any_numbers_are_drawn_in_80_columns_of_ascii(values):
    curve = [(10**15 * step, value) for step, value in enumerate(values)]

    lines = plot_run(ckpttools.RunReport(Path(), [], None, [], curve, loss_scales=curve, onset=5))

    assert all(line.isascii() and len(line) < 80 for line in lines)
    assert ("! NaN" in lines[-1]) == (None in values)


def test_one_spike_in_a_long_log_shows():
    curve = [(step, 9.0 if step == 50_001 else 1.0) for step in range(100_000)]

    lines = plot_run(ckpttools.RunReport(Path(), [], None, [], curve))

    assert lines[1].split() == ["9", "|", "*"]
    assert plot_run(ckpttools.RunReport(Path(), [], None, [], curve[:1])) == []
