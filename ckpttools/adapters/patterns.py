"""The keys of PEFT's `alpha_pattern`, matched against module names."""

from __future__ import annotations

import re
from collections.abc import Iterable

# What tools write: a module's name, perhaps anchored, with its dots escaped or not.
_NAME = re.compile(r"\^?((?:[\w.-]|\\\.)+)\$?")


class Patterns:
    """Finds the keys that match a module without trying each. There may be one for each of 10,000 modules."""

    def __init__(self, keys: Iterable[str]) -> None:
        """Raises `re.error` if a key is no regular expression."""
        self._keys = list(keys)
        self._compiled: dict[int, re.Pattern[str]] = {}
        # The numbers of the keys that are names: by the lengths of their dotted parts, and then by those parts.
        self._names: dict[tuple[int, ...], dict[tuple[str, ...], list[int]]] = {}
        self._others: list[int] = []
        for number, key in enumerate(self._keys):
            if name := _NAME.fullmatch(key):
                parts = tuple(name[1].replace("\\", "").split("."))
                self._names.setdefault(tuple(map(len, parts)), {}).setdefault(parts, []).append(number)
            else:
                self._others.append(number)
                self._pattern(number)

    def matching(self, module: str) -> list[str]:
        """Return the keys that match, in their order."""
        named = (by_parts.get(_last_parts(module, lengths), ()) for lengths, by_parts in self._names.items())
        candidates = sorted([*self._others, *(number for numbers in named for number in numbers)])
        return [self._keys[number] for number in candidates if self._pattern(number).fullmatch(module)]

    def _pattern(self, number: int) -> re.Pattern[str]:
        if number not in self._compiled:
            self._compiled[number] = re.compile(rf"(.*\.)?({self._keys[number]})")
        return self._compiled[number]


def _last_parts(module: str, lengths: tuple[int, ...]) -> tuple[str, ...]:
    """Cut the module's end into parts of those lengths. Any one character may part them, as it may match a dot."""
    parts, start = [], len(module) - sum(lengths) - len(lengths) + 1
    for length in lengths if start >= 0 else ():
        parts.append(module[start : start + length])
        start += length + 1
    return tuple(parts)
