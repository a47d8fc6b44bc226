"""Today's code opens, whole, each kind of file that a release stored."""

import hashlib
import hmac
import json
import os
import shutil
import subprocess
import sys

import pytest

import ckpttools
from tests.release import RELEASES, stored
from tests.release.commands import broken_promises
from tests.support import SAMPLES, assert_same_tensors, ckpt, ckpt_json, load_weights

INHERITED = {
    "lr_scale": 0.25,
    "precision": "fp32",
    "precision_until_step": 27,
    "split_batch": 2,
    "gradient_checkpointing": True,
}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def files(request):
    return request.param / "stored"


@pytest.mark.parametrize(
    ("state", "weights"),
    [("new", stored.OLD_WEIGHTS), ("replaced", stored.OLD_WEIGHTS), ("incoming", stored.NEW_WEIGHTS)],
)
def test_a_killed_commit_is_undone_or_finished(files, tmp_path, state, weights):
    folder = shutil.copytree(files / f"staging-{state}", tmp_path / state)
    (folder / "out").mkdir(exist_ok=True)  # git keeps no empty folder.
    (waiting,) = {path.parent for path in folder.glob(f".out.*/{state}/*.safetensors")}
    waiting.touch()  # A commit changes this folder last, whereas the copy above has any order.

    status, report = ckpt_json("convert", SAMPLES / "trainer-zero2", folder / "out")

    assert (status, report["error"]["code"]) == (1, "output_exists")
    assert os.listdir(folder) == ["out"]
    assert_same_tensors(load_weights(folder / "out"), weights)
    assert_same_tensors(ckpttools.load(folder / "out"), weights)
    assert (folder / "out" / "model.safetensors.index.json").exists() == (state == "incoming")


@pytest.mark.parametrize(
    ("loss", "severity"), [("lost", "error"), ("restarted", "warning"), ("reduced_precision", "warning")]
)
def test_doctor_reports_the_losses_of_a_repair(files, sample, loss, severity):
    record = shutil.copyfile(files / f"repair-{loss}.json", sample("trainer-zero2") / "ckpt-repair.json")
    names = json.loads(record.read_text())[loss]

    (checkpoint,) = ckpttools.doctor(record.parent).checkpoints

    (finding,) = [finding for finding in checkpoint.findings if finding.code == "lost_in_repair"]
    assert (finding.severity, finding.file) == (severity, record)
    assert names
    assert [name for name in names if name not in finding.message] == []


def test_a_torch_file_loads(files):
    loaded = ckpttools.load(files / "weights.pt")

    assert_same_tensors(loaded, stored.TORCH_TENSORS)
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    assert ckpttools.doctor(files / "weights.pt").healthy


@pytest.fixture
def launch_folder(tmp_path, monkeypatch):
    """The folder of the recorded launch, as it was once the resumed run had saved."""
    monkeypatch.setenv("XDG_STATE_HOME", stored.prepare_launch(tmp_path)["XDG_STATE_HOME"])
    shutil.copytree(tmp_path / "run", tmp_path / "run-resume-1")
    return tmp_path


def assert_resumes_as_recorded(folder, *run, recorded_in):
    """Check the plan, and that the record is trusted with its key and with no other."""
    status, plan = ckpt_json("resume", *run, "--dry-run", cwd=folder)

    assert (status, plan.get("cwd")) == (0, str(recorded_in)), plan
    (attempt,) = plan["attempts"]
    assert list(broken_promises(INHERITED, attempt["changes"])) == []
    assert attempt["command"][:3] == stored.TRAINING[:3]
    assert (folder / attempt["command"][3], attempt["step"]) == (folder / "run-resume-2", 20)
    assert plan["warnings"] == []

    (folder / "state" / "ckpttools" / "record.key").write_bytes(b"another key")
    assert ckpt_json("resume", *run, cwd=folder)[1]["error"]["code"] == "untrusted_record"


def test_the_record_in_a_run_is_trusted_and_inherited(files, launch_folder):
    (launch_folder / "run-resume-1" / "_ckpt").mkdir()
    shutil.copyfile(files / "run.json", launch_folder / "run-resume-1" / "_ckpt" / "run.json")

    assert_resumes_as_recorded(launch_folder, "run-resume-1", recorded_in=stored.LAUNCH_FOLDER)


def moved(file, folder):
    return json.loads(file.read_text().replace(str(stored.LAUNCH_FOLDER), str(folder)))


def signed(record):
    fields = {name: value for name, value in record.items() if name != "signature"}
    signature = hmac.new(stored.SIGNING_KEY, json.dumps(fields, sort_keys=True).encode(), hashlib.sha256)
    return fields | {"signature": signature.hexdigest()}


def test_the_record_of_the_last_launch_finds_the_run(files, launch_folder):
    """This record finds its run by an absolute path, so it is moved here and signed as the release signed it."""
    original = json.loads((files / "last-run.json").read_text())
    assert signed(original) == original
    record = signed(moved(files / "last-run.json", launch_folder))
    (launch_folder / ".ckpt-last-run.json").write_text(json.dumps(record))

    assert_resumes_as_recorded(launch_folder, recorded_in=launch_folder)


def test_the_hook_is_given_the_same_settings_and_obeys_the_old_file(files, tmp_path):
    ckpt(*stored.RESUME, "--", *stored.TRAINING, cwd=tmp_path, env=stored.prepare_launch(tmp_path))
    settings, recorded = tmp_path / "hook" / "settings.json", moved(files / "settings.json", tmp_path)
    assert list(broken_promises(recorded, json.loads(settings.read_text()))) == []

    settings.write_text(json.dumps(recorded))
    script = "import os, sys; print(os.path.abspath(sys.argv[-1]), os.environ['ACCELERATE_MIXED_PRECISION'])"
    environment = os.environ | {"PYTHONPATH": str(settings.parent), "ACCELERATE_MIXED_PRECISION": "fp16"}
    command = [sys.executable, "-c", script, "--output_dir", "run"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert (done.stdout, done.stderr) == (f"{tmp_path / 'run-resume-1'} no\n", "")
