"""`ckpt convert`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, get_args

from ckpttools.adapters.from_training import adapter_names
from ckpttools.adapters.verl import refuse_untrained_base
from ckpttools.adapters.within import merged_within
from ckpttools.errors import DamagedError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.jobs.advice import advise, warn_of_adapters_inside
from ckpttools.jobs.job import running
from ckpttools.jobs.naming import Names, named
from ckpttools.jobs.options import WriteOptions, excluded_files, hub_options, output_path, output_settings
from ckpttools.jobs.writing import WriteResult, Writing, writing
from ckpttools.layouts import ReadOptions, Weights
from ckpttools.models.families.publish import warn_of_published_names
from ckpttools.models.gather import config_of
from ckpttools.models.keys import without_keys, without_prefix
from ckpttools.models.model import Model, placeholder_names
from ckpttools.models.parts import all_tensors, with_each_part
from ckpttools.models.quantised.dequantise import for_casting
from ckpttools.models.trainers.native import QkvOrder, RotaryOrder
from ckpttools.models.trainers.publish import published
from ckpttools.runs.open import choose_weights, offering_rescue, read_model
from ckpttools.storage.address import StrPath
from ckpttools.tensors.low_rank import single_threaded_blas

if TYPE_CHECKING:
    from typing_extensions import Unpack


def convert(
    source: StrPath,
    output: StrPath,
    *,
    tag: str | None = None,
    key: str | None = None,
    strip_prefix: str | None = None,
    exclude: Sequence[str] = (),
    trust_shards: bool = False,
    names: Names | None = None,
    fill_from_base: bool = False,
    qkv_order: QkvOrder | None = None,
    rotary_order: RotaryOrder | None = None,
    lora_alpha: float | None = None,
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Write a model in another format, dtype or sharding. Without `dtype` its dtypes stay, and ZeRO gives fp32.

    Args:
        source: A torch or safetensors file, a model folder, a Hub id, a sharded checkpoint or a run folder.
        output: A folder, or one file if it is named like one.
        tag: Which DeepSpeed save to read, in place of the one that `latest` names.
        key: The one entry to read of a torch file or an FSDP checkpoint, such as `state_dict`.
        strip_prefix: A wrapper's prefix, such as `model.`, to take off every key.
        exclude: Shell patterns of keys to leave out.
        trust_shards: Skip the check that all shards are from one save.
        names: `published`, the default for a folder, or `state-dict`, the default for one file.
        fill_from_base: Copy the tensors that `config_from` has and the source lacks.
        qkv_order: `grouped` or `by-rank`, where a Megatron does not record how it fused queries, keys and values.
        rotary_order: `halves` or `pairs`, where a trainer does not record which rows of a head turn together.
        lora_alpha: The alpha of a LoRA inside verl's shards, if verl did not record it.
        **options: See `WriteOptions`.

    Raises:
        CkptError: And then there is no output.
    """
    settings = output_settings(options)
    target = output_path(output)
    how = ReadOptions(key, trust_shards, qkv_order=qkv_order, rotary_order=rotary_order)
    chosen = names or ("state-dict" if settings.is_one_file(target) else "published")
    for order, orders in ((qkv_order, get_args(QkvOrder)), (rotary_order, get_args(RotaryOrder))):
        if order not in (None, *orders):
            raise UsageError(f"{order!r} is not an order.", f"Use {' or '.join(orders)}.")
    with running(convert, hub_options(options)) as job:
        weights = choose_weights(job.open(source), job.log, tag)
        with writing(job, target, options) as out, offering_rescue(weights):
            whole = read_model(weights, how, job.log)
            model = without_prefix(without_keys(whole, exclude, job.log), strip_prefix)
            if empty := placeholder_names(all_tensors(model)):
                message = f"{model.path} holds empty ZeRO-3 placeholders, such as {empty[0]!r}, instead of weights."
                fix = "The weights are in the shards: run `ckpt zero-to-fp32` on the folder that has `latest`."
                raise DamagedError("placeholders", message, fix, model.path)
            refuse_untrained_base(model, excluded_files(options))
            model = _merged(out.with_side_files(model), weights, lora_alpha, out)
            model = published(model, job.log) if chosen == "published" else model
            if settings.dtype:
                model = with_each_part(for_casting(model, whole, job.log), lambda p: for_casting(p, p, job.log))
            if model.origin.shards:
                advise(model, out.output, job.log, is_stripped=strip_prefix is not None or whole.native is not None)
            elif names == "state-dict":
                warn_of_published_names(model, config_of(model), job.log)
            warn_of_adapters_inside(model, job.log)
            with single_threaded_blas() if weights.layout.holds_base_of_adapter else nullcontext():
                return out.write(named(model, chosen, out, warn=False, fill_from_base=fill_from_base))


def _merged(model: Model, weights: Weights, lora_alpha: float | None, out: Writing) -> Model:
    """Merge a LoRA that the layout saves inside its base."""
    if weights.layout.holds_base_of_adapter and adapter_names(model.tensors):
        return merged_within(model, weights.folder, lora_alpha, output_settings(out.options).dtype, out.job.log)
    if lora_alpha is not None:
        message = f"{model.path} holds no LoRA that converting merges."
        raise UsageError(message, UseOption("Leave out {}.", "lora_alpha"))
    return model
