"""Write ckpttools/models/quantised/qlora.json: `python -m tools.generate_linear_layers`.

transformers quantises a module only if it is exactly a linear layer, which files do not show. For each model type the
table has the names of the linear layers, and the last two parts of the names of its other matrices, such as routers.
It also has bitsandbytes' tables of values.
"""

from __future__ import annotations

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from bitsandbytes import functional
from transformers.pytorch_utils import Conv1D

from ckpttools.models.quantised.linear_layers import name_ending
from tools.generate_families import architectures, build

TABLE = Path(__file__).parent.parent / "ckpttools/models/quantised/qlora.json"


def describe_values() -> dict[str, list[float]]:
    tables = {kind: functional.get_4bit_type(kind, "cpu") for kind in ("nf4", "fp4")}
    return {kind: table.tolist() for kind, table in (tables | {"scales": functional.create_dynamic_map()}).items()}


def modules_in(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Like `named_modules`, but also for a model of which only a part could be built."""
    for name, child in getattr(module, "_modules", {}).items():
        yield prefix + name, child
        yield from modules_in(child, f"{prefix}{name}.")


def describe_layers(names: Iterable[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: {"linear": set(), "other": set()})
    for name in names:
        model = None
        # At full depth, since the first layers of a mixture of experts may have no router.
        with suppress(Exception), torch.device("meta"):
            model = getattr(transformers, name)(getattr(transformers, name).config_class())
        if (model := build(name) if model is None else model) is None:
            continue
        for path, module in modules_in(model):
            if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                is_linear = type(module) is torch.nn.Linear or isinstance(module, Conv1D)
                found[model.config.model_type]["linear" if is_linear else "other"].add(name_ending(path, 2))
    return {
        model_type: {
            "linear": " ".join(sorted({name_ending(name, 1) for name in kinds["linear"] - kinds["other"]})),
            "other": " ".join(sorted(kinds["other"] - kinds["linear"])),
        }
        for model_type, kinds in sorted(found.items())
    }


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    parts = {"values": describe_values(), "layers": describe_layers(architectures())}
    lines = {
        part: ",\n".join(f'"{key}":{json.dumps(row)}' for key, row in rows.items()) for part, rows in parts.items()
    }
    TABLE.write_text("{" + ",\n".join(f'"{part}":{{\n{text}\n}}' for part, text in lines.items()) + "}\n")


if __name__ == "__main__":
    main()
