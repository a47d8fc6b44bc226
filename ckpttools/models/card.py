"""A merged model's card, README.md, whose front matter names its base to the Hub."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttools.log import Log
from ckpttools.models.model import Model
from ckpttools.storage.catalog import Folder
from ckpttools.storage.source import SourceFile
from ckpttools.storage.stores.hub import is_hub_id

CARD = "README.md"

_BASE_KEY = "base_model"
# The base's terms bind what is made from it. Its other metadata, such as scores, is not true of the merge.
_INHERITED_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"(?P<opening>\ufeff?\s*---[ \t]*\r?\n)(?P<yaml>(?:.*\n)*?)---[ \t]*(?:\r?\n|\Z)")
_BASE_ENTRY = re.compile(rf"^{_BASE_KEY}[ \t]*:.*\n(?:[ \t-].*\n)*", re.MULTILINE)
_BODY = (
    "# Merged model\n\nThis is {} with its fine-tuning merged into the weights by ckpt. It loads without an adapter.\n"
)
_OWN_BODY = re.compile(r"\s*" + r"(a base model|`\S+`)".join(map(re.escape, _BODY.split("{}"))))
_LONGEST_BYTES = 1 << 22


def without_own_card(base: Model, log: Log) -> Model:
    """Account for the base's card, so that it is not carried to a model that it does not describe."""
    if (home := base.origin.home) is None or CARD not in home.file_names:
        return base
    log.note(f"{home.path / CARD} describes the base, and is not copied.")
    return base.with_origin(files=(*base.origin.files, home.path / CARD))


def with_card(merged: Model, base: Model, base_id: str | None, output: Folder | None, log: Log) -> Model:
    """Give the model a card that names `base_id`: the output's own, else the adapter's, else a new one."""
    files, resident = merged.side_files, _card_in(output)
    if resident is not None and not _is_ours(text := _text(resident)):
        if CARD in files:
            log.note(f"{files.path(CARD)} is not copied, since the output has a card.")
        card = _completed(text, resident, base_id, log)
        return replace(merged, side_files=files.without(CARD) if card is None else files.with_data(CARD, card))
    if CARD in files.origins:
        text = _text(files.origins[CARD])
        if text is None or (named := _naming(text, base_id or _valid_base(text))) in (None, text):
            return merged
        log.note(f"The copy of {files.path(CARD)} names {base_id or 'no model'} as its {_BASE_KEY}.")
        return replace(merged, side_files=files.with_data(CARD, (named or text).encode()))
    if resident is None and output is not None and CARD in output:
        return merged  # Something that is no file has the name.
    return replace(merged, side_files=files.with_data(CARD, _new_card(base, base_id).encode()))


def _completed(text: str | None, card: SourceFile, base_id: str | None, log: Log) -> bytes | None:
    """Return the user's card with the base added, or None if it is to stay as it is."""
    if base_id is None or base_id.lower() in (name.lower() for name in _bases(text)):
        return None
    if text is not None and not _bases(text) and (named := _naming(text, base_id)):
        return named.encode()
    log.warn(f"{card.path} is left as it is, and does not name {base_id} as its {_BASE_KEY}.")
    return None


def _new_card(base: Model, base_id: str | None) -> str:
    card = _card_in(base.origin.home)
    old = (_metadata(_text(card)) if card else None) or {}
    fields = {key: value for key in _INHERITED_KEYS if isinstance(value := old.get(key), str)}
    fields = ({_BASE_KEY: base_id} if base_id else {}) | fields
    front_matter = f"---\n{_lines(fields)}---\n\n" if fields else ""
    return front_matter + _BODY.format(f"`{base_id}`" if base_id else "a base model")


def _naming(text: str, base_id: str | None) -> str | None:
    """Return the card with only its base changed, or None if its front matter does not allow that."""
    if (old := _metadata(text)) is None:
        return None
    if _bases(text) == ([base_id] if base_id else []):
        return text
    new = {_BASE_KEY: base_id} if base_id else {}
    line = _lines(new).replace("\n", "\r\n" if "\r\n" in text else "\n")
    if match := _FRONT_MATTER.match(text):
        changed = match["opening"] + line + _BASE_ENTRY.sub("", match["yaml"]) + text[match.end("yaml") :]
    else:
        changed = f"---\n{line}---\n\n" + text.removeprefix("\ufeff")
    is_right = _metadata(changed) == {key: value for key, value in old.items() if key != _BASE_KEY} | new
    return changed if is_right else None


def _lines(fields: Mapping[str, str]) -> str:
    """Return YAML. A JSON string is a YAML one, and keeps a name such as `no` from becoming a boolean."""
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())


def _metadata(text: str | None) -> dict[Any, Any] | None:
    """Return the front matter, which may be empty, or None if it cannot be read."""
    if text is None or (match := _FRONT_MATTER.match(text)) is None:
        return None if text is None else {}
    import yaml  # Slow to import, and seldom needed.

    try:
        fields = yaml.safe_load(match["yaml"]) or {}
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def _bases(text: str | None) -> list[str]:
    named = (_metadata(text) or {}).get(_BASE_KEY) or []
    return [name if isinstance(name, str) else "?" for name in (named if isinstance(named, list) else [named])]


def _valid_base(text: str) -> str | None:
    return next(filter(is_hub_id, _bases(text)), None)


def _is_ours(text: str | None) -> bool:
    """Return True for a card that ckpt wrote and nobody has added to."""
    if text is None or (fields := _metadata(text)) is None or fields.keys() - {_BASE_KEY, *_INHERITED_KEYS}:
        return False
    match = _FRONT_MATTER.match(text)
    return bool(_OWN_BODY.fullmatch(text, match.end() if match else 0))


def _card_in(folder: Folder | None) -> SourceFile | None:
    if folder is None or CARD not in folder.file_names:
        return None
    status = folder.catalog.status(folder.path / CARD)
    return folder.file(CARD) if status and status.is_file else None


def _text(card: SourceFile) -> str | None:
    """Return the card's text, or None for one that could not be written back with the same bytes."""
    try:
        return card.head(card.size).decode() if card.size <= _LONGEST_BYTES else None
    except UnicodeError:
        return None
