"""What the watch saw: its reluctance, its record, and what doctor and resume make of that."""

import json
import math
import random
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save_file

import ckpttools
from ckpttools.log import Log
from ckpttools.resuming import choose
from ckpttools.resuming.watch import Watch
from ckpttools.resuming.watch_record import load_watch, store_watch

RECORD = "_ckpt/watch.json"


def learning(step):
    return 0.4 + 2 * math.exp(-step / 50)


def diverging(step):
    return learning(step) if step < 130 else 3.0


def first_death(loss, steps=3000, spread=0.15, watch=None):
    watch, noise = watch or Watch(), random.Random(0)
    deaths = (watch.see(step, loss(step) * noise.lognormvariate(0, spread), None) for step in range(1, steps))
    return next(filter(None, deaths), None)


def save(folder):
    """Write what an Accelerate loop does, which has no log."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"weight": torch.randn(4, 4)}, folder / "model.safetensors")
    torch.save({"state": torch.randn(9)}, folder / "optimizer.bin")
    torch.save({"step": 0}, folder / "random_states_0.pkl")


def train(run, loss, until, watch=None, *, stops=True, every=20, scale=lambda _: None):
    watch, death, saves = watch or Watch(), None, {}
    for step in range(watch.began_at + 1, until + 1):
        death = watch.see(step, loss(step), scale(step)) or death
        if step % every == 0:
            save(run / f"step_{step}")
            saves[run / f"step_{step}"] = step
            assert store_watch(run, watch, death, saves) is None
        if death and stops:
            break
    assert store_watch(run, watch, death, saves) is None
    return watch


def bad_steps(path):
    return [found.step for found in ckpttools.doctor(path).checkpoints if found.status == "bad"]


@pytest.mark.parametrize(
    ("loss", "spread"),
    [
        pytest.param(learning, 1.0, id="a batch of one"),
        pytest.param(lambda s: learning(s) * (1 + s % 500 / 800) / (1 + s // 500), 0.15, id="epochs"),
        pytest.param(lambda s: learning(s) + 0.3 * math.exp(-(s % 700) / 100), 0.15, id="warm restarts"),
        pytest.param(lambda s: learning(s) + 0.3 * (s > 500) + 0.4 * (s > 2200), 0.15, id="two harder data mixes"),
        pytest.param(lambda s: learning(s) + (s > 900) * 2 * math.exp((900 - s) / 300), 0.05, id="a new task"),
        pytest.param(lambda s: 0.5 + s / 3000, 0.15, id="a curriculum"),
        pytest.param(lambda s: s / 1000, 0.15, id="a KL term"),
    ],
)
def test_healthy_changes_do_not_stop_a_training(loss, spread):
    assert first_death(loss, spread=spread) is None


def test_reinforcement_learning_dies_of_nan_alone():
    watch = Watch()
    watch.ignore_loss_level()

    death = first_death(lambda step: diverging(step) if step < 400 else math.nan, watch=watch.rolled_back(0))

    assert (death.kind, death.sudden_nan_step) == ("nan_loss", 400)


def test_nan_after_a_climb_is_no_bad_batch():
    death = first_death(lambda step: learning(step) * 2 ** max(0, step - 290) if step < 300 else math.nan)

    assert death.sudden_nan_step is None
    assert 280 <= death.onset <= 291


def test_doubt_begins_with_a_rise_and_ends_with_it():
    watch, states = Watch(), {}
    for step in range(1, 400):
        watch.see(step, 3.0 if 300 < step < 325 else learning(step), None)
        states[step] = (watch.is_in_doubt, watch.sound_until)

    assert [states[step][0] for step in (300, 305, 324, 399)] == [False, True, True, False]
    assert max(states[step][1] for step in range(301, 325)) <= 300 < states[399][1]


def test_a_loop_without_a_log_is_judged_by_the_watch_wherever_it_is_copied(tmp_path):
    train(tmp_path / "run", diverging, 300)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")

    report = ckpttools.doctor(copy)

    assert bad_steps(copy) == [140, 160, 180]
    assert bad_steps(copy / "step_140") == [140]
    assert 120 < report.onset <= 130
    assert report.last_good.loss == pytest.approx(learning(118), rel=0.01)
    assert choose.last_good_checked(copy, Log(), quick=False, stays_in_fp16=True)[0].checkpoint.step == 120


def test_the_record_is_read_from_a_bucket(tmp_path, s3):
    train(tmp_path, diverging, 300, every=60)

    assert bad_steps(s3.upload(tmp_path, "run")) == [180]


def test_a_rollback_clears_only_the_saves_that_it_replaces(tmp_path):
    train(tmp_path, diverging, 300)
    shutil.copytree(tmp_path / "step_140", tmp_path / "_ckpt/attempt-1/step_140")

    train(tmp_path, learning, 165, load_watch(tmp_path).rolled_back(120))

    assert bad_steps(tmp_path) == [180]
    assert bad_steps(tmp_path / "_ckpt/attempt-1") == [140]


def test_saves_written_again_without_ckpt_are_not_condemned(tmp_path):
    train(tmp_path, diverging, 300)
    for folder in tmp_path.glob("step_*"):
        save(folder)

    report = ckpttools.doctor(tmp_path)

    assert (report.healthy, report.losses, report.onset) == (True, [], None)


def test_a_death_that_began_before_a_requeue_condemns_the_earlier_save(tmp_path):
    train(tmp_path, diverging, 140)

    watch = train(tmp_path, diverging, 300, load_watch(tmp_path).rolled_back(140))

    assert watch.death.onset <= 130
    assert bad_steps(tmp_path)[0] == 140


def test_a_death_that_the_training_outlived_is_withdrawn(tmp_path):
    train(tmp_path, lambda step: math.nan if 50 < step < 70 else learning(step), 160, stops=False)

    assert bad_steps(tmp_path) == []


def test_a_rise_that_the_watch_lets_pass_does_not_undo_an_unattended_run(tmp_path):
    def shifted(step):
        return learning(step) + 0.3 * (step > 500)

    train(tmp_path, shifted, 800, every=200)
    unattended, _ = choose.last_good_checked(tmp_path, Log(), quick=True, stays_in_fp16=True, as_the_watch=True)
    assert (bad_steps(tmp_path), unattended.checkpoint.step) == ([600, 800], 800)

    train(tmp_path, shifted, 1800, load_watch(tmp_path).rolled_back(800), every=200)
    report = ckpttools.doctor(tmp_path)
    assert (report.healthy, report.last_good.reason) == (True, "loss shift")


def test_the_record_stays_small(tmp_path):
    watch = Watch()
    watch.ignore_loss_level()
    for step in range(1, 100_001):
        watch.see(step, learning(step), 65536.0)
    store_watch(tmp_path, watch, None, {})

    steps = [point.step for point in load_watch(tmp_path).points]

    assert (tmp_path / RECORD).stat().st_size < 40_000
    assert (steps[0], steps[-1]) == (5, 100_000)
    assert max(later - earlier for earlier, later in pairwise(steps)) < 2000


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:100],
        lambda text: text.replace('"version":1', '"version":2'),
        lambda text: json.dumps(json.loads(text) | {"points": [[1]]}),
        lambda text: json.dumps(json.loads(text) | {"saves": [None]}),
    ],
)
def test_an_unusable_record_is_named_and_put_aside(tmp_path, spoil):
    train(tmp_path, learning, 20)
    (tmp_path / RECORD).write_text(spoilt := spoil((tmp_path / RECORD).read_text()))

    report = ckpttools.doctor(tmp_path)
    train(tmp_path, learning, 20, load_watch(tmp_path))

    assert report.healthy
    assert [(found.severity, found.file) for found in report.findings] == [("warning", tmp_path / RECORD)]
    assert (tmp_path / "_ckpt/watch.unusable.json").read_text() == spoilt


def test_what_a_kill_left_of_a_write_does_no_harm(tmp_path):
    train(tmp_path, diverging, 300)
    (tmp_path / "_ckpt/watch.tmp").write_text('{"vers')

    assert bad_steps(tmp_path) == [140, 160, 180]
    assert store_watch(tmp_path, load_watch(tmp_path), None, {}) is None
    assert [path.name for path in (tmp_path / "_ckpt").iterdir()] == ["watch.json"]


def test_a_record_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "_ckpt").touch()

    assert "watch.json" in store_watch(tmp_path, Watch(), None, {})


def test_only_the_newest_saves_are_read_through(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"step_{step}")
    for step in (1, 3):
        save_file({"weight": torch.full((4, 4), math.nan)}, tmp_path / f"step_{step}/model.safetensors")

    choice, report = choose.last_good_checked(tmp_path, Log(), quick=False, stays_in_fp16=True)

    assert choice.checkpoint.step == 2
    assert [found.status for found in report.checkpoints] == ["good", "good", "bad"]
    assert choose.asked_checked(tmp_path, Log(), 1, None, quick=False)[0].checkpoint.status == "bad"
