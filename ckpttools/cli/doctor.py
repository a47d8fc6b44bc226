from __future__ import annotations

import dataclasses
from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import print_json, print_path, print_remarks, progress_bar
from ckpttools.cli.run_table import print_run


@click.command("doctor", short_help="Say what is broken, and find the last good step.")
@click.argument("path")
@click.option("--quick", is_flag=True, help="Read the structure and a few samples: misses changed bytes and NaN.")
@options.hub
@options.reporting
def command(as_json: bool, quiet: bool, **arguments: Any) -> int:
    """Examine PATH: a file, a model folder, an adapter, a checkpoint or a whole run.

    Exits 1 if a file is damaged or a checkpoint is bad. With -q, prints only the path of the last good checkpoint.
    """
    with progress_bar(enabled=not (as_json or quiet)) as progress:
        report = ckpttools.doctor(**arguments, progress=progress)
    notes = (
        ["Only the structure and a few samples were read; changed bytes and NaN would not show."]
        if arguments["quick"]
        else []
    )
    print_remarks(notes, report.warnings, quiet=quiet)
    if as_json:
        last_good = report.last_good and {"step": report.last_good.step, "path": report.last_good.path}
        print_json(dataclasses.asdict(report) | {"last_good": last_good, "healthy": report.healthy})
    elif not quiet:
        print_run(report)
    elif report.last_good is not None:
        print_path(report.last_good.path)
    return 0 if report.healthy else 1
