"""`ckpt zero-to-fp32`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttools.adapters.from_training import adapter_names, extract_adapter, lora_config
from ckpttools.errors import NotFoundError, UsageError
from ckpttools.health.advice import pointing_to_repair
from ckpttools.jobs.options import WriteOptions, check_options, names_one_file
from ckpttools.jobs.write_model import WriteResult, gather_side_files, write_model
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.key_names import select_keys, wrapper_prefix
from ckpttools.layouts.side_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, SideFiles
from ckpttools.layouts.zero.locate import default_output, locate_tag, tags_in
from ckpttools.layouts.zero.read import read_zero
from ckpttools.storage.hub import StrPath, existing_path, local_path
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
        target = default_output(located, label) if output is None else local_path(output)
        model = read_zero(located, exclude_frozen=exclude_frozen_parameters, trust_shards=trust_shards)
        model = select_keys(model, exclude, strip_prefix)
        side_files = gather_side_files(model, target, settings)
        if as_adapter:
            tensors, notes = extract_adapter(model, adapter_name, keep_embeddings=save_embeddings)
            model = replace(model, kind="adapter", tensors=tensors, notes=model.notes + notes, lacks=None)
            if not names_one_file(target):
                _settle_adapter_config(model, side_files, lora_alpha)
        else:
            has_config = names_one_file(target) or CONFIG in side_files or (target / CONFIG).exists()
            _add_advice(model, has_config=has_config, suggest_prefix=strip_prefix is None)
        return write_model(model, side_files, target, replace(settings, dtype=dtype), retries)


def _settle_adapter_config(adapter: Checkpoint, side_files: SideFiles, lora_alpha: float | None) -> None:
    side_files.remove(GENERATION_CONFIG)
    if ADAPTER_CONFIG in side_files:
        stated = side_files.json(ADAPTER_CONFIG).get("lora_alpha")
        if lora_alpha not in (None, stated):
            message = f"{side_files.origins[ADAPTER_CONFIG]} says that lora_alpha was {stated}."
            raise UsageError(message, "Leave out `--lora-alpha`.")
    elif lora_alpha is not None:
        side_files.set_json(ADAPTER_CONFIG, lora_config(adapter.tensors, lora_alpha))
        adapter.warnings.append(
            f"{ADAPTER_CONFIG} was worked out from the tensors. "
            "If the run set use_rslora, alpha_pattern, task_type or init_lora_weights, add them to it."
        )
    else:
        raise NotFoundError(
            "no_adapter_config",
            f"{adapter.folder} has no {ADAPTER_CONFIG}, and the shards do not record LoRA's alpha.",
            "Pass `--lora-alpha` as in the training script, or `--config-from` a folder that has that file.",
            adapter.folder,
        )


def _add_advice(model: Checkpoint, *, has_config: bool, suggest_prefix: bool) -> None:
    if adapter_names(model.tensors):
        model.warnings.append("This is a PEFT run. For a folder that PEFT loads, add `--as-adapter`.")
        return
    if suggest_prefix and (prefix := wrapper_prefix(list(model.tensors))):
        model.warnings.append(
            f"Every key starts with {prefix!r}. If a wrapper added that, pass `--strip-prefix {shlex.quote(prefix)}`."
        )
    if not has_config:
        model.notes.append("The checkpoint has no config.json. For `from_pretrained`, add `--config-from MODEL`.")
