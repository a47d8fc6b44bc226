"""The table of frameworks."""

from __future__ import annotations

from ckpttools.runs.framework import Framework
from ckpttools.runs.frameworks.accelerate import ACCELERATE
from ckpttools.runs.frameworks.dcp import DCP_LOOP
from ckpttools.runs.frameworks.deepspeed import DEEPSPEED
from ckpttools.runs.frameworks.lightning import LIGHTNING
from ckpttools.runs.frameworks.megatron import MEGATRON
from ckpttools.runs.frameworks.plain import PLAIN
from ckpttools.runs.frameworks.trainer import TRAINER
from ckpttools.runs.frameworks.verl import VERL

FRAMEWORKS: tuple[Framework, ...] = (VERL, ACCELERATE, TRAINER, LIGHTNING, MEGATRON, DEEPSPEED, DCP_LOOP, PLAIN)
"""The first that recognises a save wrote it, so those that wrap others come first."""


def framework_named(name: str) -> Framework:
    return next(framework for framework in FRAMEWORKS if framework.name == name)
