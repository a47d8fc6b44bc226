"""Signalling the tasks of an `srun`, which itself answers SIGTERM by killing them."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections.abc import Iterable

from ckpttools.resuming.processes import name_of

_STEP = re.compile(r"^StepId=(\S+).* SrunHost:Pid=\S*:(\d+)", re.MULTILINE)
_ANSWER_SECONDS = 10


def signal_steps(number: int, pids: Iterable[int]) -> bool:
    """Whether any of these processes is an `srun` whose tasks got the signal."""
    sruns = {pid for pid in pids if name_of(pid) == "srun"}
    job = os.environ.get("SLURM_JOB_ID")
    if not sruns or not job:
        return False
    listing = _output("scontrol", "--oneliner", "show", "step", job)
    steps = [step for step, pid in _STEP.findall(listing or "") if int(pid) in sruns]
    return bool(steps) and _output("scancel", f"--signal={signal.Signals(number).name[3:]}", *steps) is not None


def _output(*words: str) -> str | None:
    try:
        return subprocess.run(words, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
