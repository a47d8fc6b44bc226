"""The facts about one config's architecture, gathered over all the models that it holds."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, Literal

from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import Config, architecture
from ckpttools.models.families.rules import Rule

_DEEPEST = 8
_PLAIN_NAME = re.compile(r"[\w.]+")


@cache
def table() -> dict[str, Any]:
    loaded: dict[str, Any] = json.loads(files(__package__).joinpath("table.json").read_bytes())
    return loaded


@dataclass(frozen=True)
class _Part:
    """The whole model, or one inside it."""

    path: str
    class_name: str
    model_type: str

    @property
    def facts(self) -> dict[str, Any]:
        return mapping_of(table()["classes"].get(self.class_name))


class Family:
    """What transformers does with a model of this config. Of one that it does not know, it does nothing."""

    def __init__(self, config: Config) -> None:
        self.config = config
        name, model_type = architecture(config), str(config.get("model_type"))
        self.is_known = mapping_of(table()["classes"].get(name)).get("type") is not None
        root = _Part("", name if self.is_known else table()["bases"].get(model_type, ""), model_type)
        self._parts = list(_parts_of(root, config, _DEEPEST))
        self.prefix: str = root.facts.get("prefix", "")
        """The name of the model without its head."""

    @property
    def has_head(self) -> bool:
        """False only for an architecture that is known to give no score for each token."""
        return not self.is_known or any("head" in part.facts or "tied" in part.facts for part in self._parts)

    @property
    def head(self) -> str | None:
        """The name in memory of the weight that gives each token's score."""
        return next((f"{part.path}{part.facts['head']}.weight" for part in self._parts if "head" in part.facts), None)

    @property
    def ties(self) -> dict[str, str]:
        """The weight that each tied one repeats, by their names in memory. Ties given as patterns are left out."""
        pairs = ((part.path, *pair) for part in self._parts for pair in part.facts.get("tied", {}).items())
        return {path + copy: path + source for path, copy, source in pairs if _PLAIN_NAME.fullmatch(copy + source)}

    @property
    def counts_half_layers(self) -> bool:
        return any(rule.entry["kind"] == "LayerPairCollapse" for rule in self.rules("load"))

    def spare_rows(self, name: str) -> int | None:
        """Return how many more rows than `vocab_size` this tensor has, or None if it is not known to have tokens."""
        rows: int | None = self._token_tables.get(".".join(name.rsplit(".", 2)[-2:]))
        return rows

    @cached_property
    def _token_tables(self) -> dict[str, Any]:
        return {name: rows for part in self._parts for name, rows in part.facts.get("tokens", {}).items()}

    def facts(self) -> list[tuple[str, dict[str, Any]]]:
        """Return the table's entry for the model and for each one inside it, with the prefix of its names."""
        return [(part.path, part.facts) for part in self._parts]

    def rules(self, direction: Literal["load", "save"]) -> list[Rule]:
        """Return the rules from files to memory, or those by which a new model is saved, in their order."""
        chosen = list(self._rule_lists) + ([("legacy", ("",))] if direction == "load" else [])
        return [
            Rule(entry, scopes)
            for key, scopes in (chosen if direction == "load" else reversed(chosen))
            for entry in table()["rules"][str(table()["rules_of"][key])][direction]
        ]

    def fp32_pattern(self, dtype_name: str) -> re.Pattern[str] | None:
        """Return what is found in the names in memory of the tensors that stay fp32 in a model of that dtype."""
        keys = {"bfloat16": ("fp32",), "float16": ("fp32", "fp32_for_fp16")}.get(dtype_name, ())
        globs = sorted({glob for part in self._parts for key in keys for glob in part.facts.get(key, ())})
        return re.compile("|".join(glob.replace("*", ".*") for glob in globs)) if globs else None

    @cached_property
    def _rule_lists(self) -> list[tuple[str, tuple[str, ...]]]:
        """The keys of the table that apply, each with its scopes. None applies twice along one path."""
        found: list[tuple[str, tuple[str, ...]]] = []
        used: list[tuple[str, str]] = []
        rules_of = table()["rules_of"]
        for part in self._parts:
            above = {key for path, key in used if part.path.startswith(path)}
            key = part.class_name if part.class_name in rules_of else part.model_type
            if key in rules_of and not {key, part.class_name} & above:
                used += [(part.path, key), (part.path, part.class_name)]
                inner = part.path.removeprefix(self.prefix).removeprefix(".")
                found.append((key, (f"{self.prefix}.{inner}".removeprefix("."), inner) if part.path else ("",)))
        return found


def _parts_of(part: _Part, config: Config, depth: int) -> Iterator[_Part]:
    yield part
    for path, class_name, config_path in part.facts.get("parts", ()) if depth else ():
        inner = config
        for key in filter(None, config_path.split(".")):
            inner = mapping_of(inner.get(key))
        default_type = _Part("", class_name, "").facts.get("type", "")
        model_type = str(inner.get("model_type", default_type)) if config_path else default_type
        # Where the default is what `AutoModel` builds, the config's own type decides.
        is_automatic = model_type != default_type and table()["bases"].get(default_type) == class_name
        chosen = table()["bases"].get(model_type, class_name) if is_automatic else class_name
        yield from _parts_of(
            _Part(f"{part.path}{path}.", chosen, model_type if is_automatic else default_type), inner, depth - 1
        )
