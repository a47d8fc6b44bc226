"""`ckpt merge-lora`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttools.adapters.adapter import Adapter, sort_tensors
from ckpttools.adapters.checks import rounding_loss
from ckpttools.adapters.draft import Draft, MergeRules
from ckpttools.adapters.embeddings import Rows
from ckpttools.adapters.merge import plan_merge, plan_outline
from ckpttools.adapters.old_releases import modernise
from ckpttools.adapters.open import named_base, open_adapter
from ckpttools.errors import OutputError, UsageError
from ckpttools.jobs.live_merge import LiveMerge
from ckpttools.jobs.options import WriteOptions, check_options, output_path
from ckpttools.jobs.whole_model import open_whole_model, require_folder_output
from ckpttools.jobs.write_model import WriteResult, write_model
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.model_config import architecture, can_generate, main_dtype, text_config
from ckpttools.layouts.new_tokenizer import ROLES, adopt_special_tokens, overlay, read_tokenizer
from ckpttools.layouts.quantised import dequantise
from ckpttools.layouts.side_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, SideFiles
from ckpttools.layouts.tokenizer import token_count, token_ids
from ckpttools.storage.hub import StrPath, local_path
from ckpttools.storage.source import logging_retries
from ckpttools.tensors.dtypes import FLOAT32, DType
from ckpttools.tensors.low_rank import single_threaded_blas

if TYPE_CHECKING:
    from typing_extensions import Unpack

# bf16 loses this share of an update that is half a percent of the weights.
_LARGE_ROUNDING_LOSS = 0.3


def merge_lora(
    adapter: StrPath,
    base: StrPath | None = None,
    output: StrPath | None = None,
    *,
    tokenizer: StrPath | None = None,
    tag: str | None = None,
    adapter_name: str | None = None,
    lora_alpha: float | None = None,
    require_trained_rows: bool = False,
    base_is_residual: bool = False,
    trust_base: bool = False,
    use_peft: bool = False,
    verify: bool = False,
    announce: Callable[[str], None] | None = None,
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Merge a PEFT adapter into its base, as a model folder that `from_pretrained` loads without PEFT.

    `adapter` is a folder, a Hub id or a sharded training checkpoint. `base` defaults to the model that it names, and
    `output` to `merged-NAME` beside it. `announce` is told before a step that loads the whole model. Raises
    `CkptError`, and then leaves no output.
    """
    settings = check_options(options)
    rules = MergeRules(base_is_residual, trust_base, require_trained_rows)
    with logging_retries() as retries, ExitStack() as stack:
        opened = open_adapter(
            adapter, settings.hub, tag=tag, name=adapter_name, lora_alpha=lora_alpha, config_from=settings.config_from
        )
        opened.config.require_mergeable(base_is_residual=base_is_residual)
        is_local = os.path.lexists(local_path(adapter))
        # A revision belongs to one repository.
        any_revision = replace(settings.hub, revision=None)
        settings = settings if is_local else replace(settings, hub=any_revision)
        target = _default_output(adapter, opened, is_local) if output is None else output_path(output)
        if (target / ADAPTER_CONFIG).exists():
            message = f"{target} holds an adapter, and transformers would apply it to the merged model again."
            raise OutputError("output_exists", message, "Choose another `--output`.", target)
        model, base_files = open_whole_model(base or named_base(opened), require_folder_output(target), settings)
        draft = _start(opened, model, base_files, rules)
        newer = opened.side_files if tokenizer is None else read_tokenizer(tokenizer, any_revision)
        files, notes = overlay(base_files, newer)
        draft.notes += notes
        ids = token_ids(files)
        tokens = _tokens_to_serve(ids, base_files, draft)
        dtype = settings.dtype or main_dtype(draft.tensors) or FLOAT32

        unstreamed = opened.config.variant_without_stream
        through_peft = bool(use_peft or unstreamed)
        if (verify or through_peft) and model.kind != "model":
            message = f"transformers must load the base for this, and {model.path} is not a model folder."
            raise UsageError(message, "Make one with `ckpt convert`, and pass that as `--base`.")
        live = LiveMerge(draft, base_files.json(CONFIG), target, dtype, announce)
        with single_threaded_blas():
            if through_peft:
                rows = plan_outline(sort_tensors(opened), draft, tokens)
            else:
                rows = plan_merge(draft, tokens, settings.dtype)
            details = _details(draft, model, rows, dtype, measure=not (settings.dry_run or through_peft))
        if through_peft:
            live.explain_merge(f"{unstreamed} has no streaming merge" if unstreamed else "`--use-peft` was given")
        is_checked = (verify or through_peft) and not settings.dry_run
        if is_checked:
            live.measure(rows, is_announced=through_peft)
            if through_peft:
                live.merge(rows, stack)

        _settle_configs(files, base_files, draft, ids, has_new_tokenizer=newer.has_tokenizer)
        merged = Checkpoint(
            "model",
            opened.checkpoint.path,
            draft.tensors,
            [*model.files, *opened.checkpoint.files],
            buffers=model.buffers,
            details=details,
            notes=[*opened.checkpoint.notes, *model.notes, *draft.notes],
            warnings=[*opened.checkpoint.warnings, *model.all_warnings, *draft.warnings],
        )
        check = (lambda staged: live.compare(staged, merged)) if is_checked else None
        with single_threaded_blas():
            return write_model(merged, files, target, settings, retries, before_commit=check)


def _default_output(source: StrPath, adapter: Adapter, is_local: bool) -> Path:
    if not is_local:
        return Path("merged-" + os.fspath(source).partition("@")[0].rstrip("/").rpartition("/")[2])
    folder = adapter.checkpoint.folder or adapter.checkpoint.path
    folder = Path(os.path.abspath(folder)) if folder.name in ("", "..") else folder
    return folder.parent / f"merged-{folder.name}"


def _start(adapter: Adapter, base: Checkpoint, base_files: SideFiles, rules: MergeRules) -> Draft:
    config = base_files.json(CONFIG)
    tensors, scheme = dequantise(base.tensors, config, base.path)
    modernise(adapter, config)
    draft = Draft(adapter, base.path, tensors, config, rules)
    if scheme:
        draft.notes.append(f"The base is quantised ({scheme}); the output holds its dequantised weights.")
    if scheme and adapter.config.base_change and not rules.base_is_residual:
        draft.warnings.append(
            f"{adapter.config.base_change} is undone on the dequantised weights, but the training quantised what it "
            "left. The result is only as close to the trained model as quantisation allows."
        )
    return draft


def _tokens_to_serve(ids: dict[str, int], base_files: SideFiles, draft: Draft) -> int:
    """Some published tokenizers list tokens that their model never had rows for. That is not the training's doing."""
    tokens, rows = token_count(ids), text_config(draft.config).get("vocab_size")
    if type(rows) is int and tokens > rows and token_count(token_ids(base_files)) == tokens:
        draft.warnings.append(
            f"The base's own tokenizer has {tokens} tokens for {rows} rows. Unless the adapter has rows for the rest, "
            "they get none; `ckpt resize-embeddings --tokenizer` adds them."
        )
        return rows
    return tokens


def _details(draft: Draft, base: Checkpoint, rows: Rows | None, dtype: DType, *, measure: bool) -> dict[str, object]:
    loss = rounding_loss(draft.changes, dtype) if measure and dtype is not FLOAT32 else None
    if loss is not None and loss > _LARGE_ROUNDING_LOSS:
        draft.warnings.append(
            f"The update is small beside the weights, and rounding to {dtype} makes an error of {loss:.0%} of it. "
            "`--dtype fp32` keeps all of it."
        )
    return {
        "peft_type": draft.adapter.config.peft_type,
        "base": str(base.path),
        "step": draft.adapter.checkpoint.details.get("step"),
        "vocab_size": rows and rows.final,
        "rounding_loss": loss,
    }


def _settle_configs(
    files: SideFiles, base_files: SideFiles, draft: Draft, ids: dict[str, int], *, has_new_tokenizer: bool
) -> None:
    files.set_json(CONFIG, draft.config)
    is_new_task = architecture(draft.config) != architecture(base_files.json(CONFIG))
    if is_new_task and not can_generate(draft.config):
        files.remove(GENERATION_CONFIG)
    # A classifier finds the end of a text by the pad id.
    roles = ROLES if has_new_tokenizer or is_new_task else ("eos",)
    draft.notes += adopt_special_tokens(files, base_files, ids, roles)
