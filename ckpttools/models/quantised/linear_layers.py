"""Which weights transformers quantises as it loads a model. tools/generate_linear_layers.py has the data."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from ckpttools.log import Log
from ckpttools.models.config import EMBEDDING, HEAD, Config
from ckpttools.models.families.family import Family
from ckpttools.tensors.lazy import Tensors
from ckpttools.wording import listed

_SELDOM_LINEAR = re.compile(r".*(embed(ding)?s?|embed_\w+|wpe|router|gate|relative_attention_bias)")


@cache
def table() -> dict[str, Any]:
    loaded: dict[str, Any] = json.loads(files(__package__).joinpath("qlora.json").read_bytes())
    return loaded


def name_ending(module: str, parts: int) -> str:
    """Return the last parts of a module's name. A number belongs to the part before it, and is written `#`."""
    return ".".join(re.sub(r"\.\d+(?=\.|$)", "#", module).split(".")[-parts:])


def quantised_on_loading(tensors: Tensors, family: Family, skipped: Sequence[str], log: Log) -> list[str]:
    """Return the weights that become 4-bit, of tensors under their names in memory.

    `skipped` is `llm_int8_skip_modules`, which takes the place of the head if it is given.
    """
    known = [table()["layers"][kind] for kind in _model_types(family.config) if kind in table()["layers"]]
    linear, other = ({name for layers in known for name in layers[kind].split()} for kind in ("linear", "other"))
    other_leaves = {name_ending(name, 1) for name in other}
    patterns = [*skipped, *(name for _, facts in family.facts() for name in facts.get("fp32_for_fp16", ()))]
    chosen, guessed = [], {}
    for name, tensor in tensors.items():
        module, _, parameter = name.rpartition(".")
        if parameter != "weight" or len(tensor.shape) != 2 or name_ending(module, 2) in other:
            continue
        if any(re.match(rf"(?:{p})(?:(?<=\.)|(?=\.|$))", module) or module.endswith(p) for p in patterns):
            continue
        if not skipped and _is_head(module, tensors, family):
            continue
        if (leaf := name_ending(module, 1)) not in linear and leaf not in other_leaves:
            guessed[leaf] = not (EMBEDDING.fullmatch(name) or _SELDOM_LINEAR.fullmatch(leaf))
        if leaf in linear or guessed.get(leaf):
            chosen.append(name)
    if guessed:
        taken, left = (listed((n for n in guessed if guessed[n] is side), 12) or "none" for side in (True, False))
        log.warn(f"ckpt does not know all layers of this model. Taken for linear, and quantised: {taken}. Not: {left}.")
    return chosen


def _model_types(config: Config) -> Iterator[str]:
    yield str(config.get("model_type"))
    for part in config.values():
        if isinstance(part, dict):
            yield from _model_types(part)


def _is_head(module: str, tensors: Tensors, family: Family) -> bool:
    name = f"{module}.weight"
    # transformers also spares the last parameter, which is a weight only in a head without a bias.
    if HEAD.fullmatch(name) or (module in ("score", "classifier") and f"{module}.bias" not in tensors):
        return True
    return any(module == path + facts["head"] for path, facts in family.facts() if "head" in facts)
