from __future__ import annotations

from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import run_writing_job


@click.command("average", short_help="Write the weighted mean of several checkpoints.")
@click.argument("sources", nargs=-1, required=True, metavar="CHECKPOINT...")
@click.option("-o", "--output", required=True, metavar="PATH", help="A folder, or one file if it is named like one.")
@click.option("--weight", type=float, multiple=True, metavar="W", help="Once for each. Default: equal.")
@click.option("--last", type=int, metavar="N", help="Take the N newest good checkpoints of one run folder.")
@options.key
@options.strip_prefix
@options.exclude
@options.writing
@options.reporting
def command(**arguments: Any) -> None:
    """Average the CHECKPOINTs, each in any readable form, or the last good ones of a run.

    Master weights are used where there are any. The config and the tokenizer are those of the last.
    """
    run_writing_job(ckpttools.average, **arguments)
