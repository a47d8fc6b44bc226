from __future__ import annotations

from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import run_writing_job


@click.command("convert", short_help="Change a checkpoint's format, dtype or sharding.")
@click.argument("source")
@click.argument("output")
@options.tag
@options.key
@options.selecting
@click.option(
    "--qkv-order",
    type=click.Choice(["grouped", "by-rank"]),
    help="How a Megatron fused q, k and v, if it does not say.",
)
@click.option(
    "--rotary-order",
    type=click.Choice(["halves", "pairs"]),
    help="Which rows of a head turn together, if not recorded.",
)
@click.option("--lora-alpha", type=float, help="Alpha of a LoRA inside verl's shards, if none was recorded.")
@options.writing
@options.reporting
def command(**arguments: Any) -> None:
    """Write the tensors of SOURCE in another format, dtype or sharding.

    SOURCE is a torch or safetensors file, a model folder, a Hub id or a sharded checkpoint. OUTPUT is a folder, or
    one file if it ends in .safetensors, .bin, .pt or .pth.
    """
    run_writing_job(ckpttools.convert, **arguments)
