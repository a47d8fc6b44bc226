"""Flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])


def _together(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


reporting = _together(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout."),
    click.option("-q", "--quiet", is_flag=True, help="Print only the result and warnings."),
    click.option("-d", "--debug", is_flag=True, expose_value=False, help="Show a traceback on failure."),
)

hub = _together(
    click.option("--revision", metavar="REV", help="Branch, tag or commit of a Hub id."),
    click.option("--cache-dir", metavar="DIR", help="Where Hub downloads are kept."),
    click.option("--token", metavar="TOKEN", help="Hub access token. Default: HF_TOKEN or your login."),
)

tag = click.option("-t", "--tag", metavar="TAG", help="Which DeepSpeed save to read. Default: the one in `latest`.")
key = click.option("--key", metavar="KEY", help="Read one entry of a torch file or an FSDP checkpoint.")
trust_shards = click.option("--trust-shards", is_flag=True, help="Skip the check that all shards are from one save.")
dry_run = click.option("--dry-run", is_flag=True, help="Print the plan and write nothing.")

exclude = click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out the keys that match. Repeatable.")

strip_prefix = click.option("--strip-prefix", metavar="PREFIX", help="Take a prefix, such as model., off every key.")

selecting = _together(
    strip_prefix,
    exclude,
    click.option(
        "--names",
        type=click.Choice(["published", "state-dict"]),
        help="Name tensors as save_pretrained does, or as the training did.",
    ),
    click.option("--fill-from-base", is_flag=True, help="Copy the tensors that only --config-from's model has."),
    trust_shards,
)

writing = _together(
    click.option("--dtype", metavar="fp32|bf16|fp16", help="Dtype of the floating-point tensors."),
    click.option("--file-format", type=click.Choice(["safetensors", "torch"]), help="Default: safetensors."),
    click.option("--max-shard-size", metavar="SIZE", default="5GB", help="Default: 5GB. `none` for one file."),
    click.option(
        "--config-from", metavar="MODEL", help="Folder or Hub id with a config and tokenizer to fall back on."
    ),
    click.option("--eos-token", metavar="TOKEN", help="The token at which generation stops."),
    click.option("--exclude-files", metavar="GLOB", multiple=True, help="Do not copy these side files. Repeatable."),
    click.option("--allow-non-finite", is_flag=True, help="Write NaN and infinite weights instead of refusing."),
    click.option("--overwrite", is_flag=True, help="Replace the weights that are in the output."),
    dry_run,
    click.option("--distributed", is_flag=True, help="Share the output files among the ranks of torchrun."),
    hub,
)
