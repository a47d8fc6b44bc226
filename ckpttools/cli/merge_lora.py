from __future__ import annotations

from functools import partial
from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import run_writing_job, say


@click.command("merge-lora", short_help="Merge a PEFT adapter into its base model, added tokens included.")
@click.option("--adapter", metavar="ADAPTER", required=True, help="Folder, Hub id or sharded training checkpoint.")
@click.option("--base", metavar="MODEL", help="Folder or Hub id. Default: the model that the adapter names.")
@click.option("-o", "--output", metavar="DIR", help="Default: merged-NAME, beside a local adapter.")
@click.option("--verify", is_flag=True, help="Compare logits with the live adapter's. Loads the whole model.")
@click.option("--tokenizer", metavar="TOKENIZER", help="The training's tokenizer, if it is not beside the adapter.")
@click.option("--require-trained-rows", is_flag=True, help="Refuse if the rows of some token were not saved.")
@options.tag
@click.option("--adapter-name", metavar="NAME", help="Which adapter, if the run has several.")
@click.option("--lora-alpha", type=float, help="Alpha, if no adapter_config.json was saved.")
@click.option("--base-is-residual", is_flag=True, help="The base is already the one that PiSSA, LoftQ etc. left.")
@click.option("--trust-base", is_flag=True, help="Merge although the adapter's frozen embedding is not the base's.")
@click.option("--use-peft", is_flag=True, help="Let PEFT merge, with the whole model in memory.")
@options.writing
@options.reporting
def command(**arguments: Any) -> None:
    """Merge an adapter into its base, as a model folder that loads without PEFT.

    The embeddings are resized and untied as the training left them, and the output has the adapter's tokenizer.
    """
    announce = None if arguments["quiet"] or arguments["as_json"] else partial(say, err=True)
    run_writing_job(ckpttools.merge_lora, announce=announce, **arguments)
