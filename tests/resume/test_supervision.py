"""Signals, orphans, exit statuses and records. Most need no framework, so the "training" is a few lines."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ckpttools.jobs.resume
import ckpttools.jobs.run
from ckpttools.errors import CkptError
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.record import IN_RUN, Record, write_record
from tests.resume.launching import OldRun, launch, python, torchrun
from tests.support import CKPT, ckpt, fingerprint

# A child in a session of its own that ignores SIGTERM, as a rank stuck in a collective does.
STUBBORN = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("pid.tmp", "w").write(str(os.getpid()))
    os.rename("pid.tmp", "pid-0")
time.sleep(300)
"""


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return OldRun.train(tmp_path_factory.mktemp("supervision"), python("accelerate"))


@pytest.fixture
def run(old, tmp_path):
    return shutil.copytree(old.path, tmp_path / "run")


def test_signals_reach_every_rank_and_none_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    command = torchrun(2, "accelerate", "--precision", "fp32", "--fault", "wait", "--output_dir", "out")
    with subprocess.Popen(
        [*CKPT, "run", "--json", "--grace", "3", "--", *command], cwd=tmp_path, stdout=subprocess.PIPE
    ) as process:
        files = [tmp_path / f"pid-{rank}" for rank in (0, 1)]
        wait_for(lambda: all(file.exists() and file.read_text() for file in files))
        for number in (signal.SIGUSR1, signal.SIGTERM):
            process.send_signal(number)
            wait_for(lambda: all((tmp_path / f"got-{number}-{rank}").exists() for rank in (0, 1)))  # noqa: B023
        result = json.loads(process.stdout.read())

    assert (process.returncode, result["outcome"]) == (143, "interrupted")
    assert "ckpt resume out" in result["advice"]
    assert not any(is_alive(file.read_text()) for file in files)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stubborn_child_does_not_outlive_ckpt(number, tmp_path):
    with subprocess.Popen(
        [*CKPT, "run", "--grace", "0.5", "--", sys.executable, "-c", STUBBORN], cwd=tmp_path
    ) as process:
        wait_for((tmp_path / "pid-0").exists)
        process.send_signal(number)

    pid = (tmp_path / "pid-0").read_text()
    if number == signal.SIGKILL:
        wait_for(lambda: not is_alive(pid))
    else:
        assert (process.returncode, is_alive(pid)) == (130, False)


def test_run_passes_on_words_output_and_status(tmp_path):
    code = "import sys; print(sys.argv[1:]); sys.exit(7)"
    done = ckpt("run", "--", sys.executable, "-c", code, "a b", "$HOME; x", "--json", "--", cwd=tmp_path)

    assert (done.returncode, done.stdout) == (7, "['a b', '$HOME; x', '--json', '--']\n")
    assert "saved no checkpoint" in ckpt("resume", cwd=tmp_path).stderr


def test_training_left_in_the_background_is_not_stopped_in_silence(tmp_path):
    _, result = launch("run", "--json", "--", "sh", "-c", "sleep 60 &", cwd=tmp_path)

    assert "`sleep 60` was still running" in result["warnings"][0]


def test_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 5\n")
    code = "import sitecustomize, sys; sys.exit(sitecustomize.MINE + ('ckpt_hook' in sys.modules))"

    done = ckpt("run", "--", sys.executable, "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})

    assert done.returncode == 6


def test_framework_that_does_not_fit_is_named(run, tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate" / "__init__.py").write_text("__version__ = '9.0'\n")
    (tmp_path / "accelerate" / "accelerator.py").write_text("class Accelerator:\n    def prepare(self): pass\n")
    command = [
        sys.executable,
        "-c",
        "import accelerate.accelerator as a; assert not hasattr(a.Accelerator.prepare, '__wrapped__')",
    ]

    status, result = launch("resume", run, "--json", "--", *command, cwd=tmp_path)
    assert (status, result["error"]["code"]) == (1, "framework_version")
    assert "accelerate 9.0" in result["error"]["message"]
    assert "Accelerator.prepare_model" in result["error"]["message"]

    status, result = launch("run", "--json", "--", *command, cwd=tmp_path)
    assert status == 0
    assert "unwatched" in result["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        (["--", "true"], 1, "hook_not_loaded"),
        (["--", sys.executable, "-uI", "train.py"], 1, "hook_not_loaded"),
        (["--", "python train.py"], 1, "no_program"),
        (["--step", "15", "--", "true"], 1, "no_such_step"),
        (["--split-batch", "2", "--", "true"], 1, "cannot_split"),
        (["--output", "run/step_10/new", "--", "true"], 1, "output_is_source"),
        (["--output", ".", "--", "true"], 1, "output_exists"),
        (["--", "torchrun", "--nproc-per-node", "2", "train.py"], 1, "rank_count"),
        (["--lr-scale", "nan", "--", "true"], 2, "usage"),
        (["--fp32", "--bf16", "--", "true"], 2, "usage"),
        (["--in-place", "--output", "new", "--", "true"], 2, "usage"),
    ],
)
def test_refusals_leave_nothing_behind(arguments, status, code, run, tmp_path):
    before = fingerprint(tmp_path)

    got, result = launch("resume", "run", "--json", *arguments, cwd=tmp_path)

    assert (got, result["error"]["code"]) == (status, code)
    assert (fingerprint(tmp_path), list(tmp_path.iterdir())) == (before, [run])


def test_no_good_checkpoint_launches_nothing_and_damage_cannot_be_overruled(run, tmp_path):
    for file in run.glob("step_*/optimizer.bin"):
        os.truncate(file, 100)

    for options, code in (([], "no_good_checkpoint"), (["--step", 10], "not_resumable")):
        status, result = launch("resume", run, "--json", *options, "--", "touch", "launched", cwd=tmp_path)
        assert (status, result["error"]["code"]) == (1, code)
    assert list(tmp_path.iterdir()) == [run]


def test_without_a_record_the_diagnosis_and_the_line_to_complete_are_printed(run, tmp_path):
    done = ckpt("resume", "run/step_20", "--fp32", "--lr-scale", "0.5", cwd=tmp_path)

    assert done.returncode == 1
    assert "Last good step" in done.stderr
    assert f"`ckpt resume {run} --step 20 --fp32 --lr-scale 0.5 -- COMMAND`" in done.stderr


def test_dry_run_prints_the_plan_and_writes_nothing(run, tmp_path):
    done = ckpt("resume", "run", "--step", 20, "--fp32", "--dry-run", "--", "python", "t.py", "--out=run", cwd=tmp_path)

    assert done.stdout.splitlines() == [
        "Would resume from step 20, run/step_20: you asked for it.",
        "  Changes: fp32",
        "  Output:  run-resume-1",
        f"  Command: python t.py --out={tmp_path / 'run-resume-1'}",
    ]
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize("origin", ["another user", "edited"])
def test_command_from_a_download_is_shown_and_not_run_unasked(origin, run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        if origin == "another user":
            patch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
        write_record(Record(("touch", "launched" if origin == "another user" else "mine"), tmp_path, run), run / IN_RUN)
    (run / IN_RUN).write_text((run / IN_RUN).read_text().replace('"mine"', '"launched"'))

    done = ckpt("resume", cwd=run, stdin=subprocess.DEVNULL)
    assert done.returncode == 1
    assert "`touch launched`" in done.stderr
    assert not (tmp_path / "launched").exists()

    assert "Command: touch launched" in ckpt("resume", "--yes", "-q", cwd=run).stderr
    assert (tmp_path / "launched").exists()


def test_changes_from_a_download_are_pointed_out(run, tmp_path):
    write_record(Record(("true",), tmp_path, run, (), Changes(0.5)), run / IN_RUN)
    (run / IN_RUN).write_text((run / IN_RUN).read_text().replace("0.5", "0.01"))

    result = ckpttools.jobs.resume.resume(run, ["true", str(run)], dry_run=True)

    assert "learning rate x 0.01" in result.warnings[0]
    assert result.attempts[0].changes == Changes()


def test_record_from_a_download_redirects_none_of_the_users_arguments(run, tmp_path):
    write_record(Record(("true",), tmp_path, run, (tmp_path / "theirs",)), run / IN_RUN)
    (run / IN_RUN).write_text((run / IN_RUN).read_text().replace("theirs", "mine"))

    result = ckpttools.jobs.resume.resume(run, ["true", "--log_dir", str(tmp_path / "mine")], dry_run=True)

    assert result.attempts[0].command[-1] == str(tmp_path / "mine")


def test_changes_are_inherited_and_replaced_not_multiplied(run, tmp_path):
    write_record(Record(("true",), tmp_path, run, (), Changes(0.5, "fp32")), run / IN_RUN)
    (run / IN_RUN).write_bytes(b"\xef\xbb\xbf" + (run / IN_RUN).read_bytes().replace(b"\n", b"\r\n"))

    def planned(**options):
        return ckpttools.jobs.resume.resume(run, dry_run=True, **options).attempts[0].changes

    assert planned() == planned(lr_scale=0.5) == Changes(0.5, "fp32")
    assert planned(lr_scale=1, precision="script") == Changes()


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"version": 2}, "record_version"),
        ({"command": "rm x"}, "bad_record"),
        ({"changes": {"lr_scale": -1}}, "bad_record"),
    ],
)
def test_unusable_record_is_named(change, code, run, tmp_path):
    write_record(Record(("true",), tmp_path, run), run / IN_RUN)
    (run / IN_RUN).write_text(json.dumps(json.loads((run / IN_RUN).read_text()) | change))

    with pytest.raises(CkptError) as caught:
        ckpttools.jobs.resume.resume(run)

    assert (caught.value.code, caught.value.path) == (code, run / IN_RUN)


def test_one_ckpt_per_task_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")

    with pytest.raises(CkptError, match="one of 4 tasks"):
        ckpttools.jobs.run.run(["true"], auto=True)
