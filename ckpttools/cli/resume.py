from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from ckpttools.cli import options
from ckpttools.cli.output import progress_bar, say
from ckpttools.cli.run import given, narration, print_result, supervising
from ckpttools.errors import UsageError

if TYPE_CHECKING:
    from ckpttools import RunReport


class _CommandAfterDashes(click.Command):
    """A command that splits its words at `--` itself. click forgets where that stood, and RUN is optional."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = args[split + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command("resume", cls=_CommandAfterDashes, short_help="Continue a dead training from its last good step.")
@click.argument("run", required=False)
@click.option("--lr-scale", type=float, metavar="X", help="Train at X times the script's own learning rate.")
@click.option("--fp32", is_flag=True, help="Compute in fp32, starting from the master weights.")
@click.option("--bf16", is_flag=True, help="Compute in bf16.")
@click.option("--fp32-steps", type=int, metavar="N", help="Compute in fp32 for N steps, then as the script does.")
@click.option("--script-precision", is_flag=True, help="Drop the precision that an earlier resume set.")
@click.option("--split-batch", type=int, metavar="K", help="Split the micro-batch in K and keep the global batch.")
@click.option(
    "--gradient-checkpointing/--no-gradient-checkpointing",
    default=None,
    help="Recompute activations to save memory, or drop that from an earlier resume.",
)
@click.option("--step", type=int, metavar="N", help="The step to resume from. Default: the last good one.")
@click.option(
    "--trained-on", type=int, metavar="RANKS", help="How many ranks the run had, where its saves do not tell."
)
@click.option("-o", "--output", metavar="DIR", help="The new run folder. Default: RUN-resume-1, beside RUN.")
@supervising
@click.option("-y", "--yes", is_flag=True, help="Run a recorded command even if somebody else recorded it.")
@click.option("--dry-run", is_flag=True, help="Print the plan and launch nothing.")
@options.reporting
def command(
    fp32: bool, bf16: bool, script_precision: bool, yes: bool, as_json: bool, quiet: bool, **arguments: Any
) -> int:
    """Continue the training in RUN from its last good step, in a new run folder, with your script unchanged.

    COMMAND is the command that started the training. After `ckpt run` or an earlier resume it can be left out, and so
    can RUN, in the run folder or where the training was started. The exit status is the training's.
    """
    from ckpttools.cli.run_table import print_run
    from ckpttools.jobs.resume import resume

    precisions = [name for name, is_on in (("fp32", fp32), ("bf16", bf16), ("script", script_precision)) if is_on]
    if len(precisions) > 1:
        raise UsageError("More than one precision was asked for.", "Give one of --fp32, --bf16, --script-precision.")
    arguments["precision"] = next(iter(precisions), None)

    def confirm(question: str) -> bool:
        if yes or as_json or not sys.stdin.isatty():
            return yes
        say(question, err=True)
        click.echo("Run it? [y/N] ", nl=False, err=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    with ExitStack() as examining:

        def show_diagnosis(report: RunReport) -> None:
            examining.close()
            if not (as_json or quiet):
                print_run(report, err=True)

        result = resume(
            **given(arguments),
            stdout_to_stderr=as_json,
            confirm=confirm,
            **({"say": say} if arguments["dry_run"] and not as_json else narration(quiet=quiet)),
            show_diagnosis=show_diagnosis,
            progress=examining.enter_context(progress_bar(enabled=not (as_json or quiet))),
        )
    return print_result(result, as_json=as_json, quiet=quiet)
