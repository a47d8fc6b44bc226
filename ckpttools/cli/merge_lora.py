from __future__ import annotations

from functools import partial
from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import run_writing_job, say


@click.command("merge-lora", short_help="Merge a PEFT adapter into its base model, added tokens included.")
@click.option(
    "--adapter", metavar="ADAPTER", required=True, multiple=True, help="Folder, file, Hub id or checkpoint. Repeatable."
)
@click.option("--weight", type=float, multiple=True, metavar="W", help="Scale an adapter's update. Once for each.")
@click.option("--base", metavar="MODEL", help="Folder or Hub id. Default: the model that the adapter names.")
@click.option("-o", "--output", metavar="DIR", help="Default: merged-NAME, beside a local adapter.")
@click.option("--verify", is_flag=True, help="Compare logits with the live adapter's. Loads the whole model.")
@click.option("--tokenizer", metavar="TOKENIZER", help="The training's tokenizer, if it is not beside the adapter.")
@click.option("--require-trained-rows", is_flag=True, help="Refuse if the rows of some token were not saved.")
@options.tag
@click.option("--adapter-name", metavar="NAME", multiple=True, help="Which adapter of a run. Repeatable.")
@options.exclude
@click.option("--lora-alpha", type=float, help="Alpha, if no adapter_config.json was saved.")
@click.option("--base-is-residual", is_flag=True, help="The base is already the one that PiSSA, LoftQ etc. left.")
@click.option("--trust-base", is_flag=True, help="Merge although the adapter's frozen embedding is not the base's.")
@click.option(
    "--qlora",
    metavar="TYPE",
    help="Merge into the 4-bit weights that QLoRA made of a 16-bit base: nf4, nf4-double, fp4 or fp4-double.",
)
@click.option("--qlora-skip", metavar="MODULE", multiple=True, help="An entry of llm_int8_skip_modules. Repeatable.")
@click.option("--use-peft", is_flag=True, help="Let PEFT merge, with the whole model in memory.")
@options.writing
@options.reporting
def command(**arguments: Any) -> None:
    """Merge an adapter into its base, as a model folder that loads without PEFT.

    The embeddings are resized and untied as the training left them, and the output has the adapter's tokenizer.
    A diffusers or kohya LoRA is merged into a diffusers pipeline, or into one of its components.
    """
    announce = None if arguments["quiet"] or arguments["as_json"] else partial(say, err=True)
    run_writing_job(ckpttools.merge_lora, announce=announce, **arguments)
