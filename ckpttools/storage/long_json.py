"""A JSON object with one list that is too long to hold in memory, such as a training's log."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TextIO

from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import invalid_json, open_text, parse_json_object, require_real_content

_CHUNK_CHARACTERS = 1 << 22
_LONGEST_ITEM_CHARACTERS = 1 << 27
_AFTER_ITEM = re.compile(r"[ \t\r\n]*(?:,[ \t\r\n]*(?=[^ \t\r\n])|(?P<end>\]))")


def read_json_around(file: SourceFile, key: str, take: Callable[[Any], object]) -> dict[str, Any]:
    """Give `take` each item of the list under `key`, and return the object with that list empty."""
    require_real_content(file)
    with open_text(file) as stream:
        text = stream.read(_CHUNK_CHARACTERS)
        opening = re.search(rf"{re.escape(json.dumps(key))}\s*:\s*\[\s*(?=[^\s\]])", text)
        if opening is None:
            whole = parse_json_object(text + stream.read(), file.path)
            for item in whole[key] if isinstance(whole.get(key), list) else ():
                take(item)
            return whole | {key: []}
        try:
            rest = _take_items(text[opening.end() :], stream, take)
        except (json.JSONDecodeError, RecursionError) as error:
            raise invalid_json(file.path, f"its {key} is cut short or damaged") from error
        return parse_json_object(f"{text[: opening.end()]}]{rest}{stream.read()}", file.path)


def _take_items(text: str, stream: TextIO, take: Callable[[Any], object]) -> str:
    """Read to the end of a list whose first item starts `text`, and return what was read past its bracket."""
    decode, position = json.JSONDecoder().raw_decode, 0
    while True:
        try:
            item, end = decode(text, position)
            if (after := _AFTER_ITEM.match(text, end)) is None:
                raise json.JSONDecodeError("expected a comma or a bracket", text, end)
        except json.JSONDecodeError:
            pending = len(text) - position
            if pending > _LONGEST_ITEM_CHARACTERS or not (more := stream.read(max(pending, _CHUNK_CHARACTERS))):
                raise
            text, position = text[position:] + more, 0
            continue
        take(item)
        position = after.end()
        if after["end"]:
            return text[position:]
