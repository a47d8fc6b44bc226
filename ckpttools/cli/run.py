from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ckpttools.cli import options
from ckpttools.cli.options import Function
from ckpttools.cli.output import print_json, say

if TYPE_CHECKING:
    from collections.abc import Callable

    from ckpttools.resuming.result import TrainingResult


def supervising(function: Function) -> Function:
    """The flags that `run` and `resume` share."""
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
            "--max-attempts", type=int, default=5, metavar="N", help="Launches that --auto may use. Default: 5."
        ),
        click.option("--auto", is_flag=True, help="Watch the training; when it dies, roll back and try a remedy."),
    ):
        function = option(function)
    return function


def narrator(*, quiet: bool) -> Callable[[str], None]:
    """Warnings and the command that is about to run are shown even under `-q`."""

    def narrate(message: str) -> None:
        if not quiet or message.lstrip().startswith(("Warning:", "Command:")):
            say(message, err=True)

    return narrate


def print_result(result: TrainingResult, *, as_json: bool, quiet: bool) -> int:
    if as_json:
        print_json(result)
    if result.dry_run:
        return 0
    if len(result.attempts) > 1 and not quiet:
        for number, attempt in enumerate(result.attempts, 1):
            start = "from the start" if attempt.step is None else f"from step {attempt.step}"
            say(f"{number}. {start}, {attempt.changes}: {attempt.detail}", err=True)
    if result.outcome != "finished":
        say(f"The training did not finish: {result.attempts[-1].detail}.", err=True)
        if result.advice:
            say(result.advice, err=True)
    elif not quiet:
        say(f"The training {result.attempts[-1].detail}{f', in {result.output}' if result.output else ''}.", err=True)
    if quiet and result.output and not as_json:
        say(str(result.output))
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
    """Run COMMAND and record it, so that `ckpt resume` needs none. The exit status is the training's."""
    from ckpttools.jobs.run import run

    result = run(words, **arguments, stdout_to_stderr=as_json, say=narrator(quiet=quiet))
    return print_result(result, as_json=as_json, quiet=quiet)
