from __future__ import annotations

from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import describe, print_json, print_remarks, say
from ckpttools.wording import counted, format_size

_TENSORS_SHOWN = 20


@click.command("inspect", short_help="Say what a checkpoint is and list its tensors.")
@click.argument("path")
@options.tag
@options.key
@click.option("--all", "show_all", is_flag=True, help=f"List every tensor, not the first {_TENSORS_SHOWN}.")
@options.hub
@options.reporting
def command(as_json: bool, quiet: bool, show_all: bool, **arguments: Any) -> None:
    """Say what PATH is, with its step, ranks, sizes and tensors, without reading the weights through."""
    found = ckpttools.inspect(**arguments)
    print_remarks(found.notes, found.warnings, quiet=quiet)
    if as_json:
        print_json(found)
        return
    if quiet:
        say(found.kind)
        return
    say(f"{found.path}: {', '.join(filter(None, (found.kind, describe(found.details))))}")
    say(f"{counted(len(found.files), 'file')}, {format_size(sum(found.files.values()))} stored")
    say(f"{counted(len(found.tensors), 'tensor')}, {found.element_count:,} elements, {format_size(found.tensor_bytes)}")
    shown = found.tensors if show_all else found.tensors[:_TENSORS_SHOWN]
    owners = {name: group[0] for group in found.tied for name in group[1:]}
    width = max((len(tensor.name) for tensor in shown), default=0)
    for tensor in shown:
        tie = f"  tied to {owners[tensor.name]}" if tensor.name in owners else ""
        say(f"  {tensor.name:<{width}}  {tensor.dtype:<8}  {list(tensor.shape)}{tie}")
    if hidden := len(found.tensors) - len(shown):
        say(f"  and {hidden:,} more; `--all` lists them")
