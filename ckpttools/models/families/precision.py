"""The tensors that a family keeps in fp32 even in a half-precision model, such as a router's bias."""

from __future__ import annotations

import json
from functools import cache
from importlib.resources import files

from ckpttools.log import Log
from ckpttools.models.config import Config
from ckpttools.models.families.family import Family
from ckpttools.models.families.translation import renamed_for_memory
from ckpttools.models.parts import is_diffusers
from ckpttools.tensors.dtypes import FLOAT32, DType
from ckpttools.tensors.lazy import Tensors
from ckpttools.wording import counted, listed


@cache
def _diffusers_table() -> dict[str, list[str]]:
    loaded: dict[str, list[str]] = json.loads(files(__package__).joinpath("diffusers_fp32.json").read_bytes())
    return loaded


def kept_in_fp32(tensors: Tensors, config: Config, dtype: DType, log: Log) -> set[str]:
    """Return the names of the fp32 tensors that must not be rounded to `dtype`."""
    wide = [name for name, tensor in tensors.items() if tensor.dtype is FLOAT32]
    if dtype is FLOAT32 or not (wide and config):
        return set()
    if is_diffusers(config):
        modules = set(_diffusers_table().get(str(config.get("_class_name")), ()))
        library, kept = "diffusers", [name for name in wide if modules.intersection(name.split("."))]
    elif pattern := (family := Family(config)).fp32_pattern(dtype.name):
        in_memory = renamed_for_memory(wide, family)
        library, kept = "transformers", [name for name in in_memory if pattern.search(in_memory[name])]
    else:
        return set()
    if kept:
        log.note(f"As in {library}, fp32 is kept for {counted(len(kept), 'tensor')}: {listed(kept, 2)}.")
    return set(kept)
