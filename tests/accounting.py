"""Inputs and checks for the tests that each file, tensor and setting is used, carried or named."""

import json

import torch
import transformers

from tests.lora.runs import build
from tests.support import torchrun


def unusual_saves(made_once):
    """Return the folder that tests/training/unusual.py fills."""
    return made_once("unusual", lambda folder: torchrun(2, "tests.training.unusual", folder))


def train_with_trainer(run, steps=4, **arguments):
    """Train in fp32 on the CPU, saving at every second step."""
    settings = {"max_steps": steps, "save_steps": 2, "logging_steps": 1, "use_cpu": True, "disable_tqdm": True}
    tokens = torch.arange(3, 15)
    transformers.Trainer(
        build(),
        transformers.TrainingArguments(run, report_to=[], **settings | arguments),
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8,
    ).train()
    return run


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def warned(result):
    return "\n".join(result.warnings)


def remarks(result):
    return "\n".join([*result.notes, *result.warnings])


def findings(report):
    return [*report.findings, *(finding for checkpoint in report.checkpoints for finding in checkpoint.findings)]


def found(report, severity=None):
    """Return the files and messages of a report's findings as one text."""
    return "\n".join(f"{f.file}: {f.message}" for f in findings(report) if severity in (None, f.severity))
