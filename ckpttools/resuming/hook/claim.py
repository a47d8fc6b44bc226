"""Which training of a command is the one that ckpt watches and resumes: the first, and its restarts."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from contextlib import suppress

from .activity import main_stack
from .distributed import distributed, rank_and_world_size
from .settings import CLAIMS_FOLDER, Settings

_FINISHED, _NEWEST = "finished", "newest.json"


class Claim:
    """Each rank keeps its own, since the ranks of one training may have different command lines."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, CLAIMS_FOLDER)
        words = [word for word in getattr(sys, "argv", ()) if not word.startswith(("--local_rank=", "--local-rank="))]
        self._command = hashlib.sha256(repr(words).encode()).hexdigest()

    def is_anothers(self) -> bool:
        """Whether this process, if it trains, is a second training. It can be asked before anything is imported."""
        holder = self._read(str(_rank()))
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            return bool(holder) and holder[0] != self._command
        if self.has_finished():
            return True
        if not holder:
            first = self._read("0")
            return bool(first) and _rank() >= int(first[3])
        command, host, pid, _ = holder
        return command != self._command or (host == os.uname().nodename and _is_another_living_process(int(pid)))

    def take(self) -> bool:
        path = os.path.join(self._folder, str(_rank()))
        world_size = max(rank_and_world_size()[1], _number("WORLD_SIZE"))
        for mode in ("x", "w"):  # Of two that start at once, one finds the other's file.
            if self.is_anothers():
                return False
            with suppress(OSError), open(path, mode) as file:
                file.write(f"{self._command} {os.uname().nodename} {os.getpid()} {world_size}")
                break
        return True

    def finish(self) -> None:
        with suppress(OSError):
            open(os.path.join(self._folder, _FINISHED), "w").close()

    def has_finished(self) -> bool:
        return os.path.exists(os.path.join(self._folder, _FINISHED))

    def note_save(self, checkpoint: str, step: int) -> None:
        """Once a step has followed it, which shows that every rank is past it."""
        path = os.path.join(self._folder, _NEWEST)
        with suppress(OSError):
            with open(f"{path}.new", "w", encoding="utf-8") as file:
                json.dump([checkpoint, step], file)
            os.replace(f"{path}.new", path)

    def for_a_restart(self, settings: Settings) -> Settings:
        """Ranks that their launcher starts again go on from their own newest save. The first may be gone by then."""
        with suppress(OSError, ValueError), open(os.path.join(self._folder, _NEWEST), encoding="utf-8") as file:
            checkpoint, step = json.load(file)
            is_its_own_tag = settings.tag_folder == settings.checkpoint
            if os.path.isdir(checkpoint) and (is_its_own_tag or settings.framework in ("trainer", "accelerate")):
                tag_folder = checkpoint if is_its_own_tag else settings.tag_folder
                return settings._replace(checkpoint=checkpoint, step=step, tag_folder=tag_folder)
        return settings

    def _read(self, name: str) -> list[str]:
        with suppress(OSError), open(os.path.join(self._folder, name)) as file:
            words = file.read().split()
            return words if len(words) == 4 else []
        return []


def is_retried_for_memory() -> bool:
    """Whether Accelerate's `find_executable_batch_size` is the caller."""
    return any(frame.f_globals.get("__name__") == "accelerate.utils.memory" for frame in main_stack())


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0


def _rank() -> int:
    return rank_and_world_size()[0] if distributed() else _number("RANK")


def _is_another_living_process(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/stat", errors="replace") as file:
        return pid != os.getpid() and file.read().rpartition(")")[2].split()[0] != "Z"
    return False
