"""Telling the user's own command, such as a pager's or a chat's, what happens to a training."""

from __future__ import annotations

import json
import math
import os
import shlex
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from typing import IO

from ckpttools.errors import UsageError

EVENT_VERSION = 1
_PATIENCE_SECONDS = 10.0
_STDERR = 2


class Notifier:
    """Runs `command` once for each event, with one JSON object on its input. Whatever it does is at most a warning."""

    def __init__(
        self, command: str | None, warn: Callable[[str], None], *, patience_seconds: float = _PATIENCE_SECONDS
    ) -> None:
        self._words = [] if command is None else _split(command)
        self._warn = warn
        self._patience_seconds = patience_seconds

    def send(self, event: str, **fields: object) -> None:
        """Run the command and wait for it, though no longer than the patience."""
        if not self._words:
            return
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        message = {"version": EVENT_VERSION, "event": event, "time": now, "host": socket.gethostname()} | fields
        try:
            problem = self._run(json.dumps(_plain(message), default=str) + "\n")
        except OSError as error:
            problem = f"could not be started: {error.strerror}"
        if problem:
            self._warn(f"The `--on-event` command {self._words[0]}, given the event {event!r}, {problem}.")

    def _run(self, text: str) -> str | None:
        """Return what went wrong, if anything did."""
        with _unnamed_file() as given:  # A pipe would block on a command that does not read.
            given.write(text.encode())
            given.seek(0)
            # Its output must stay out of `--json`, and a session of its own lets its children be stopped with it.
            process = subprocess.Popen(self._words, stdin=given, stdout=_STDERR, start_new_session=True)
        try:
            status = process.wait(self._patience_seconds)
        except subprocess.TimeoutExpired:
            return f"was stopped after {self._patience_seconds:g} s"
        finally:
            if process.returncode is None:
                with suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(1)
        return f"ended with status {status}" if status else None


def _split(command: str) -> list[str]:
    fix = "Give a program and its arguments, quoted as for a shell. For pipes, use `sh -c '...'`."
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"`--on-event` cannot be split into words: {error}.", fix) from error
    if not words or "\0" in command:
        raise UsageError("`--on-event` names no command.", fix)
    return words


def _unnamed_file() -> IO[bytes]:
    """Open a file in memory where the system has such files, since the event may be that the disk is full."""
    return open(os.memfd_create("event"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _plain(value: object) -> object:
    """Replace NaN and infinity, which JSON lacks, with null."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
