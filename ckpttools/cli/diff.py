from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import print_json, print_remarks, progress_bar, say
from ckpttools.wording import counted, listed

if TYPE_CHECKING:
    from ckpttools.jobs.diff import TensorDifference

_TENSORS_SHOWN = 20


@click.command("diff", short_help="Compare two checkpoints tensor by tensor.")
@click.argument("a")
@click.argument("b")
@click.option("--atol", type=float, default=0.0, help="Ignore differences up to this size.")
@click.option("--all", "show_all", is_flag=True, help=f"List every difference, not the {_TENSORS_SHOWN} largest.")
@options.hub
@options.reporting
def command(as_json: bool, quiet: bool, show_all: bool, **arguments: Any) -> int:
    """Say which tensors of A and B differ, and by how much. Each may be in any readable form. Exits 1 if any do."""
    with progress_bar(enabled=not (as_json or quiet)) as progress:
        result = ckpttools.diff(**arguments, progress=progress)
    print_remarks(result.notes, result.warnings, quiet=quiet)
    if as_json:
        print_json(result)
    elif not quiet:
        ranked = sorted(result.different, key=lambda tensor: -(tensor.max_abs_diff or math.inf))
        for tensor in ranked if show_all else ranked[:_TENSORS_SHOWN]:
            say(f"{tensor.name}: {_describe(tensor)}")
        for path, names in ((result.a, result.only_in_a), (result.b, result.only_in_b)):
            if names:
                say(f"Only in {path}: {listed(names, len(names) if show_all else 5)}")
        dtypes = f"; {result.other_dtype:,} have different dtypes" if result.other_dtype else ""
        say(f"{len(ranked):,} of {counted(result.compared, 'shared tensor')} differ{dtypes}.")
    return 0 if result.same else 1


def _describe(tensor: TensorDifference) -> str:
    if tensor.differing is None:
        return f"shape {list(tensor.shapes[0])} against {list(tensor.shapes[1])}"
    size = "NaN or infinity on one side" if tensor.max_abs_diff is None else f"by up to {tensor.max_abs_diff:.3g}"
    return f"{tensor.differing:,} of {counted(math.prod(tensor.shapes[0]), 'element')} differ, {size}"
