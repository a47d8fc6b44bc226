"""The supervisor's side of the hook: the folder that carries it into the training, and the events that come back."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ckpttools.resuming import hook
from ckpttools.resuming.command import flag_that_skips_hook
from ckpttools.resuming.hook.settings import (
    CHECKPOINT_VARIABLE,
    CLAIMS_FOLDER,
    EVENTS_FOLDER,
    ORDERS_FILE,
    PULSES_FOLDER,
    RANKS_FOLDER,
    STACKS_FOLDER,
    Settings,
    write_settings,
)
from ckpttools.resuming.processes import read_proc


class RankPulse(NamedTuple):
    life: int
    """Grows while the rank steps or works."""
    phase: str
    usual_seconds: float | None
    """None in a phase of a kind that the rank has not been through."""


class HookFolder:
    def __init__(self, path: Path, settings: Settings) -> None:
        self.path = path
        self.settings = settings
        self._bytes_read: dict[str, int] = {}
        source = Path(hook.__file__).parent
        for name in ("ckpt_hook", EVENTS_FOLDER, RANKS_FOLDER, PULSES_FOLDER, STACKS_FOLDER, CLAIMS_FOLDER):
            (path / name).mkdir(parents=True)
        for module in source.glob("*.py"):
            target = "sitecustomize.py" if module.name == "bootstrap.py" else f"ckpt_hook/{module.name}"
            shutil.copyfile(module, path / target)
        write_settings(str(path), settings)
        (path / ORDERS_FILE).write_text("\n")  # With a block of its own, it takes orders on a full disk too.

    def environment(self) -> dict[str, str]:
        python_path = os.pathsep.join(filter(None, (str(self.path), os.environ.get("PYTHONPATH"))))
        # The dot tells the hook that an argument came from this variable, and was not typed.
        checkpoint = "/./".join(os.path.split(self.settings.checkpoint)) if self.settings.checkpoint else ""
        return os.environ | {"PYTHONPATH": python_path, CHECKPOINT_VARIABLE: checkpoint}

    def new_events(self) -> Iterator[dict[str, Any]]:
        for path in self._files(EVENTS_FOLDER):
            data = b""
            with suppress(OSError), path.open("rb") as file:
                file.seek(self._bytes_read.get(path.name, 0))
                data = file.read()
            whole_lines = data[: data.rfind(b"\n") + 1]
            self._bytes_read[path.name] = self._bytes_read.get(path.name, 0) + len(whole_lines)
            for line in whole_lines.splitlines():
                try:
                    event = json.loads(line)
                except ValueError:  # A full disk cut it short.
                    continue
                yield event | {"process": path.stem}

    def order(self, line: str) -> bool:
        """Tell the ranks on all nodes; `hook/orders.py` lists the lines. Returns whether it could be written."""
        try:
            with (self.path / ORDERS_FILE).open("a") as file:
                file.write(f"{line}\n")
        except OSError:
            return False
        return True

    def pulses(self) -> list[RankPulse]:
        """Empty unless all can be read."""
        try:
            return [RankPulse(**json.loads(path.read_bytes())) for path in self._files(PULSES_FOLDER)]
        except (OSError, ValueError):
            return []

    def stacks_of(self, rank: int) -> str:
        try:
            return (self.path / STACKS_FOLDER / str(rank)).read_text(errors="replace")
        except OSError:
            return ""

    def is_writable(self) -> bool:
        try:
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
                file.write(b"\n")
                os.fsync(file.fileno())
        except OSError:
            return False
        return True

    def has_events(self) -> bool:
        return bool(self._files(EVENTS_FOLDER))

    def ranks(self) -> set[int]:
        """The ranks that have begun to train with the hook in place."""
        return {int(path.name) for path in self._files(RANKS_FOLDER) if path.name.isdigit()}

    def local_rank_pids(self) -> set[int]:
        pids = set()
        for path in self._files(RANKS_FOLDER):
            with suppress(OSError, ValueError):
                host, pid = path.read_text().split()
                if host == os.uname().nodename:
                    pids.add(int(pid))
        return pids

    def is_missing_from(self, pid: int) -> bool:
        """Whether this process has loaded torch although Python cannot have seen the hook."""
        words = os.fsdecode(read_proc(pid, "cmdline")).split("\0")
        variables = os.fsdecode(read_proc(pid, "environ")).split("\0")
        if not any(variable.startswith("PATH=") for variable in variables) and "" in variables[:-1]:
            return False  # The process has written its title over its environment.
        on_path = any(variable.startswith("PYTHONPATH=") and str(self.path) in variable for variable in variables)
        return (not on_path or flag_that_skips_hook(words) is not None) and b"libtorch_python" in read_proc(pid, "maps")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _files(self, folder: str) -> list[Path]:
        try:
            return sorted((self.path / folder).iterdir())
        except OSError:
            return []
