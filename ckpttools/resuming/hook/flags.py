"""Reading a command line without knowing its options."""

from __future__ import annotations

import os
from typing import Iterator, Sequence


def flags_and_values(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each word as a value, with the flag or variable that it is given for, if any."""
    for previous, word in zip(("", *words), words):
        flag, equals, value = word.partition("=")
        if equals and os.sep not in flag:
            yield flag, value
        else:
            yield previous if previous.startswith("-") and "=" not in previous else "", word
