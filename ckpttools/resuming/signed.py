"""JSON files that are signed with a key in the user's state folder. One that came with a download is not."""

from __future__ import annotations

import hashlib
import hmac
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckpttools.errors import StorageError
from ckpttools.log import Log
from ckpttools.storage.address import Url
from ckpttools.storage.retry import is_denied
from ckpttools.storage.stores import disk_catalog
from ckpttools.storage.text import json_bytes, read_json_object


def write_signed(fields: dict[str, Any], path: Path) -> None:
    """Replace the file whole. Its owner alone can read it, since a command line may hold a token."""
    plain = json.loads(json.dumps(fields, default=str))
    path.parent.mkdir(exist_ok=True)
    _write_private(path, json_bytes(plain | {"signature": _signature(plain, create_key=True)}))


def read_fields(path: Path) -> dict[str, Any] | None:
    """Return None if there is no such file, or if it is another user's and closed to this one."""
    disk = disk_catalog(Log())
    try:
        status = disk.status(path)
    except StorageError as error:
        if not is_denied(error):
            raise
        status = None
    if status is None or not status.is_file or not (isinstance(path, Url) or os.access(path, os.R_OK)):
        return None
    return read_json_object(disk.file(path))


def is_signed(fields: dict[str, Any]) -> bool:
    expected = _signature({name: value for name, value in fields.items() if name != "signature"}, create_key=False)
    return expected is not None and hmac.compare_digest(ascii(expected), ascii(fields.get("signature")))


def _signature(fields: dict[str, Any], *, create_key: bool) -> str | None:
    """Sign the fields. Returns None where the user has no key and none can be kept."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    key_file = Path(state, "ckpttools", "record.key")
    try:
        if create_key and not key_file.exists():
            key_file.parent.mkdir(parents=True, exist_ok=True)
            _write_private(key_file, secrets.token_bytes(32), replaces=False)
        key = key_file.read_bytes()
    except OSError:
        return None
    return hmac.new(key, json.dumps(fields, sort_keys=True).encode(), hashlib.sha256).hexdigest() if key else None


def _write_private(path: Path, data: bytes, *, replaces: bool = True) -> None:
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            with suppress(OSError):  # A node may lose power. Not every mount can sync.
                os.fsync(file.fileno())
        if not replaces:
            with suppress(OSError):  # Of two first runs at once, both must sign with the key that stays.
                os.link(temporary, path)
        if replaces or not path.exists():
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
