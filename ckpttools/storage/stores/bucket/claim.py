"""The object by which one writer holds a prefix.

It is created on the condition that there is none, and renewed while its writer lives. No clocks are compared: a claim
is stale once it has been watched for its lease without a change, or at once if its process ran here and has ended.
"""

from __future__ import annotations

import errno
import json
import math
import os
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ckpttools.errors import OutputError
from ckpttools.log import showing_progress
from ckpttools.storage.address import Url
from ckpttools.storage.store import VersionChangedError
from ckpttools.storage.stores.bucket.objects import Objects
from ckpttools.storage.writers import busy, is_running, this_machine

_VERSION = 1
_LEASE_SECONDS = 30
_RENEWALS_PER_LEASE = 6


@dataclass(frozen=True)
class Terms:
    """What a claim says."""

    writer: str
    machine: str
    pid: int
    lease_seconds: float = _LEASE_SECONDS
    renewal: int = 0
    files: list[str] = field(default_factory=list)
    """What to delete if the writer dies, as far as it was the one that uploaded them."""
    last: list[str] = field(default_factory=list)
    """With these in place, the output is complete and stays."""
    version: int = _VERSION


class Claim:
    def __init__(self, objects: Objects, url: Url, destination: Url) -> None:
        self.url = url
        self.terms = Terms(secrets.token_hex(16), this_machine(), os.getpid())
        self._objects = objects
        # Renewals come again anyway, and a job that is ending must not wait minutes for a bucket that is gone.
        self._hurried = Objects(is_patient=False)
        self._has_conditions = True
        self._destination = destination
        self._lock = threading.Lock()
        self._ended = threading.Event()

    def take(self) -> Terms | None:
        """Take the claim and keep it alive. Returns the terms of a dead writer, if one held it."""
        stale, condition = read_claim(self._objects, self.url)
        if stale is not None:
            self._require_dead(stale)
        if not self._write(self._objects, self.terms, stale, condition):
            raise busy(self._destination)
        threading.Thread(target=self._keep_alive, daemon=True).start()
        return stale

    def amend(self, **changes: Any) -> None:
        """Renew the claim with other terms. Raises if it is no longer ours."""
        self._renew(self._objects, changes)

    def release(self, *, is_cleared: bool) -> None:
        """Stop renewing. A claim that stays says that it is over, and what the next writer has to clear away."""
        self._ended.set()
        with self._lock:
            now, condition = read_claim(self._hurried, self.url)
            if now is None or now.writer != self.terms.writer:
                return
            over = replace(now, machine="", lease_seconds=0, files=[] if is_cleared else now.files)
            if not is_cleared:
                self._write(self._hurried, over, now, condition)
                return
            try:
                self._hurried.delete(self.url)
            except OSError:
                self._write(self._hurried, over, now, condition)
                raise

    def _renew(self, objects: Objects, changes: dict[str, Any]) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            now, condition = read_claim(objects, self.url)
            terms = replace(self.terms, renewal=self.terms.renewal + 1, **changes)
            if now is None or now.writer != terms.writer or not self._write(objects, terms, now, condition):
                raise lost_claim(self._destination)
            self.terms = terms

    def _write(self, objects: Objects, terms: Terms, old: Terms | None, condition: object) -> bool:
        """Replace `old`, and return True if the claim then is ours. An error says little, so it is read back."""
        data = json.dumps(asdict(terms)).encode()
        try:
            objects.put(self.url, data, terms.writer, condition if self._has_conditions else "overwrite")
        except VersionChangedError:
            pass
        except OSError as error:
            if error.errno == errno.ENOTSUP and self._has_conditions:
                self._has_conditions = False
                return read_claim(objects, self.url)[0] == old and self._write(objects, terms, old, condition)
            if read_claim(objects, self.url)[0] == old:
                raise
        return read_claim(objects, self.url)[0] == terms

    def _require_dead(self, terms: Terms) -> None:
        if terms.machine == self.terms.machine:
            if is_running(terms.pid):
                raise busy(self._destination)
            return
        with showing_progress(
            seconds := math.ceil(terms.lease_seconds), "seconds, to see if the claim's job lives"
        ) as advance:
            for _ in range(seconds):
                time.sleep(1)
                if read_claim(self._objects, self.url)[0] != terms:
                    raise busy(self._destination)
                advance(1)

    def _keep_alive(self) -> None:
        while not self._ended.wait(self.terms.lease_seconds / _RENEWALS_PER_LEASE):
            with suppress(OSError, OutputError):  # The writer looks at the claim before it publishes anything.
                self._renew(self._hurried, {})


def read_claim(objects: Objects, url: Url) -> tuple[Terms | None, object]:
    """Return a claim's terms, or None if there is none, and the condition under which it may be replaced."""
    try:
        data, condition = objects.read(url)
    except FileNotFoundError:
        return None, "create"
    with suppress(ValueError, TypeError):
        terms = Terms(**json.loads(data))
        is_plain = all(isinstance(name, str) and ".." not in name.split("/") for name in (*terms.files, *terms.last))
        if terms.version == _VERSION and is_plain and 0 <= terms.lease_seconds <= _LEASE_SECONDS:
            return terms, condition
    message = f"{url} is not a claim that this release of ckpt can read."
    raise OutputError("output_busy", message, "Delete it if no job is writing there.", url)


def lost_claim(destination: Url) -> OutputError:
    message = (
        f"The claim on {destination} was deleted, or another ckpt process took it over while this one was stalled."
    )
    return OutputError("output_busy", message, "Wait for that one, or choose another output.", destination)
