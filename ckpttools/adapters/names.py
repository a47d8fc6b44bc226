"""Matching an adapter's names, which are those of the model in memory, to the names in the base's files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache

from ckpttools.models.families.family import Family
from ckpttools.models.families.translation import Renamer, renamed_for_memory

# A base may be trained through another class than it was saved from: with a head, or as its language model alone.
_OUTER_MODELS = re.compile(r"^(model\.)?(language_model\.(model\.)?)?")
# Without its first part, the name of a layer in one of these would pass for a layer of the language model.
_TOWER = re.compile(r"vis(ion|ual)|audio|image|^(en|de)coder$|^\d+$")


class BaseNames:
    """The base's names. `from_memory` says which reading wins for a name that is valid both in memory and in files."""

    def __init__(
        self, names: Iterable[str], family: Family, *, from_memory: bool = True, as_they_are: Collection[str] = ()
    ) -> None:
        self._in_files = {name: name for name in names}
        renamed = renamed_for_memory([name for name in self._in_files if name not in as_they_are], family)
        self._in_memory = {new: old for old, new in renamed.items()} | {name: name for name in as_they_are}
        self._order = (self._in_memory, self._in_files) if from_memory else (self._in_files, self._in_memory)
        self._rename = cache(Renamer.for_loading(family).rename)
        self._by_core: dict[str, set[str]] = defaultdict(set)
        self._by_inner_core: dict[str, set[str]] = defaultdict(set)
        for spelling, name in (*self._in_memory.items(), *self._in_files.items()):
            self._by_core[core := _OUTER_MODELS.sub("", spelling)].add(name)
            if inner := _inner(core):
                self._by_inner_core[inner].add(name)

    def find(self, name: str) -> str | None:
        """Return the one tensor that `name` stands for. One side may be the bare model, and one have a head."""
        if found := next((names[name] for names in self._order if name in names), None):
            return found
        # An adapter from transformers 4 has the names that files had then.
        if found := self._in_memory.get(modern := self._rename(name) or name):
            return found
        for core in dict.fromkeys(_OUTER_MODELS.sub("", spelling) for spelling in (name, modern)):
            if similar := self._by_core.get(core) or self._by_core.get(_inner(core)) or self._by_inner_core.get(core):
                return next(iter(similar)) if len(similar) == 1 else None
        return None

    def missing_prefix(self, names: Iterable[str]) -> str:
        """Return what the adapter's names start with and the base's lack, if the base was saved without its head."""
        pairs = ((name.partition("."), self.find(name)) for name in names if name not in self._in_memory)
        return next((first + dot for (first, dot, rest), found in pairs if rest == found), "")


def _inner(core: str) -> str:
    first, _, rest = core.partition(".")
    return "" if _TOWER.search(first) or "." not in rest else rest
