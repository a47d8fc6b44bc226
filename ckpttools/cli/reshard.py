from __future__ import annotations

from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import print_json, print_path, print_plan, print_remarks, progress_bar, say
from ckpttools.wording import counted, format_size


@click.command("reshard", short_help="Rewrite a ZeRO checkpoint for another number of GPUs.")
@click.argument("checkpoint")
@click.argument("output")
@click.option("--world-size", type=int, required=True, metavar="N", help="The number of processes to resume on.")
@options.tag
@options.trust_shards
@options.dry_run
@options.reporting
def command(as_json: bool, quiet: bool, **arguments: Any) -> None:
    """Write CHECKPOINT, with its optimizer state and side files, as a new folder OUTPUT that N ranks resume."""
    with progress_bar(enabled=not (as_json or quiet)) as progress:
        result = ckpttools.reshard(**arguments, progress=progress)
    print_remarks(result.notes, result.warnings, quiet=quiet)
    if as_json:
        print_json(result)
    elif quiet:
        print_path(result.output)
    else:
        change = f"stage {result.stage}, from {result.old_world_size} to {counted(result.world_size, 'rank')}"
        size = format_size(sum(result.files.values()))
        say(f"{'Would write' if result.dry_run else 'Wrote'} {result.output}: {change}, {size}")
        print_plan(result.files if result.dry_run else {})
