"""Sizes, counts and lists as people read and type them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal

from ckpttools.errors import UsageError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Return the bytes in `5GB`, `1.5 gib`, `500M` or a plain number. Units are decimal unless they have an `i`."""
    nbytes = 0
    if match := _SIZE.fullmatch(str(size).strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        nbytes = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if nbytes < 1:
        raise UsageError(f"{size!r} is not a size.", "Give one such as 5GB, 500MB or 2GiB.")
    return nbytes


def format_size(nbytes: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if nbytes >= 1000**power:
            return f"{nbytes / 1000**power:.1f} {unit}"
    return f"{nbytes:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], most: int = 5) -> str:
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def natural_order(text: str) -> list[int | str]:
    """Return a sort key that puts `step9` before `step10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]
