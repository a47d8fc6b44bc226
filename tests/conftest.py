import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests.support import SAMPLES

os.environ.setdefault("DS_ACCELERATOR", "cpu")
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
