"""Small text and JSON files, however an editor saved them."""

from __future__ import annotations

import json
from pathlib import Path, PurePosixPath
from typing import Any

from ckpttools.errors import DamagedError, UnsupportedError, damaged
from ckpttools.storage.placeholders import refuse_placeholder
from ckpttools.storage.source import SourceFile
from ckpttools.wording import format_size

MAX_TEXT_BYTES = 100_000_000


def read_text(path: Path) -> str:
    """The text without its byte-order mark. PowerShell's `>` writes UTF-16, so that is read too."""
    file = SourceFile(path)
    if file.size > MAX_TEXT_BYTES:
        message = f"{path} is larger than the limit of {format_size(MAX_TEXT_BYTES)} for a text file."
        raise UnsupportedError("limit", message, "Check that it is the right file.", path)
    data = bytes(file.read(0, file.size))
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise damaged(path, f"is not UTF-8 text (byte {error.start:,})") from error


def read_json_object(path: Path) -> dict[str, Any]:
    refuse_placeholder(SourceFile(path))
    return parse_json_object(read_text(path), path)


def parse_json_object(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        fix = "Correct it in an editor, or copy it again."
        raise DamagedError("bad_json", f"{path} is not valid JSON: {error}.", fix, path) from error
    if not isinstance(value, dict):
        raise damaged(path, "does not hold a JSON object", "bad_json")
    return value


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def child_named(folder: Path, name: str, named_in: Path) -> Path:
    """The path that a file's content names. The name is tested, not its target: Hub snapshots are symlinks."""
    relative = PurePosixPath(name)
    if not relative.parts or relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise DamagedError(
            "unsafe_name",
            f"{named_in} names {name!r}, which is not inside {folder}.",
            "Correct the name in that file.",
            named_in,
        )
    return folder / relative
