"""One rule of transformers' table: which names it matches, and what it makes of them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

KNOWN_KINDS = ("WeightRenaming", "PrefixChange", "GroupWeightRename", "WeightConverter", "LayerPairCollapse")
_HALF_OF_LAYER = re.compile(r"\.(mixer|attn_alpha|mlp_alpha)(?=\.|$)")


@dataclass(frozen=True)
class Match:
    """A name, cut around the part that one of a rule's sources matched."""

    source: int
    before: str
    after: str
    groups: tuple[str, ...]


@dataclass(eq=False)
class Rule:
    entry: dict[str, Any]
    scopes: tuple[str, ...]
    """The prefixes of the names that it applies to, in the order to try them."""

    @property
    def sources(self) -> list[str]:
        return list(self.entry["from"])

    @property
    def targets(self) -> list[str]:
        return list(self.entry["to"])

    @property
    def moves_data(self) -> bool:
        return "steps" in self.entry

    @property
    def is_known(self) -> bool:
        return self.entry["kind"] in KNOWN_KINDS or "offset" in self.entry

    @property
    def is_group(self) -> bool:
        """True if each source has a target of its own, and the others apply only once the first has been seen."""
        return bool(self.entry["kind"] == "GroupWeightRename")

    def match(self, name: str) -> Match | None:
        scope = next((scope for scope in self.scopes if name.startswith(scope)), None)
        if scope is None:
            return None
        found = [(match, index) for index, pattern in self._patterns if (match := pattern.search(name[len(scope) :]))]
        if not found:
            return None
        match, index = min(found, key=lambda item: item[0].start())
        return Match(index, scope + match.string[: match.start()], match.string[match.end() :], match.groups(""))

    def name_for(self, match: Match, target: int) -> str:
        def group(reference: re.Match[str]) -> str:
            text = match.groups[int(reference[1]) - 1]
            return str(int(text) + self.entry["offset"]) if "offset" in self.entry else text

        if self.entry["kind"] == "LayerPairCollapse" and (half := _HALF_OF_LAYER.match(match.after)):
            # The files count attention and the MLP as a layer each.
            layer, is_mlp = divmod(int(match.groups[0]), 2)
            module = {"attn_alpha": "lambda_1", "mlp_alpha": "lambda_2"}.get(half[1], "mlp" if is_mlp else "self_attn")
            return f"{match.before}layers.{layer}.{module}{match.after[half.end() :]}"
        return match.before + re.sub(r"\\(\d)", group, self.entry["to"][target]) + match.after

    @cached_property
    def _patterns(self) -> list[tuple[int, re.Pattern[str]]]:
        """The sources, longest first. `*` stands for an expert's number, and a word must be matched to its end."""
        longest_first = sorted(enumerate(self.sources), key=lambda item: -len(item[1]))
        return [
            (index, re.compile(source.replace("*.", r".*\.") + (r"(?!\w)" if source[-1:].isalnum() else "")))
            for index, source in longest_first
        ]
