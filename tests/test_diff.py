"""`ckpt diff`."""

import math

import pytest
import torch
from safetensors.torch import save_file

import ckpttools
from tests.support import SAMPLES, ckpt, ckpt_json


def test_every_kind_of_difference(tmp_path, small_blocks):
    wide = torch.zeros(5000)
    shared = {"same": torch.tensor([math.nan, math.inf, 0.0])}
    a = {"wide": wide, "shape": torch.ones(2), "nan": torch.ones(1), "id": torch.tensor([2**53]), "a": torch.ones(1)}
    b = {"shape": torch.ones(3), "nan": torch.tensor([math.nan]), "id": torch.tensor([2**53 + 1]), "b": torch.ones(1)}
    b["wide"] = wide.index_put((torch.tensor([1, 4999]),), torch.tensor([0.25, -0.5]))
    save_file(a | shared, tmp_path / "a.safetensors")
    torch.save(b | {"same": torch.tensor([math.nan, math.inf, -0.0], dtype=torch.bfloat16)}, tmp_path / "b.pt")

    result = ckpttools.diff(tmp_path / "a.safetensors", tmp_path / "b.pt")

    found = {tensor.name: (tensor.differing, tensor.max_abs_diff) for tensor in result.different}
    assert found == {"wide": (2, 0.5), "shape": (None, None), "nan": (1, None), "id": (1, 1)}
    assert (result.only_in_a, result.only_in_b, result.other_dtype) == (["a"], ["b"], 1)
    assert (
        "wide: 2 of 5,000 elements differ, by up to 0.5" in ckpt("diff", "a.safetensors", "b.pt", cwd=tmp_path).stdout
    )


@pytest.mark.parametrize(("atol", "status"), [(0, 1), (0.01, 0)])
def test_shards_against_their_half_precision_model_with_its_tied_head(atol, status):
    folder = SAMPLES / "trainer-zero2"

    code, report = ckpt_json("diff", folder, folder / "model.safetensors", "--atol", atol)

    assert (code, report["compared"], report["only_in_a"]) == (status, 21, [])
