"""Real failing system calls, through a preloaded library, and a real cap on address space."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import ckpttools
from tests.support import ROOT, SAMPLES, ckpt, ckpt_json, fingerprint, load_weights

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "failing_calls.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/failing_calls.c", "-ldl"], check=True)
    return lambda **settings: os.environ | {"LD_PRELOAD": str(library)} | {k: str(v) for k, v in settings.items()}


@pytest.fixture
def flaky(tmp_path):
    return shutil.copytree(SAMPLES / "trainer-zero2", tmp_path / "flaky")


@pytest.mark.parametrize("name", ["EFAULT", "EIO", "ESTALE", "EAGAIN", "ENOMEM"])
def test_transient_errors_and_short_reads_give_the_same_bytes(failing, flaky, tmp_path, name):
    ckpt("zero-to-fp32", flaky, tmp_path / "clean")

    environment = failing(FAIL_ERRNO=getattr(errno, name), FAIL_EVERY=3)
    status, report = ckpt_json("zero-to-fp32", flaky, tmp_path / "out", env=environment)

    assert status == 0
    assert name in report["warnings"][-1]
    assert fingerprint(tmp_path / "out") == fingerprint(tmp_path / "clean")


@pytest.mark.parametrize(
    "command",
    [
        "inspect flaky",
        "doctor flaky",
        "diff flaky flaky",
        "convert flaky/model.safetensors out",
        "repair flaky --output out",
        "reshard flaky out --world-size 3",
        "resize-embeddings flaky --add-token <new> --output out",
    ],
)
def test_every_command_survives_and_reports_its_retries(failing, flaky, command):
    status, report = ckpt_json(*command.split(), cwd=flaky.parent, env=failing(FAIL_ERRNO=errno.EIO, FAIL_EVERY=3))

    assert status == 0
    assert "retried" in report["warnings"][-1]


def test_a_lasting_failure_blames_the_storage_and_names_the_offset(failing, flaky, tmp_path):
    environment = failing(FAIL_ERRNO=errno.EIO, FAIL_FROM=9000)
    status, report = ckpt_json("convert", flaky / "model.safetensors", tmp_path / "out", env=environment)

    assert (status, report["error"]["code"]) == (1, "read_failed")
    assert "model.safetensors could not be read at byte" in report["error"]["message"]
    assert "The storage is at fault" in report["error"]["message"]
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    """Inputs in which whatever is taken for absent changes the result: each has an older or a rounded stand-in."""
    mount = tmp_path_factory.mktemp("mount").resolve() / "flaky"
    shutil.copytree(SAMPLES / "trainer-zero3", mount / "run/checkpoint-10")
    shutil.copytree(SAMPLES / "trainer-zero2", mount / "run/checkpoint-20")
    shutil.copytree(SAMPLES / "damaged", mount / "damaged")
    for part in ("base", "checkpoint-100"):
        shutil.copytree(SAMPLES / "lora-added-tokens" / part, mount / part)
    ckpttools.convert(mount / "base", mount / "sharded", max_shard_size="6kB")
    weights = load_weights(mount / "base")
    dcp.save({"model": weights}, checkpoint_id=mount / "fsdp/pytorch_model_fsdp_0", no_dist=True)
    shutil.copy(mount / "base/config.json", mount / "fsdp")
    return mount


@dataclass
class Outcome:
    status: int
    report: dict
    warnings: list
    written: dict
    calls: list
    """The name of each call on the mount, whether it failed, and its path."""

    @property
    def result(self):
        return self.status, self.report, self.written

    def paths(self, call):
        return [path for name, _, path in self.calls if name == call]

    @property
    def failed_paths(self):
        return [path for _, state, path in self.calls if state == "failed"]


@pytest.fixture(scope="module")
def on_bad_mount(failing, tmp_path_factory):
    """Run a command line, with the shim's settings as keyword arguments."""
    folder = tmp_path_factory.mktemp("work")
    environment = failing(CALL_LOG=folder / "calls", NO_PAUSES=1, XDG_STATE_HOME=tmp_path_factory.mktemp("state"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(command, mount, **settings):
        shutil.rmtree(folder)
        folder.mkdir()
        name, *arguments = (word.replace("@", str(mount)) for word in command.split())
        request = [[name, "--json", *arguments], {key: str(value) for key, value in settings.items()}, str(folder)]
        print(json.dumps(request), file=server.stdin, flush=True)
        status, errors = int(server.stdout.readline()), (folder / "stderr").read_text()
        assert "Traceback" not in errors, (settings, errors)
        report = json.loads((folder / "stdout").read_text())
        calls = [line.split(" ", 2) for line in (folder / "calls").read_text().splitlines()]
        return Outcome(status, report, report.pop("warnings", []), fingerprint(folder / "out"), calls)

    with subprocess.Popen([sys.executable, "-m", "tests.forking_ckpt"], cwd=ROOT, env=environment, **pipes) as server:
        yield run


COMMANDS = [
    "inspect @/run/checkpoint-20",
    "doctor @/run",
    "doctor @/sharded",
    "diff @/sharded @/fsdp",
    "convert @/run/checkpoint-20 out",
    "convert @/fsdp out",
    "zero-to-fp32 @/run out",
    "merge-lora --adapter @/checkpoint-100 --base @/base --output out",
    "resize-embeddings @/sharded --add-token <new> --output out",
    "repair @/damaged --output out",
    "reshard @/run/checkpoint-20 out --world-size 3",
    "resume @/run --dry-run --output out -- python train.py --output_dir @/run",
]
CALLS = ["opendir", "readdir", "stat", "open"]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("command", COMMANDS)
def test_any_one_call_may_fail_and_the_result_is_the_same(on_bad_mount, mount, command, call):
    clean = on_bad_mount(command, mount)
    assert "error" not in clean.report
    failures = 0

    for number in range(1, len(clean.paths(call)) + 1):
        outcome = on_bad_mount(command, mount, FAIL_CALL=call, FAIL_ERRNO=errno.ESTALE, FAIL_NTH=number)

        assert outcome.result == clean.result, outcome.failed_paths
        assert set(clean.warnings) <= set(outcome.warnings), outcome.failed_paths
        # How often threads reopen a file varies, so the last calls of the clean run may not recur.
        failures += len(outcome.failed_paths)
    assert failures


@pytest.mark.parametrize("call", [*CALLS, "read"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_call_that_keeps_failing_is_an_error_that_names_its_path(on_bad_mount, mount, command, call):
    clean = on_bad_mount(command, mount)
    errors = 0

    for path in sorted(set(clean.paths(call))):
        outcome = on_bad_mount(command, mount, FAIL_CALL=call, FAIL_ERRNO=errno.EIO, FAIL_PATH=path)

        assert outcome.failed_paths
        if outcome.result != clean.result:  # A job may do without a path that it only glanced at.
            errors += 1
            said = json.dumps([outcome.report, outcome.warnings])
            assert (outcome.status, outcome.written) == (1, {}), (path, said)
            assert os.strerror(errno.EIO) in said, (path, said)
            assert path in said, (path, said)
            assert outcome.report.get("error", {"code": "read_failed"})["code"] == "read_failed", (path, said)
    assert errors


def test_a_quick_doctor_lists_each_folder_once_and_opens_each_file_at_most_twice(on_bad_mount, tmp_path):
    run = tmp_path.resolve() / "flaky"
    for step in range(20, 420, 20):
        shutil.copytree(SAMPLES / ("trainer-zero2" if step % 40 else "trainer-zero3"), run / f"checkpoint-{step}")
        state = run / f"checkpoint-{step}/trainer_state.json"
        state.write_text(json.dumps(json.loads(state.read_text()) | {"global_step": step}))

    outcome = on_bad_mount("doctor --quick @", run)

    assert (outcome.status, len(outcome.report["checkpoints"])) == (0, 20)
    assert Counter(outcome.paths("opendir")) == {str(folder): 1 for folder, _, _ in os.walk(run)}
    opened = Counter(outcome.paths("open"))
    assert set(opened) >= set(map(str, run.rglob("*_states.pt")))
    assert {path: count for path, count in opened.items() if count > 2} == {}


LOADS_WHERE_MMAP_FAILS = """
import sys, pytest, torch, ckpttools
with pytest.raises(RuntimeError, match="unable to mmap"):
    torch.load(sys.argv[1], mmap=True)
with pytest.warns(UserWarning, match="EFAULT"):
    assert torch.equal(ckpttools.load(sys.argv[1]), torch.arange(9000.0))
"""


def test_load_where_torch_cannot_map(failing, flaky):
    torch.save(torch.arange(9000.0), flaky / "x.pt")

    command = [sys.executable, "-c", LOADS_WHERE_MMAP_FAILS, flaky / "x.pt"]
    run = subprocess.run(command, env=failing(FAIL_ERRNO=errno.EFAULT, FAIL_EVERY=4), capture_output=True, text=True)

    assert run.returncode == 0, run.stderr


def test_a_file_larger_than_the_address_space(tmp_path):
    save_file({"w": torch.ones(150_000_000)}, tmp_path / "in.safetensors")

    def cap_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))

    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    for command in ("convert in.safetensors out.pt", "doctor out.pt", "diff in.safetensors out.pt"):
        run = ckpt(*command.split(), cwd=tmp_path, preexec_fn=cap_address_space, env=environment)
        assert run.returncode == 0, run.stderr
