"""Text and JSON files, however an editor saved them, and what a failed download leaves in place of a file."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckpttools.errors import DamagedError, UnsupportedError, damaged
from ckpttools.fixes import command
from ckpttools.storage.source import SourceFile
from ckpttools.wording import format_size

MAX_TEXT_BYTES = 1_000_000_000
_ERROR_PAGE_STARTS = ("<!doctype", "<html", "<?xml", '{"error', "entry not found", "access to model")


def encoding_of(file: SourceFile) -> str:
    """Return the encoding that the file's start shows. PowerShell's `>` writes UTF-16, and Notepad adds a mark."""
    return json.detect_encoding(file.head(4))


@contextmanager
def open_text(file: SourceFile) -> Iterator[io.TextIOWrapper]:
    """Yield the file's text as a stream, without its byte-order mark."""
    try:
        yield io.TextIOWrapper(file.stream(), encoding_of(file), newline="")
    except UnicodeError as error:
        raise damaged(file.path, "is not UTF-8 text") from error


def read_text(file: SourceFile) -> str:
    require_small(file)
    with open_text(file) as text:
        return text.read()


def require_small(file: SourceFile) -> None:
    if file.size > MAX_TEXT_BYTES:
        message = f"{file.path} is larger than the limit of {format_size(MAX_TEXT_BYTES)} for a text file."
        raise UnsupportedError("limit", message, "Check that it is the right file.", file.path)


def read_json(file: SourceFile) -> Any:
    require_real_content(file)
    return _parse_json(read_text(file), file.path)


def read_json_object(file: SourceFile) -> dict[str, Any]:
    return _as_object(read_json(file), file.path)


def read_yaml_object(file: SourceFile) -> dict[Any, Any]:
    import yaml  # Slow to import, and seldom needed.

    try:
        value = yaml.safe_load(read_text(file))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise damaged(file.path, "is not a YAML file of settings") from error
    if not isinstance(value, dict):
        raise damaged(file.path, "is not a YAML file of settings")
    return value


def parse_json_object(text: str | bytes, path: Path) -> dict[str, Any]:
    return _as_object(_parse_json(text, path), path)


def invalid_json(path: Path, cause: object) -> DamagedError:
    fix = "Correct it in an editor, or copy it again."
    return DamagedError("bad_json", f"{path} is not valid JSON: {cause}.", fix, path)


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def require_real_content(file: SourceFile) -> None:
    """Raise if the file is empty, a Git LFS pointer or a server's error page."""
    path = file.path
    if not file.size:
        raise damaged(path, "is empty: its save or copy never started", "empty")
    head = file.head(256)
    start = head.decode(json.detect_encoding(head), "replace").lstrip().lower()
    if start.startswith("version https://git-lfs"):
        fix = f"Fetch the content with {command('git', '-C', path.parent, 'lfs', 'pull')}."
        raise DamagedError("lfs_pointer", f"{path} is a Git LFS pointer, not the file itself.", fix, path)
    if start.startswith(_ERROR_PAGE_STARTS):
        raise DamagedError(
            "error_page",
            f"{path} is a web page or a server's error message, not the file that was asked for.",
            "Download it again from the file's direct URL, logged in if the repository is gated or private.",
            path,
        )


def _parse_json(text: str | bytes, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid_json(path, error) from error


def _as_object(value: Any, path: Path) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise damaged(path, "does not hold a JSON object", "bad_json")
    return value
