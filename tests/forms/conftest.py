import shutil

import pytest


@pytest.fixture
def case(rank_files, tmp_path):
    """Copies a case of tests/training/rank_files.py, so that a test may damage it."""
    return lambda name: shutil.copytree(rank_files / name, tmp_path / name)
