from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.options import Function
from ckpttools.cli.output import print_json, print_path, say

if TYPE_CHECKING:
    from ckpttools import TrainingResult

_ATTEMPTS_SHOWN = 20


def supervising(function: Function) -> Function:
    """Add the flags that `run` and `resume` share."""
    for option in (
        click.option("--quick", is_flag=True, help="Judge checkpoints as `doctor --quick` does."),
        click.option(
            "--grace",
            "grace_seconds",
            type=float,
            default=30,
            metavar="SECONDS",
            help="How long the ranks get to stop before they are killed. Default: 30.",
        ),
        click.option(
            "--max-attempts",
            type=int,
            metavar="N",
            help="Launches that --auto may use. Default: 5 in a row without progress.",
        ),
        click.option("--on-event", metavar="COMMAND", help="Gets each rollback, hang and ending as JSON on its input."),
        click.option("--in-place", is_flag=True, help="Stay in the run's own folder. Later checkpoints move aside."),
        click.option("--auto", is_flag=True, help="Watch the training; when it dies, roll back and try a remedy."),
    ):
        function = option(function)
    return function


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Leave out `--max-attempts` unless the user gave it, since its default counts launches differently."""
    return {name: value for name, value in arguments.items() if name != "max_attempts" or value is not None}


def narration(*, quiet: bool) -> dict[str, Any]:
    """Return the arguments that show a training's messages. Warnings and the command are shown even under `-q`."""
    return {"say": (lambda _: None) if quiet else _tell, "alert": _tell}


def _tell(text: str) -> None:
    with suppress(OSError):  # A log on a full disk must not end the training, nor hide its exit status.
        say(text, err=True)


def print_result(result: TrainingResult, *, as_json: bool, quiet: bool) -> int:
    if as_json:
        print_json(result)
    if result.dry_run:
        return 0
    if len(result.attempts) > 1 and not quiet:
        for number, attempt in list(enumerate(result.attempts, 1))[-_ATTEMPTS_SHOWN:]:
            start = "from the start" if attempt.step is None else f"from step {attempt.step}"
            _tell(f"{number}. {start}, {attempt.changes}: {attempt.detail}")
    if result.outcome != "finished":
        _tell(f"The training did not finish: {result.attempts[-1].detail}.")
        if result.advice:
            _tell(result.advice)
    elif not quiet:
        _tell(f"The training {result.attempts[-1].detail}{f', in {result.output}' if result.output else ''}.")
    if quiet and result.output and not as_json:
        print_path(result.output)
    return result.exit_status


@click.command(
    "run",
    short_help="Start a training with its command recorded.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", nargs=-1, metavar="-- COMMAND...", type=click.UNPROCESSED)
@supervising
@options.reporting
def command(words: tuple[str, ...], as_json: bool, quiet: bool, **arguments: Any) -> int:
    """Run COMMAND and record it, so that `ckpt resume` needs none. The exit status is the training's.

    With --auto the same line is safe to run again: it starts the training, goes on with it, or says that it is done.
    """
    result = ckpttools.run(words, **given(arguments), stdout_to_stderr=as_json, **narration(quiet=quiet))
    return print_result(result, as_json=as_json, quiet=quiet)
