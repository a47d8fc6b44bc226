import fcntl
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests.support import SAMPLES, torchrun

os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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


@pytest.fixture
def checkpoint(trained, tmp_path):
    """Copies a case's checkpoint, so that a test may damage it."""
    return lambda case: shutil.copytree(trained / case / "checkpoint", tmp_path / case)
