"""The float8 types against torch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ckpttools.tensors.dtypes import BY_NAME, from_float32, to_float32

NAMES = [name for name in BY_NAME if name.startswith("float8")]


def every_value(name):
    return torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))


@pytest.mark.parametrize("name", NAMES)
def test_every_code_widens_as_in_torch(name):
    widened = to_float32(np.arange(256, dtype=np.uint8), BY_NAME[name])
    assert list(map(repr, widened.tolist())) == list(map(repr, every_value(name).float().tolist()))


@pytest.mark.parametrize("name", NAMES)
def test_rounding_matches_torch_at_every_tie_and_beside_it(name):
    exact = np.sort(every_value(name).double().numpy())
    exact = exact[np.isfinite(exact)]
    ties = ((exact[1:] + exact[:-1]) / 2).astype(np.float32)
    values = np.concatenate([exact.astype(np.float32), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    wanted = torch.from_numpy(values).to(getattr(torch, name)).view(torch.uint8)
    assert from_float32(values, BY_NAME[name]).tolist() == wanted.tolist()


def test_diff_needs_nothing_of_ml_dtypes_whose_oldest_release_lacks_e8m0(tmp_path):
    save_file({name: every_value(name) for name in NAMES}, tmp_path / "a.safetensors")
    save_file({name: every_value(name).float() for name in NAMES}, tmp_path / "b.safetensors")
    script = "import sys, ckpttools; sys.modules['ml_dtypes'] = None; print(ckpttools.diff(*sys.argv[1:]).same)"
    assert subprocess.check_output([sys.executable, "-c", script, *tmp_path.iterdir()], text=True) == "True\n"
