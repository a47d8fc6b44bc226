"""Real failing system calls, through a preloaded library, and a real cap on address space."""

import errno
import os
import resource
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support import ROOT, SAMPLES, ckpt, ckpt_json, fingerprint

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "failing_reads.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/failing_reads.c", "-ldl"], check=True)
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
