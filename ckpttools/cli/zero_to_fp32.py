from __future__ import annotations

from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import run_writing_job


@click.command("zero-to-fp32", short_help="Consolidate DeepSpeed ZeRO shards into a model.")
@click.argument("checkpoint")
@click.argument("output", required=False)
@options.tag
@options.selecting
@click.option("--exclude-frozen-parameters", is_flag=True, help="Write only trained parameters and buffers.")
@click.option("--as-adapter", is_flag=True, help="Write a PEFT run as an adapter folder.")
@click.option("--adapter-name", metavar="NAME", help="With --as-adapter: which one, if the run has several.")
@click.option("--lora-alpha", type=float, help="With --as-adapter: alpha, if no adapter_config.json was saved.")
@click.option("--save-embeddings", is_flag=True, help="With --as-adapter: keep the frozen embeddings too.")
@click.option("--safe-serialization", is_flag=True, help="DeepSpeed's spelling of --file-format safetensors.")
@options.writing
@options.reporting
def command(safe_serialization: bool, **arguments: Any) -> None:
    """Consolidate the ZeRO shards of CHECKPOINT into a model, in fp32 unless --dtype says otherwise.

    CHECKPOINT is a checkpoint folder, a tag folder such as global_step500, or a Trainer run folder. OUTPUT is a
    folder, or one file if it ends in .safetensors, .bin, .pt or .pth. By default it is DTYPE-NAME beside CHECKPOINT.
    """
    if safe_serialization:
        if arguments["file_format"] == "torch":
            raise click.UsageError("--safe-serialization contradicts --file-format torch.")
        arguments["file_format"] = "safetensors"
    run_writing_job(ckpttools.zero_to_fp32, **arguments)
