"""What a client needs to know about a bucket, whichever cloud holds it."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ckpttools.storage.store import ExplainedFailure


@dataclass(frozen=True, repr=False)  # It holds secrets.
class Settings:
    store_class: str
    bucket: str
    config: dict[str, str]
    """By obstore's names. These win over the variables that obstore reads by itself."""
    endpoint: str | None = None
    credentials: Callable[[], object] | None = None
    client_options: dict[str, object] = field(default_factory=dict)
    attempts: int | None = None


def variable(*names: str) -> str | None:
    """Return the first of these environment variables that is not blank."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def is_on(name: str) -> bool:
    return (variable(name) or "").lower() in ("1", "true", "on", "yes", "y")


def bad_setting(cause: str, fix: str) -> ExplainedFailure:
    return ExplainedFailure(errno.EINVAL, cause, fix, "bad_setting")


def checked_endpoint(endpoint: str, origin: str) -> str:
    """Return the endpoint without a final slash. obstore panics on a malformed one, and would print a password."""
    try:
        parts = urlsplit(endpoint)
        is_sound = bool(re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", endpoint, re.ASCII) and parts.hostname)
        is_sound = is_sound and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        fix = "Write it as https://HOST or http://HOST:PORT, with no user, password or query."
        raise bad_setting(f"the endpoint in {origin} is not a plain URL", fix)
    return endpoint.rstrip("/")


def checked_word(word: str, what: str) -> str:
    """Return a name that is to become part of a URL."""
    if not re.fullmatch(r"[\w$][\w.-]*", word, re.ASCII):
        raise bad_setting(f"{what} has characters that no such name can have", "Check its spelling.")
    return word
