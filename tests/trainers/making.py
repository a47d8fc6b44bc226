"""What the tests of other trainers share."""

import json
import os
import sys
from pathlib import Path

import torch

from tests.lora.runs import load

INSTALLED = Path(sys.prefix, "downstream/trainers")
TOKENS = torch.arange(3, 51, 3)[None]


def trainers_environment():
    assert INSTALLED.is_dir(), f"run `tests/downstream/install {INSTALLED.parent}`"
    return os.environ | {"PYTHONPATH": str(INSTALLED), "TORCHDYNAMO_DISABLE": "1"}


def assert_computes(folder, logits, *, tolerance=2e-4):
    """The folder loads with nothing amiss, and gives those logits for as many tokens as it has."""
    model = load(folder)
    got = model(TOKENS).logits
    assert logits.std() > 0.1
    torch.testing.assert_close(got, logits[..., : got.shape[-1]], atol=tolerance, rtol=0)
    return model


def config_like(model_folder, folder, **changes):
    folder.mkdir()
    config = json.loads((model_folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def errors_of(report):
    findings = [*report.findings, *(finding for save in report.checkpoints for finding in save.findings)]
    return [finding for finding in findings if finding.severity == "error"]


def save_as_meta(state, params, folder, ranks, embedding_axis=0):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    axes = {"tok_embeddings": embedding_axis, "wo": 1, "w2": 1}
    for rank in range(ranks):
        cut = {n: t.chunk(ranks, axes.get(n.split(".")[-2], 0))[rank] if t.ndim == 2 else t for n, t in state.items()}
        torch.save({name: tensor.clone() for name, tensor in cut.items()}, folder / f"consolidated.{rank:02d}.pth")
