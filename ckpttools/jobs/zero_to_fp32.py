"""`ckpt zero-to-fp32`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttools.adapters.from_training import as_adapter_folder, extract_adapter
from ckpttools.errors import UsageError
from ckpttools.fixes import UseOption
from ckpttools.jobs.advice import advise
from ckpttools.jobs.job import running
from ckpttools.jobs.naming import Names, named
from ckpttools.jobs.options import WriteOptions, hub_options, output_path, output_settings
from ckpttools.jobs.writing import WriteResult, writing
from ckpttools.layouts import ZERO, ReadOptions, Weights
from ckpttools.models.keys import without_keys, without_prefix
from ckpttools.models.trainers.publish import published
from ckpttools.runs.open import choose_weights, has_other_tags, offering_rescue, read_model
from ckpttools.storage.address import StrPath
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
    names: Names | None = None,
    fill_from_base: bool = False,
    as_adapter: bool = False,
    adapter_name: str | None = None,
    lora_alpha: float | None = None,
    save_embeddings: bool = False,
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Consolidate a DeepSpeed checkpoint into a model, in fp32 unless `dtype` says otherwise.

    Args:
        checkpoint: A checkpoint folder, a tag folder, or a run folder, of which the newest checkpoint is read.
        output: A folder, or one file if it is named like one. By default `DTYPE-NAME` beside the checkpoint.
        tag: Which save to read, in place of the one that `latest` names.
        strip_prefix: A wrapper's prefix, such as `model.`, to take off every key.
        exclude: Shell patterns of keys to leave out.
        exclude_frozen_parameters: Write only trained parameters and buffers.
        trust_shards: Skip the check that all shards are from one save.
        names: `state-dict`, the default, or `published`, as `save_pretrained` writes them.
        fill_from_base: Copy the tensors that `config_from` has and the checkpoint lacks.
        as_adapter: Write a PEFT run as an adapter folder.
        adapter_name: With `as_adapter`, which adapter, if the run has several.
        lora_alpha: With `as_adapter`, LoRA's alpha, if no adapter config was saved.
        save_embeddings: With `as_adapter`, keep the frozen embeddings too.
        **options: See `WriteOptions`.

    Raises:
        CkptError: And then there is no output.
    """
    settings = output_settings(options)
    if not as_adapter and (adapter_name is not None or lora_alpha is not None or save_embeddings):
        raise UsageError("An option for adapters was given.", UseOption("Add {}.", "as_adapter"))
    with running(zero_to_fp32, hub_options(options)) as job:
        weights = choose_weights(job.open_path(checkpoint), job.log, tag, ZERO)
        label = SHORT_NAMES[settings.dtype or FLOAT32] + ("-adapter" if as_adapter else "")
        target = _default_output(weights, label) if output is None else output_path(output)
        with writing(job, target, options) as out, offering_rescue(weights):
            how = ReadOptions(
                trust_shards=trust_shards, exclude_frozen=exclude_frozen_parameters, adapter_only=as_adapter
            )
            model = without_prefix(without_keys(read_model(weights, how, job.log), exclude, job.log), strip_prefix)
            model = out.with_side_files(model)
            if not as_adapter:
                is_stripped = strip_prefix is not None or model.native is not None
                model = published(model, job.log) if names == "published" else model
                advise(model, out.output, job.log, is_stripped=is_stripped)
                return out.write(
                    named(model, names or "state-dict", out, warn=not names, fill_from_base=fill_from_base)
                )
            model = extract_adapter(model, job.log, adapter_name, keep_embeddings=save_embeddings)
            return out.write(model if settings.is_one_file(target) else as_adapter_folder(model, lora_alpha, job.log))


def _default_output(weights: Weights, label: str) -> Path:
    """Return a path beside the checkpoint, under a name that Trainer's rotation of `checkpoint-*` passes over."""
    home = weights.home or weights.folder
    tag = f"-{home.catalog.real_path(weights.path).name}" if has_other_tags(weights) else ""
    return home.parent.path / f"{label}-{home.name}{tag}"
