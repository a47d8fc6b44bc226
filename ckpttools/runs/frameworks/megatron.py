"""Megatron-LM and the trainers that are built on it. A save is a folder `iter_N`, or `release`."""

from __future__ import annotations

from ckpttools.layouts import MEGATRON_LAYOUTS, Weights
from ckpttools.runs.framework import Framework
from ckpttools.storage.catalog import Folder


class _Megatron(Framework):
    name = "megatron"
    title = "Megatron"

    def wrote(self, folder: Folder, weights: list[Weights]) -> bool:
        return any(found.layout in MEGATRON_LAYOUTS for found in weights)


MEGATRON = _Megatron()
