"""Write ckpttools/models/families/table.json from the installed transformers: `python -m tools.generate_families`.

`rules` is transformers' own table of how files differ from models in memory. `classes` says of
each architecture which other models it holds and where, what it keeps in fp32, which weights it ties, and
which tensors have a row for each token.
"""

from __future__ import annotations

import json
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.models.auto import modeling_auto

TABLE = Path(__file__).parent.parent / "ckpttools/models/families/table.json"
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "depth")
# Models are built with this many tokens, so that a size just above it shows a table that tokens index.
_TOKENS, _MOST_SPARE_ROWS = 1_000_003, 4096


def describe_rule(rule: Any) -> dict[str, Any]:
    described = {"kind": type(rule).__name__, "from": rule.source_patterns, "to": rule.target_patterns}
    if operations := getattr(rule, "operations", None):
        plain = (int, str, bool, list, tuple)
        described["steps"] = [
            {"kind": type(step).__name__}
            | {key: value for key, value in vars(step).items() if isinstance(value, plain)}
            for step in operations
        ]
    return described | ({"offset": rule.offset} if hasattr(rule, "offset") else {})


def describe_rules() -> tuple[dict[str, int], list[Any]]:
    """Return the index of each class's or model type's rules, and the distinct lists of rules."""
    indices, lists = {}, []
    for key in sorted(conversion_mapping._build_checkpoint_conversion_mapping()):
        rules = conversion_mapping.get_checkpoint_conversion_mapping(key)
        saved = (rule for rule in reversed(rules) if not isinstance(rule, core_model_loading.PrefixChange))
        both = {"load": list(map(describe_rule, rules)), "save": [describe_rule(r.reverse_transform()) for r in saved]}
        lists += [] if both in lists else [both]
        indices[key] = lists.index(both)
    return indices, lists


def architectures() -> list[str]:
    tables = (table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_.*MAPPING_NAMES", name))
    entries = (entry for table in tables for entry in table.values())
    return sorted({name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)})


def build(name: str) -> Any:
    """Return the architecture without weights. Where its default config builds no whole model, return what there is."""
    for is_shallow, is_lenient in ((True, False), (False, False), (False, True)):
        with suppress(Exception), torch.device("meta"), ExitStack() as stack:
            model_class = getattr(transformers, name)
            config = model_class.config_class()
            for part in configs_in(config).values() if is_shallow else ():
                for key in (key for key in _LAYER_COUNTS if type(vars(part).get(key)) is int):
                    setattr(part, key, min(2, getattr(part, key)))
            with suppress(ValueError):  # Some have several text configs.
                for key in vars(text := config.get_text_config()).keys() & {"vocab_size", "vocab_size_per_layer_input"}:
                    setattr(text, key, _TOKENS)
            for kind in subclasses(transformers.PreTrainedModel) if is_lenient else ():
                stack.enter_context(mock.patch.object(kind, "__init__", suppressing(kind.__init__)))
            return model if hasattr(model := model_class(config), "config") else None
    return None


def subclasses(kind: type) -> set[Any]:
    return {found for child in kind.__subclasses__() for found in (child, *subclasses(child))}


def suppressing(function: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: Any, **keywords: Any) -> None:
        with suppress(Exception):
            function(*arguments, **keywords)

    return call


def configs_in(config: Any, path: str = "") -> dict[str, Any]:
    found = {path: config}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            found |= configs_in(value, f"{path}.{key}".removeprefix("."))
    return found


def inner_models(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if isinstance(child, transformers.PreTrainedModel) and hasattr(child, "config"):
            yield path + name, child
        elif hasattr(child, "_modules"):
            yield from inner_models(child, f"{path}{name}.")


def token_tables(model: Any) -> dict[str, int]:
    """Return how many more rows than `vocab_size` each tensor of tokens has, by the last two parts of its name."""
    tables = {}
    with suppress(Exception):
        for name, tensor in model.state_dict().items():
            if tensor.ndim and 0 <= tensor.shape[0] - _TOKENS < _MOST_SPARE_ROWS:
                tables[".".join(name.split(".")[-2:])] = tensor.shape[0] - _TOKENS
    return tables


def describe_class(model: Any, classes: dict[str, Any]) -> None:
    """Add the model's class to `classes`, and those of the models inside it."""
    kind, configs = type(model), configs_in(model.config)
    if kind.__name__ in classes:
        return
    parts = []
    for path, inner in inner_models(model):
        same = [key for key, config in configs.items() if config is inner.config]
        alike = [key for key, config in configs.items() if type(config) is type(inner.config)]
        parts.append([path, type(inner).__name__, next(iter(same or alike), "")])
        describe_class(inner, classes)
    head = None
    with suppress(Exception):
        head = next(path for path, module in model.named_modules() if module is model.get_output_embeddings())
    described = {
        "type": model.config.model_type,
        "prefix": kind.base_model_prefix,
        "parts": parts,
        "head": head,
        "tokens": token_tables(model),
        "tied": kind._tied_weights_keys if isinstance(kind._tied_weights_keys, dict) else None,
        "fp32": sorted(kind._keep_in_fp32_modules_strict or ()),
        "fp32_for_fp16": sorted(kind._keep_in_fp32_modules or ()),
    }
    classes[kind.__name__] = {key: value for key, value in described.items() if value}


def describe_classes(names: Iterable[str]) -> dict[str, Any]:
    classes: dict[str, Any] = {}
    for name in names:
        if (model := build(name)) is not None:
            own: dict[str, Any] = {}
            describe_class(model, own)
            classes = own | classes | {name: own[type(model).__name__]}
    return classes


def base_classes() -> dict[str, str]:
    """Return the class that `AutoModel` builds for each model type."""
    names = modeling_auto.MODEL_MAPPING_NAMES
    return {key: entry if isinstance(entry, str) else entry[0] for key, entry in sorted(names.items())}


def default_thetas() -> dict[str, float]:
    """Return RoPE's base for the model types whose default is not the usual one."""
    usual, configs = transformers.LlamaConfig.default_theta, transformers.CONFIG_MAPPING
    thetas = {key: getattr(configs[key], "default_theta", usual) for key in sorted(configs.keys())}
    return {key: theta for key, theta in thetas.items() if isinstance(theta, int | float) and theta != usual}


def main(path: Path = TABLE) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    indices, lists = describe_rules()
    classes = dict(sorted(describe_classes(architectures()).items()))
    parts = {"rules_of": indices, "rules": dict(enumerate(lists)), "bases": base_classes(), "classes": classes}
    parts["thetas"] = default_thetas()
    # One entry a line keeps the changes between two releases of transformers readable.
    lines = {
        part: ",\n".join(
            f"{json.dumps(str(key))}:{json.dumps(value, separators=(',', ':'))}" for key, value in rows.items()
        )
        for part, rows in parts.items()
    }
    body = ",\n".join(f'"{part}":{{\n{text}\n}}' for part, text in lines.items())
    path.write_text(f'{{"transformers":"{transformers.__version__}",\n{body}}}\n')


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
