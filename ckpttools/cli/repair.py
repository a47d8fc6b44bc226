from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import print_json, print_path, print_remarks, progress_bar, say
from ckpttools.wording import listed


@click.command("repair", short_help="Write a mended copy, and say what is lost.")
@click.argument("path")
@click.option("-o", "--output", required=True, metavar="PATH", help="Where the copy goes. It must be new.")
@click.option("-t", "--tag", metavar="TAG", help="Which DeepSpeed save to mend. Default: the last good one.")
@click.option("--dry-run", is_flag=True, help="Say what would be recovered, and write nothing.")
@options.reporting
def command(as_json: bool, quiet: bool, **arguments: Any) -> int:
    """Write a mended copy of PATH: a file, a model folder, an adapter or a checkpoint.

    PATH is not changed and no value is invented. Exits 1 if anything is lost; --json gives every tensor's fate.
    """
    with progress_bar(enabled=not (as_json or quiet)) as progress:
        result = ckpttools.repair(**arguments, progress=progress)
    print_remarks(result.notes, result.warnings, quiet=quiet)
    if as_json:
        print_json(result)
    elif quiet:
        print_path(result.output)
    else:
        for action in result.actions or (["Found nothing to mend."] if result.complete else []):
            say(action)
        names = defaultdict(list)
        for tensor in result.tensors:
            if tensor.detail:
                names[tensor.status, tensor.file.name, tensor.detail].append(tensor.name)
        for (status, file, detail), group in names.items():
            say(f"  {status.replace('_', ' ')} in {file} ({detail}): {listed(group, 8 if status == 'lost' else 3)}")
        for path in result.lost_files:
            say(f"  lost: all of {path}")
        counts = Counter(tensor.status for tensor in result.tensors)
        tally = (
            f"{counts['exact']:,} exact, {counts['reduced_precision']:,} of reduced precision, {counts['lost']:,} lost"
        )
        say(f"{'Would write' if result.dry_run else 'Wrote'} {result.output}. Tensors: {tally}.")
    return 0 if result.complete else 1
