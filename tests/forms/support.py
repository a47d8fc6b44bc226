"""What the tests of per-rank checkpoints share."""

import os

import torch
import transformers

import ckpttools
from tests.lora.runs import SIZES

UNEVEN = SIZES | {"vocab_size": 41, "intermediate_size": 22}
TOKENS = torch.arange(3, 15).reshape(2, 6)
UNIVERSAL_TAG = "global_step3_universal"


def truth_of(case):
    return torch.load(case / "truth.pt")["weights"]


def assert_same_logits(folder, case, atol=0.0):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, torch.load(case / "truth.pt")["logits"], atol=atol, rtol=0)


def errors(path, **options):
    """Doctor's errors, as (code, name of the file)."""
    report = ckpttools.doctor(path, **options)
    findings = [*report.findings, *(finding for save in report.checkpoints for finding in save.findings)]
    return {(finding.code, finding.file.name) for finding in findings if finding.severity == "error"}


def cut(path, share=0.5):
    os.truncate(path, int(path.stat().st_size * share))


def with_status(result, status):
    return {outcome.name for outcome in result.tensors if outcome.status == status}
