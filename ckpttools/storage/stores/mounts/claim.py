"""The sole right to write a destination, among machines whose locks do not reach each other.

A writer keeps a sign of life in its staging folder: a file named `STATE-MACHINE-PROCESS-TIME`, which it replaces by a
newer one every few seconds. The name says everything, since only listings are sure to be fresh.
"""

from __future__ import annotations

import os
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import OutputError
from ckpttools.log import Log
from ckpttools.storage.stores.mounts.files import names_in, put
from ckpttools.storage.writers import busy, is_running, this_machine

RENEWAL_SECONDS = 10.0
# How long another machine's sign must stay the same, by our own clock, for its writer to count as dead.
SILENCE_SECONDS = 60.0
# A sign this old needs no watching, whatever the difference between the clocks.
_EXPIRY_SECONDS = 900
_TRIES = 20
_SIGN = re.compile(r"(asks|holds)-([0-9a-f]+)-([0-9]{1,9})-([0-9]+)")
_SIGN_TEXT = b"ckpt is writing here, or was killed. The next job with the same output clears this away.\n"
STOP = "stop"


class Claim:
    """A staging folder whose writer shows that it is alive."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.renames_files = False
        self._sign = self._new_sign("asks")
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="ckpt-claim", daemon=True)

    def ask(self) -> None:
        put(self._sign, _SIGN_TEXT)

    def hold(self) -> None:
        """Take the destination, and learn on the way whether the mount renames and deletes files."""
        with suppress(OSError):
            self._sign = self._sign.rename(self._new_sign("holds"))
            self.renames_files = True
        self._renew()
        self._renewer.start()

    def stop_ranks(self) -> None:
        put(self.root / STOP, _SIGN_TEXT)

    def end(self) -> None:
        self._ended.set()
        if self._renewer.is_alive():
            self._renewer.join()
        with suppress(OSError, OutputError):
            _remove_signs(self.root, _signs(self.root))
        with suppress(OSError):
            self.root.rmdir()

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEWAL_SECONDS):
            with suppress(OSError, OutputError):  # The next try may be in time. If not, `require_held` says so.
                if not _signs(self.root):
                    return
                self._renew()

    def _renew(self) -> None:
        put(new := self._new_sign("holds"), _SIGN_TEXT)
        old, self._sign = self._sign, new
        _remove_signs(self.root, [old.name])

    def _new_sign(self, state: str) -> Path:
        return self.root / f"{state}-{this_machine()}-{os.getpid()}-{time.time_ns()}"


def claim(destination: Path, stem: Path, staging_folders: Callable[[], Sequence[Path]], log: Log) -> Claim:
    """Leave a sign in a new folder whose path starts with `stem`, then look for others' signs.

    Two writers that start together both step back.
    """
    for _ in range(_TRIES):
        living = [sign for root in staging_folders() for sign in _signs_of_life(root, log)]
        if any(sign.startswith("holds") for sign in living):
            break
        if not living:
            own = Claim(stem.with_name(stem.name + secrets.token_hex(6)))
            try:
                with suppress(FileNotFoundError):  # The winner took the folder for a killed writer's.
                    own.ask()
                    if [root for root in staging_folders() if _signs(root)] == [own.root]:
                        own.hold()
                        return own
            except BaseException:
                own.end()
                raise
            own.end()
        time.sleep(random.uniform(0, 0.5))
    raise busy(destination)


def is_held(root: Path) -> bool:
    return bool(_signs(root))


def require_held(root: Path) -> None:
    """Raise unless the writer that made `root` still holds the destination, and wants files to be written."""
    names = names_in(root)
    if STOP in names or not any(map(_SIGN.fullmatch, names)):
        message = (
            f"The claim in {root} has ended: the first rank failed, or this job stood still and another took over."
        )
        raise OutputError("output_busy", message, "Run the command again once no other job writes there.", root)


def _signs_of_life(root: Path, log: Log) -> list[str]:
    """Return the folder's signs if its writer is alive. Otherwise remove them, which that writer would notice."""
    if not (signs := _signs(root)):
        return []
    _, machine, process, made_ns = max((sign.split("-") for sign in signs), key=lambda fields: int(fields[3]))
    if time.time() - int(made_ns) / 1e9 < _EXPIRY_SECONDS:
        if machine != this_machine():
            log.note(f"{root} is claimed from another machine. Waiting up to {SILENCE_SECONDS:g} s for a sign of life.")
            if (later := _watch(root, signs)) != signs:
                return later
        elif is_running(int(process)):
            return signs
    _remove_signs(root, signs)
    return _signs(root)


def _watch(root: Path, signs: list[str]) -> list[str]:
    deadline = time.monotonic() + SILENCE_SECONDS
    while (later := _signs(root)) == signs and time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 10)
    return later


def _signs(root: Path) -> list[str]:
    return sorted(filter(_SIGN.fullmatch, names_in(root)))


def _remove_signs(root: Path, signs: Sequence[str]) -> None:
    try:
        for sign in signs:
            (root / sign).unlink(missing_ok=True)
    except PermissionError as error:
        message = f"The mount refuses to delete files in {root}, so a job that failed could not be cleared up after."
        fix = "Allow deleting (for Mountpoint, mount with --allow-delete), or give the bucket's URL as the output."
        raise OutputError("write_failed", message, fix, root) from error
