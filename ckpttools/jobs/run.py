"""`ckpt run`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from ckpttools.errors import UsageError
from ckpttools.jobs.resume import reshard_for_launch
from ckpttools.resuming.attempts import Attempts
from ckpttools.resuming.command import check_words, require_runnable
from ckpttools.resuming.policy import DEFAULT_ATTEMPTS
from ckpttools.resuming.record import Record
from ckpttools.resuming.result import TrainingResult
from ckpttools.resuming.supervision import Supervision


def run(
    command: Sequence[str],
    *,
    auto: bool = False,
    in_place: bool = False,
    on_event: str | None = None,
    max_attempts: int = DEFAULT_ATTEMPTS,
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
        auto: Watch the training; when it dies, roll back and try a remedy. Called again, it goes on.
        in_place: Roll back within the folder that the script names. Later checkpoints are moved aside.
        on_event: A command that gets each rollback, hang and ending as JSON on its input.
        max_attempts: The launches that `auto` may use. By default 5 in a row without progress.
        grace_seconds: How long the ranks get to stop before they are killed.
        quick: Judge checkpoints as `doctor` does with `quick`.
        stdout_to_stderr: Send the training's standard output to standard error.
        say: Gets each message as it arises.
        alert: Gets the warnings and the command that is about to run, in place of `say`.
    """
    how = Supervision(
        auto,
        max_attempts,
        grace_seconds,
        quick,
        stdout_to_stderr,
        say,
        alert or say,
        reshard_for_launch,
        in_place,
        on_event,
    )
    words = check_words(command)
    if not words:
        raise UsageError("No command was given.", "Put it after `--`: `ckpt run -- python train.py`.")
    require_runnable(words, Path.cwd(), needs_hook=auto)
    attempts = Attempts(how)
    return attempts.carry_out(words, lambda: attempts.start(Record(words, Path.cwd())))
