from __future__ import annotations

from typing import Any

import click

import ckpttools
from ckpttools.cli import options
from ckpttools.cli.output import run_writing_job


@click.command("resize-embeddings", short_help="Give a model's embedding and head a row for every token.")
@click.argument("model")
@click.argument("more_tokens", nargs=-1, metavar="")
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder to write.")
@click.option("--tokenizer", metavar="TOKENIZER", help="Folder or Hub id of the tokenizer to fit the model to.")
@click.option("--add-token", "add_tokens", metavar="TOKEN...", multiple=True, help="Tokens to add to the tokenizer.")
@click.option("--special", is_flag=True, help="Mark the added tokens as special, which decoding can skip.")
@click.option("--vocab-size", type=int, metavar="N", help="Exactly this many rows, even if that is fewer.")
@click.option("--pad-to-multiple-of", type=int, metavar="N", help="Round the number of rows up.")
@options.writing
@options.reporting
def command(add_tokens: tuple[str, ...], more_tokens: tuple[str, ...], **arguments: Any) -> None:
    """Resize the embedding, the head and the head's bias of MODEL, a folder or a Hub id.

    New rows are the mean of the old ones. The config and the tokenizer in the output agree with the new size.
    """
    if more_tokens and len(add_tokens) != 1:
        raise click.UsageError(f"Unexpected {more_tokens[0]!r}. List all tokens after one --add-token, or repeat it.")
    run_writing_job(ckpttools.resize_embeddings, add_tokens=add_tokens + more_tokens, **arguments)
