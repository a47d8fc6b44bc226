"""`ckpt run`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from ckpttools.errors import UsageError
from ckpttools.jobs.resume import reshard_for_launch
from ckpttools.resuming.attempts import Attempts, Supervision
from ckpttools.resuming.command import check_words, require_runnable, require_single_supervisor
from ckpttools.resuming.record import Record
from ckpttools.resuming.result import TrainingResult


def run(
    command: Sequence[str],
    *,
    auto: bool = False,
    max_attempts: int = 5,
    grace_seconds: float = 30,
    quick: bool = False,
    stdout_to_stderr: bool = False,
    say: Callable[[str], None] = lambda _: None,
    alert: Callable[[str], None] | None = None,
) -> TrainingResult:
    """Start a training from the current folder, with its command recorded so that `resume` needs none.

    A training that fails is a result; `CkptError` is for one that could not be run as asked.

    Args:
        command: The program and its arguments.
        auto: Watch the training; when it dies, roll back and try a remedy.
        max_attempts: The launches that `auto` may use.
        grace_seconds: How long the ranks get to stop before they are killed.
        quick: Judge checkpoints as `doctor` does with `quick`.
        stdout_to_stderr: Send the training's standard output to standard error.
        say: Gets each message as it arises.
        alert: Gets the warnings and the command that is about to run, in place of `say`.
    """
    how = Supervision(auto, max_attempts, grace_seconds, quick, stdout_to_stderr, say, alert or say, reshard_for_launch)
    words = check_words(command)
    if not words:
        raise UsageError("No command was given.", "Put it after `--`: `ckpt run -- python train.py`.")
    require_runnable(words, Path.cwd(), needs_hook=auto)
    if auto:
        require_single_supervisor()
    return Attempts(how).start(Record(words, Path.cwd()))
