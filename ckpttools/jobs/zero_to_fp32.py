"""`ckpt zero-to-fp32`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttools.adapters.from_training import extract_adapter, settle_adapter_config
from ckpttools.errors import UsageError
from ckpttools.health.advice import pointing_to_repair
from ckpttools.jobs.advice import advise
from ckpttools.jobs.options import WriteOptions, check_options, names_one_file, output_path
from ckpttools.jobs.write_model import WriteResult, gather_side_files, write_model
from ckpttools.layouts.key_names import select_keys
from ckpttools.layouts.side_files import GENERATION_CONFIG
from ckpttools.layouts.zero.locate import default_output, locate_tag, tags_in
from ckpttools.layouts.zero.read import read_zero
from ckpttools.storage.hub import StrPath, existing_path
from ckpttools.storage.source import logging_retries
from ckpttools.tensors.dtypes import FLOAT32, SHORT_NAMES

if TYPE_CHECKING:
    from typing_extensions import Unpack


def zero_to_fp32(
    checkpoint: StrPath,
    output: StrPath | None = None,
    *,
    tag: str | None = None,
    strip_prefix: str | None = None,
    exclude: Sequence[str] = (),
    exclude_frozen_parameters: bool = False,
    trust_shards: bool = False,
    as_adapter: bool = False,
    adapter_name: str | None = None,
    lora_alpha: float | None = None,
    save_embeddings: bool = False,
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Consolidate a DeepSpeed checkpoint into a model folder, or into one file if `output` is named like one.

    `checkpoint` is a checkpoint folder, a tag folder or a Trainer run folder. The output goes beside it by default,
    in fp32. Raises `CkptError`, and then leaves no output.
    """
    settings = check_options(options)
    if not as_adapter and (adapter_name is not None or lora_alpha is not None or save_embeddings):
        raise UsageError("The options for an adapter need `--as-adapter`.", "Add it.")
    dtype = settings.dtype or FLOAT32
    with logging_retries() as retries, ExitStack() as stack:
        located = locate_tag(existing_path(checkpoint), tag)
        # With other tags beside it, repair would choose the last good one.
        stack.enter_context(pointing_to_repair(located.tag_folder if tags_in(located.folder)[1:] else located.folder))
        label = SHORT_NAMES[dtype] + ("-adapter" if as_adapter else "")
        target = default_output(located, label) if output is None else output_path(output)
        model = read_zero(located, exclude_frozen=exclude_frozen_parameters, trust_shards=trust_shards)
        model = select_keys(model, exclude, strip_prefix)
        side_files = gather_side_files(model, target, settings)
        if as_adapter:
            tensors, notes = extract_adapter(model, adapter_name, keep_embeddings=save_embeddings)
            model = replace(model, kind="adapter", tensors=tensors, notes=model.notes + notes, lacks=None)
            if not names_one_file(target):
                side_files.remove(GENERATION_CONFIG)
                settle_adapter_config(model, side_files, lora_alpha)
        else:
            advise(model, side_files, target, is_stripped=strip_prefix is not None)
        return write_model(model, side_files, target, replace(settings, dtype=dtype), retries)
