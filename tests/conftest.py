import fcntl
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests.stores.conftest import bucket, hub, new_bucket, proxy, s3, server_url  # noqa: F401
from tests.support import ROOT, SAMPLES, torchrun

os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def restored_environment():
    """Undoes what a library sets. PEFT's BOFT leaves `CXX` behind, and DeepSpeed recompiles whenever that changes."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def sample(tmp_path):
    """Copies a sample checkpoint, so that a test may damage it."""
    return lambda name: shutil.copytree(SAMPLES / name, tmp_path / name)


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes kilobyte files take the many-block, many-thread paths of gigabyte ones."""
    monkeypatch.setattr("ckpttools.tensors.stream.BLOCK_BYTES", 4096)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """A folder that `make` fills once for all of pytest's workers. Tests must not change it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def get(name, make):
        with open(shared / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (shared / f"{name}.done").exists():
                assert not (shared / name).exists(), f"making {name} failed in an earlier test"
                (shared / name).mkdir()
                make(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return get


@pytest.fixture(scope="session")
def trained(made_once):
    """Each case of tests/training/toy.py on three ranks: `checkpoint`, an `earlier` one, and `truth.pt`."""
    return made_once("trained", lambda folder: torchrun(3, "tests.training.data_parallel", "train", folder))


@pytest.fixture(scope="session")
def rank_files(made_once):
    """Each case of tests/training/rank_files.py on four ranks, with its `truth.pt`."""
    return made_once("rank-files", lambda folder: torchrun(4, "tests.training.rank_files", folder))


@pytest.fixture
def checkpoint(trained, tmp_path):
    """Copies a case's checkpoint, so that a test may damage it."""
    return lambda case: shutil.copytree(trained / case / "checkpoint", tmp_path / case)


@pytest.fixture(scope="session")
def megatron(made_once):
    """For each case of tests/trainers/megatron_run.py, a run in `dist` and in `ranks`, and `logits.pt`."""
    from tests.trainers.making import trainers_environment

    return made_once("megatron", lambda to: torchrun(4, "tests.trainers.megatron_run", to, env=trainers_environment()))


@pytest.fixture(scope="session")
def torchtitan(made_once):
    """For each case of tests/trainers/torchtitan_run.py, `step-10` and `truth.pt`."""
    from tests.trainers.making import trainers_environment

    command, where = (
        [sys.executable, "-m", "tests.trainers.torchtitan_run"],
        {"cwd": ROOT, "env": trainers_environment()},
    )
    return made_once("torchtitan", lambda to: subprocess.run([*command, to], check=True, **where))
