"""Hangs, notices and second trainings within one launch. Where the framework is not the point, there is none."""

import os
import shlex
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from ckpttools.errors import UsageError
from ckpttools.resuming.hook.extra_save import renumbered
from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.hook.training_settings import as_text, deciding
from ckpttools.resuming.hook_folder import HookFolder
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.supervise import Launch, supervise
from ckpttools.resuming.watch import Watch
from tests.resume.launching import PYTHON, SCRIPTS, free_port, one_rank, python, steps, wide


def bare(*words):
    return [sys.executable, str(SCRIPTS / "bare_session.py"), *words]


def shell(*lines):
    return ["sh", "-c", "\n".join(line if isinstance(line, str) else shlex.join(line) for line in lines)]


def watch(folder, command, *, meanwhile=None, when="under-way", called_off=lambda: False, **settings):
    """Supervise one launch. `meanwhile` gets the hook's folder, once the file `when` is there."""
    hook = HookFolder(folder / "hook", Settings(**{"auto": True, **settings}))
    seen = Observed(Watch(), lambda message: seen.warnings.append(message), lambda _: None)
    seen.warnings, over = [], threading.Event()

    def act():
        while not over.wait(0.05):
            if (folder / when).exists() and seen.ranks:
                meanwhile(hook)
                break

    if meanwhile:
        threading.Thread(target=act).start()
    try:
        return supervise(Launch(command, folder, hook, 40, None, called_off), seen), seen
    finally:
        over.set()
        hook.remove()


def to_ckpt(number):
    return lambda _: os.kill(os.getpid(), number)


def to_ranks(number):
    return lambda hook: [os.kill(pid, number) for pid in hook.local_rank_pids()]


def saves(run):
    return sorted(int(path.name.replace("-", "_").rpartition("_")[2]) for path in run.glob("*[-_][0-9]*"))


def test_rank_stuck_in_c_is_a_hang_and_its_stack_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_HANG_SECONDS", "1")

    ending, _ = watch(tmp_path, bare("out", "hang"))

    (stacks,) = (tmp_path / "out" / "_ckpt").glob("hang-*")
    assert ending.outcome == "hung"
    assert str(stacks) in ending.detail
    assert "stuck_in_c" in stacks.read_text()


@pytest.mark.parametrize("pause", ["evaluate", "linger", pytest.param("child", marks=wide)])
def test_first_evaluation_and_what_follows_the_loop_are_no_hang(pause, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_HANG_SECONDS", "2" if pause == "child" else "1")

    ending, seen = watch(tmp_path, bare("out", pause))

    assert (ending.outcome, seen.reached_last_step, seen.warnings) == ("finished", True, [])


def test_suspended_training_is_no_hang(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_HANG_SECONDS", "1")

    def suspend(hook):
        to_ranks(signal.SIGSTOP)(hook)
        time.sleep(4)
        to_ranks(signal.SIGCONT)(hook)
        to_ckpt(signal.SIGTERM)(hook)

    assert watch(tmp_path, bare("out", "endless"), meanwhile=suspend)[0].outcome == "interrupted"


def test_bad_floor_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_HANG_SECONDS", "soon")

    with pytest.raises(UsageError, match="CKPT_HANG_SECONDS"):
        watch(tmp_path, ["true"])


@pytest.mark.parametrize("route", [to_ckpt, to_ranks])
def test_sigterm_saves_and_the_wrapper_goes_no_further(route, tmp_path):
    command = shell(bare("out", "endless"), "touch published")

    ending, seen = watch(tmp_path, command, meanwhile=route(signal.SIGTERM))

    assert (ending.outcome, ending.exit_status, seen.reached_last_step) == ("interrupted", 143, False)
    assert saves(tmp_path / "out") == [5, seen.last_step]
    assert not (tmp_path / "published").exists()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_own_handler_runs_once_and_its_status_is_passed_on(number, tmp_path):
    def by_both_routes(hook):
        to_ckpt(number)(hook)
        to_ranks(number)(hook)

    ending, _ = watch(tmp_path, bare("out", "endless", "handler", "requeue"), meanwhile=by_both_routes)

    assert (ending.outcome, ending.exit_status) == ("interrupted", 99)
    assert (tmp_path / "handled").read_text() == f"{number}\n"


def test_handler_that_only_exits_still_gets_a_save(tmp_path):
    command = bare("out", "endless", "handler", "exit-in-handler")

    ending, seen = watch(tmp_path, command, meanwhile=to_ckpt(signal.SIGTERM))

    assert (ending.exit_status, saves(tmp_path / "out")) == (42, [5, seen.last_step])


def test_sigusr1_saves_and_the_training_goes_on(tmp_path):
    def has_gone_on():
        return len(saves(tmp_path / "out")) == 2

    ending, _ = watch(tmp_path, bare("out", "endless"), meanwhile=to_ckpt(signal.SIGUSR1), called_off=has_gone_on)

    assert (ending.outcome, len(saves(tmp_path / "out"))) == ("called_off", 2)


@pytest.mark.parametrize("joint", ["\n", " &\n"])
def test_two_trainings_run_as_they_would_alone(joint, tmp_path):
    command = shell(shlex.join(bare("one")) + joint + shlex.join(bare("two")), "wait", "exit 7")

    ending, seen = watch(tmp_path, command)

    assert (ending.exit_status, len(seen.warnings)) == (7, 1)
    assert "more than one training" in seen.unwatched
    assert saves(tmp_path / "one") == saves(tmp_path / "two") == [5]


def test_restart_by_a_wrapper_is_the_same_training_and_goes_on_from_its_newest_save(tmp_path):
    training, run = shlex.join(bare("out", "crash-once")), tmp_path / "out"
    resumed = {"run": str(run), "checkpoint": str(run / "step_2"), "framework": "accelerate", "step": 2}

    ending, seen = watch(tmp_path, shell(f"{training} || {training}"), **resumed)

    assert (ending.outcome, seen.unwatched) == ("finished", None)
    assert (tmp_path / "began-at").read_text().split() == ["2", "5"]


def test_command_without_a_training_keeps_its_status(tmp_path):
    ending, seen = watch(tmp_path, ["true"])

    assert (ending.outcome, ending.exit_status) == ("finished", 0)
    assert "unwatched" in seen.warnings[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("step_20", "step_133"), ("it-000020.d", "it-000133.d"), ("epoch_20", None), ("step_2", None), ("last", None)],
)
def test_extra_save_is_named_only_where_the_name_holds_the_step(name, expected):
    assert renumbered(name, 20, 133) == expected


def test_settings_hold_no_secret_and_nothing_that_differs_by_launch():
    arguments = {
        "lr": 0.1, "seed": 1, "dataset_name": "c4", "adam_betas": object(), "hub_token": "x", "model_api_key": "x",
        "master_port": 1, "data_path": "s3://me:secret@bucket", "model_tag": "sft-2025-01-02_10-30", "passphrase": "x",
    }  # fmt: skip

    assert as_text(deciding(arguments)) == {"lr": "0.1", "seed": "1", "dataset_name": "c4"}


@pytest.mark.parametrize(
    "command",
    [
        python("accelerate", "--precision", "fp16"),
        one_rank("deepspeed", "--zero", "2", "--precision", "fp16"),
        pytest.param(python("trainer", "--precision", "fp16"), marks=wide),
    ],
)
def test_skipped_update_leaves_the_state_and_moves_the_schedule(command, tmp_path):
    flags = ["--output_dir", "out", "--stop", "12", "--growth", "0"]

    ending, _ = watch(tmp_path, [*command, *flags], skipped_steps=[8])

    rows = steps(tmp_path / "out")
    assert ending.outcome == "finished"
    assert "rates" not in rows[8]
    assert rows[7]["drift"] < rows[8]["drift"] == rows[9]["drift"] < rows[10]["drift"]
    assert rows[9].get("scale") == rows[7].get("scale")
    assert rows[7]["rates"][0] - rows[9]["rates"][0] > 1.5 * (rows[9]["rates"][0] - rows[10]["rates"][0])


def test_two_ranks_with_loader_workers_save_one_step_when_all_get_sigterm(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    launcher = [PYTHON, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_port", free_port()]

    def as_slurm_does(hook):
        for pid in hook.local_rank_pids():
            parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            os.killpg(pid, signal.SIGTERM)
        os.kill(parent, signal.SIGTERM)

    command = [*launcher, str(SCRIPTS / "endless_loop.py")]
    ending, seen = watch(tmp_path, command, meanwhile=as_slurm_does)

    assert (ending.outcome, ending.exit_status) == ("interrupted", 143)
    assert saves(tmp_path / "out") == [5, seen.last_step]
    assert len(list((tmp_path / "out" / f"step_{seen.last_step}").glob("random_states_*"))) == 2


def test_trainer_rotates_as_alone_and_a_second_training_gets_nothing_of_the_first(tmp_path):
    command = [PYTHON, str(SCRIPTS / "two_stages.py")]
    _, seen = watch(tmp_path, [*command, "one"])
    assert saves(tmp_path / "one") == [25, 30]
    assert seen.spared
    assert seen.training_settings["learning_rate"] == "0.01"

    run = str(tmp_path / "one")
    resumed = {"run": run, "checkpoint": f"{run}/checkpoint-30", "framework": "trainer", "step": 30, "lr_scale": 0.5}
    ending, seen = watch(tmp_path, [*command, "one", "two"], in_place=True, stops_at_last_step=True, **resumed)

    assert (ending.exit_status, seen.reached_last_step, len(seen.warnings)) == (0, True, 1)
    assert saves(tmp_path / "one") == saves(tmp_path / "two") == [25, 30]
    first, second = (tmp_path / name / "checkpoint-30" / "model.safetensors" for name in ("one", "two"))
    assert first.read_bytes() == second.read_bytes()
