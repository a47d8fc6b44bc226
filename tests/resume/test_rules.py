"""The decisions that need no training: what a death looks like, and which arguments name the run."""

import ast
import math
import random
import sys
from pathlib import Path

import pytest

from ckpttools.resuming import hook
from ckpttools.resuming.choose import locate_run
from ckpttools.resuming.command import stated_rank_count
from ckpttools.resuming.hook.paths import is_one_save, redirect_arguments, run_around
from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.hook.training_settings import deciding, sets_the_length
from ckpttools.resuming.watch import Watch


def first_death(loss, scale=lambda step: None, steps=1500):
    watch, noise = Watch(), random.Random(0)
    deaths = (watch.see(step, loss(step) * noise.uniform(0.7, 1.3), scale(step)) for step in range(1, steps))
    return next(filter(None, deaths), None)


def learning(step):
    return 0.4 + 2 * math.exp(-step / 50)


@pytest.mark.parametrize(
    ("loss", "scale"),
    [
        pytest.param(learning, lambda step: 2.0 ** max(32 - step, 7), id="a scale that starts high and backs off"),
        pytest.param(learning, lambda step: 2.0 ** (16 + step // 100 % 3), id="a scale that probes upward"),
        pytest.param(lambda step: math.nan if step % 40 == 0 else learning(step), lambda _: None, id="a stray NaN"),
        pytest.param(lambda step: 6 if 500 < step < 525 else learning(step), lambda _: None, id="a passing spike"),
        pytest.param(lambda step: math.exp(-step / 30) + 1e-4 * (step // 200 % 2), lambda _: None, id="a loss near 0"),
    ],
)
def test_healthy_runs_raise_no_alarm(loss, scale):
    assert first_death(loss, scale) is None


def test_deaths_are_dated_from_their_first_sign():
    collapse = first_death(learning, lambda step: 2.0 ** min(16, 315 - step))
    nan = first_death(lambda step: learning(step) if step < 300 else math.nan)
    rise = first_death(lambda step: learning(step) if step < 300 else 3)

    assert (collapse.kind, collapse.onset) == ("loss_scale", 300)
    assert (nan.kind, nan.onset) == ("nan_loss", 300)
    assert rise.kind == "diverged"
    assert 270 < rise.onset <= 300


@pytest.mark.parametrize(
    ("peak", "steps_to_recover", "is_stopped"),
    [(14.7, 700, True), (14.7, 100, False), (4.0, 700, False)],
    ids=["wiped out", "wiped out and soon back", "harder data"],
)
def test_a_slow_recovery_stops_only_a_training_that_lost_all_it_had_learnt(peak, steps_to_recover, is_stopped):
    def loss(step):
        if step < 250:
            return 1.6 + 3.9 * math.exp(-step / 25)
        return 1.6 + 1.6 * math.exp((250 - step) / steps_to_recover) + (peak - 3.2) * math.exp((250 - step) / 10)

    watch = Watch()
    death = next(filter(None, (watch.see(step, loss(step), None) for step in range(1, 600))), None)

    assert bool(death) == is_stopped
    assert not death or 235 <= death.onset <= 250


def test_rise_right_after_a_rollback_is_measured_against_the_run_before():
    watch = Watch()
    for step in range(1, 400):
        watch.see(step, learning(step), None)
    again = watch.rolled_back(300)

    assert any(again.see(step, 3.0, None) for step in range(301, 400))


@pytest.mark.parametrize(("second_rise", "is_stopped"), [(320, True), (700, False)])
def test_the_bar_is_lower_only_near_an_earlier_divergence(second_rise, is_stopped):
    watch = Watch()
    assert any(watch.see(step, learning(step) if step < 300 else 3, None) for step in range(1, 400))
    again = watch.rolled_back(200).rolled_back(200)

    deaths = [again.see(step, learning(step) if step < second_rise else 0.75, None) for step in range(201, 1200)]

    assert any(deaths) == is_stopped
    assert again.rise is not None


@pytest.mark.parametrize(
    ("run", "before", "after"),
    [
        ("out", "python t.py --output_dir ./out/ --log=out dir=out", "python t.py --output_dir NEW --log=NEW dir=NEW"),
        ("out", "python t.py out --resume out/step_90", "python t.py NEW --resume NEW/step_20"),
        ("out", "python out/t.py --config out/ds.json --run_name out --data_dir out", None),
        ("deepspeed", "srun deepspeed t.py --save deepspeed", "srun deepspeed t.py --save NEW"),
        ("deepspeed", "python -m deepspeed t.py", None),
        ("fp16", "python t.py --mixed_precision fp16 -o fp16", "python t.py --mixed_precision fp16 -o NEW"),
        ("20", "python t.py --save_steps 20 --seed 20", None),
        ("gpt2", "python t.py --model gpt2 --model_name_or_path gpt2", None),
    ],
)
def test_only_arguments_that_name_the_run_are_redirected(run, before, after, tmp_path):
    new = str(tmp_path / "new")
    settings = Settings(run=new, earlier_runs=[str(tmp_path / run)], checkpoint=f"{new}/step_20")

    once = redirect_arguments(before.split(), str(tmp_path), settings)

    assert once == (after or before).replace("NEW", new).split()
    assert redirect_arguments(once, str(tmp_path), settings) == once


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("torchrun --nnodes=2 --nproc_per_node 4 t.py --nnodes 9", 8),
        ("python -m torch.distributed.run --nproc-per-node=3 -m train", 3),
        ("deepspeed --include localhost:0,2 t.py", 2),
        ("accelerate launch --num_processes 4 t.py", 4),
        ("torchrun --nnodes 1:4 --nproc_per_node 8 t.py", None),
        ("torchrun --nproc_per_node gpu t.py", None),
        ("deepspeed --num_gpus 8 t.py", None),
        ("bash train.sh", None),
    ],
)
def test_rank_count_is_read_only_where_the_flags_settle_it(command, count):
    assert stated_rank_count(command.split()) == count


@pytest.mark.parametrize(
    ("arguments", "folder", "expected"),
    [
        ("--output_dir out", "out/checkpoint-20", True),
        ("--output_dir out --resume out/checkpoint-20", "out/checkpoint-20", True),
        ("--output_dir runs/sft-epoch3/", "runs/sft-epoch3", False),
        ("--save=runs/bs8_steps1000", "runs/bs8_steps1000", False),
        ("--resume=yes runs/bs8_steps1000", "runs/bs8_steps1000", False),
    ],
)
def test_run_named_like_a_checkpoint_is_not_taken_for_one(arguments, folder, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["t.py", *arguments.split()])

    assert is_one_save(str(tmp_path / folder)) == expected


@pytest.mark.parametrize(
    ("arguments", "checkpoint", "run"),
    [
        ("--output_dir out", "out/step_20", "out"),
        ("--output_dir out", "out/checkpoints/step_20", "out"),
        ("--output_dir out/checkpoints --logs out", "out/checkpoints/step_20", "out/checkpoints"),
        ("--data .", "checkpoints/step_20", "checkpoints"),
    ],
)
def test_recorded_run_is_the_folder_that_the_command_names(arguments, checkpoint, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["t.py", *arguments.split()])

    assert run_around(checkpoint) == str(tmp_path / run)


def test_tag_inside_a_checkpoint_names_that_checkpoint(tmp_path):
    tag = tmp_path / "checkpoint-20" / "global_step20"
    tag.mkdir(parents=True)
    (tag / "mp_rank_00_model_states.pt").touch()
    (tag.parent / "latest").write_text(tag.name)

    assert locate_run(tag) == (tmp_path, tag.parent)


def test_hook_is_python_38_and_imports_only_the_standard_library():
    files = list(Path(hook.__file__).parent.glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 8)))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}

    assert imported
    assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names


@pytest.mark.parametrize(("setting", "is_stopped"), [("", True), ("0", False)])
def test_a_loss_that_rises_by_design_can_be_left_alone(monkeypatch, setting, is_stopped):
    monkeypatch.setenv("CKPT_WATCH_LOSS", setting)
    watch = Watch()

    deaths = [watch.see(step, 0.3 + 2 / step + 3 * (step > 300), None) for step in range(1, 600)]

    assert any(deaths) == is_stopped


def test_names_that_set_a_trainings_length_are_recorded_and_told_from_its_schedule():
    lengths = ["epoch_num", "total_steps", "num_train_epochs", "max_iter", "num_iterations", "hparams.max_epochs"]

    assert list(filter(sets_the_length, [*lengths, "lr_steps", "warmup_steps", "lr_decay_iters"])) == lengths
    assert list(deciding(dict.fromkeys(lengths))) == lengths
