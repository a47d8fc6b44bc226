"""`ckpt merge-lora`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.apply import Merge
from ckpttools.adapters.diffusion.read import read_diffusion_lora
from ckpttools.adapters.draft import MergeRules
from ckpttools.adapters.open import AdapterSource, find_adapter, named_base, read_adapter
from ckpttools.adapters.outside import with_outside_weights, with_training_config, with_unknown_settings_named
from ckpttools.adapters.quantised_base import plain_base, with_untouched_codes
from ckpttools.adapters.verl import ADAPTER_FOLDER, base_within
from ckpttools.errors import MismatchError, OutputError, UnsupportedError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.jobs.job import Job, running
from ckpttools.jobs.merge_diffusion import are_diffusion_loras, merge_diffusion_loras
from ckpttools.jobs.merged_card import carded
from ckpttools.jobs.options import (
    WriteOptions,
    excluded_files,
    folder_output,
    hub_options,
    output_path,
    output_settings,
)
from ckpttools.jobs.writing import WriteResult, Writing, writing
from ckpttools.layouts import MODEL_FILES, ReadOptions, adapter_files_to_fetch, entry_file
from ckpttools.live.loading import settings_known_to_peft
from ckpttools.live.merge import LiveMerge
from ckpttools.models.card import without_own_card
from ckpttools.models.families.publish import with_published_names
from ckpttools.models.model import Model
from ckpttools.models.quantised.qlora import QLoRA
from ckpttools.models.side_files import ADAPTER_CONFIG, CONFIG
from ckpttools.runs.open import read_model
from ckpttools.storage.address import StrPath, path_of
from ckpttools.storage.stores.hub import hub_address
from ckpttools.tensors.low_rank import single_threaded_blas
from ckpttools.wording import counted, listed

if TYPE_CHECKING:
    from typing_extensions import Unpack


def merge_lora(
    adapter: StrPath | Sequence[StrPath],
    base: StrPath | None = None,
    output: StrPath | None = None,
    *,
    weight: float | Sequence[float] = (),
    tokenizer: StrPath | None = None,
    tag: str | None = None,
    adapter_name: str | Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    lora_alpha: float | None = None,
    require_trained_rows: bool = False,
    base_is_residual: bool = False,
    trust_base: bool = False,
    qlora: str | None = None,
    qlora_skip: Sequence[str] = (),
    use_peft: bool = False,
    verify: bool = False,
    announce: Callable[[str], None] | None = None,
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Merge adapters into their base, as a model folder that `from_pretrained` loads without PEFT.

    Args:
        adapter: A folder, a Hub id, a sharded training checkpoint, a run folder, or the file of a diffusion LoRA.
            The updates of several are added.
        base: A folder or Hub id. By default the model that the first adapter's config names.
        output: A folder. By default `merged-NAME` beside the adapter, or here if that is on the Hub.
        weight: One factor for each adapter's updates. By default 1.
        tokenizer: The training's tokenizer, if it is not beside the adapter.
        tag: Which DeepSpeed save to read the adapter from.
        adapter_name: Which adapter, if the run has several. Give one for each `adapter`, or several for one run.
        exclude: Shell patterns of keys to leave out of the adapter or checkpoint, such as a second PEFT model's.
        lora_alpha: LoRA's alpha, if no adapter config was saved.
        require_trained_rows: Refuse if the rows of some token were not saved, instead of giving it the mean row.
        base_is_residual: The base is already the one that PiSSA, LoftQ and the like left.
        trust_base: Merge although the adapter's frozen embedding is not the base's.
        qlora: Merge into the 4-bit weights that bitsandbytes made of this base: `nf4` or `fp4`, with `-double` added
            for double quantisation.
        qlora_skip: With `qlora`, the training's `llm_int8_skip_modules`.
        use_peft: Let PEFT merge, with the whole model in memory.
        verify: Compare logits with the live adapter's before the output appears. This loads the whole model.
        announce: Told before a step that loads the whole model.
        **options: See `WriteOptions`. A `config_from` that names the adapter adopts the config.json beside it.

    Raises:
        CkptError: And then there is no output.
    """
    settings = output_settings(options)
    loading = QLoRA.of(qlora, qlora_skip)
    choices = _choices(adapter, adapter_name, weight)
    is_sum = len(choices) > 1 or choices[0].weight != 1
    if is_sum and (verify or use_peft):
        fix = UseOption("Leave out {}, or use it with each adapter alone.", "verify" if verify else "use_peft")
        raise UsageError("PEFT is run only with one adapter at weight 1.", fix)
    with running(merge_lora, hub_options(options)) as job, ExitStack() as stack:
        log = job.log
        sources = [
            find_adapter(job.open(c.address, partial(adapter_files_to_fetch, adapter_name=c.name)), log, tag, c.name)
            for c in choices
        ]
        is_diffusion = are_diffusion_loras(sources)
        default = _default_output(choices, sources, job, by_file=is_diffusion)
        if any(hub_address(choice.address, job.disk) for choice in choices):
            job = replace(job, hub=replace(job.hub, revision=None))  # A revision belongs to one repository.
        target = folder_output(default if output is None else output_path(output))
        out = stack.enter_context(writing(job, target, options))
        if ADAPTER_CONFIG in (out.output.folder or ()):
            message = f"{target} holds an adapter, and transformers would apply it to the merged model again."
            raise OutputError("output_exists", message, UseOption("Choose another {}.", "output"), target)
        if is_diffusion:
            reading = partial(read_diffusion_lora, exclude=exclude, base_is_residual=base_is_residual)
            loras = [reading(source, log, lora_alpha=lora_alpha) for source in sources]
            for_peft = {"tokenizer": tokenizer, "adapter_name": adapter_name, "use_peft": use_peft, "verify": verify}
            weights = [choice.weight for choice in choices]
            return merge_diffusion_loras(loras, weights, base, out, for_peft | {"qlora": qlora})
        read = partial(
            read_adapter,
            exclude=exclude,
            exclude_files=excluded_files(options),
            lora_alpha=lora_alpha,
            borrowed=out.borrowed_files,
        )
        opened = [read(source, target, log) for source in sources]
        for each in opened:
            each.config.require_mergeable(base_is_residual=base_is_residual)
            if is_sum and (kind := each.config.variant_without_stream):
                message = f"{each.model.path} is {kind}, which only PEFT can merge, so it cannot be summed or weighted."
                raise UnsupportedError("unsummable", message, "Merge it alone, with no weight.", each.model.path)
        unstreamed = opened[0].config.variant_without_stream
        through_peft = bool(use_peft or unstreamed)
        saved = None if base else _saved_base(sources[0], out)
        stored = saved or _open_base(base or _common_base(opened, job), opened, out)
        plain = plain_base(stored, opened, loading, log, is_residual=base_is_residual)
        model = plain.model
        if (verify or through_peft) and (model.origin.home is None or model.origin.shards):
            message = f"transformers must load the base for this, and {model.path} is not a model folder."
            raise UsageError(message, UseOption("Make one with `ckpt convert`, and pass that as {}.", "base"))

        rules = MergeRules(base_is_residual, trust_base, require_trained_rows)
        files = None if tokenizer is None else out.tokenizer(tokenizer)
        for index, each in enumerate(opened):
            opened[index], model = _settled(each, model, out, through_peft=through_peft)
        merges = [
            Merge(each, model, files, replace(rules, weight=choice.weight), settings.dtype, log)
            for each, choice in zip(opened, choices, strict=True)
        ]
        *others, merge = Merge.in_order(merges)
        live = LiveMerge(merge.draft, model.side_files.json(CONFIG), out.output, merge.dtype, announce)
        live.read_base_as(stored, plain)
        with single_threaded_blas():
            merge.outline() if through_peft else merge.plan(others, measure_rounding=not out.output.dry_run)
        if through_peft:
            live.explain_merge(f"{unstreamed} has no streaming merge" if unstreamed else "PEFT's merge was asked for")
        if is_checked := (verify or through_peft) and not out.output.dry_run:
            live.measure(merge.rows, is_announced=through_peft)
            if through_peft:
                live.merge(merge.rows, stack)
        with single_threaded_blas():
            merged = with_untouched_codes(merge.model(), stored, plain, log)
            merged = carded(merged, stored, opened[0], out)
            return out.write(merged, live.compare if is_checked else None)


class _Choice(NamedTuple):
    address: StrPath
    name: str | None
    weight: float


def _choices(
    adapter: StrPath | Sequence[StrPath], name: str | Sequence[str] | None, weight: float | Sequence[float]
) -> list[_Choice]:
    """Pair each adapter with its name and its weight."""
    addresses = [adapter] if isinstance(adapter, str | os.PathLike) else list(adapter)
    names: list[str | None] = [name] if isinstance(name, str) else [*name] if name else [None]
    weights = list(weight) if isinstance(weight, Sequence) else [weight]
    addresses *= len(names) if len(addresses) == 1 else 1
    names *= len(addresses) if len(names) == 1 else 1
    for option, given in (("adapter_name", names), ("weight", weights or addresses)):
        if len(given) != len(addresses) or not addresses:
            message = (
                f"There are {counted(len(given), option.replace('_', ' '))} for {counted(len(addresses), 'adapter')}."
            )
            raise UsageError(message, UseOption("Give {} once for each, in their order.", option))
    if not all(map(math.isfinite, weights)):
        raise UsageError(f"The weights {weights} are not all finite.", UseOption("Give {} a number.", "weight"))
    return [_Choice(*choice) for choice in zip(addresses, names, weights or [1.0] * len(names), strict=True)]


def _default_output(choices: Sequence[_Choice], sources: Sequence[AdapterSource], job: Job, *, by_file: bool) -> Path:
    """Return `merged-A+B` beside the first adapter, or in the current folder if that is on the Hub."""

    def local_name(address: StrPath, source: AdapterSource) -> Path:
        file = source.weights.files[0]
        is_named = by_file and path_of(address).name == file.name
        is_inner = source.folder.path.parent == source.weights.path
        folder = source.weights.folder if is_inner else source.folder
        return file.with_suffix("") if is_named else folder.parent.path / folder.name

    paths = [
        Path(on_hub.repo.rpartition("/")[2])
        if (on_hub := hub_address(choice.address, job.disk))
        else local_name(choice.address, source)
        for choice, source in zip(choices, sources, strict=True)
    ]
    return paths[0].parent / f"merged-{'+'.join(path.name for path in paths)}"


def _saved_base(source: AdapterSource, out: Writing) -> Model | None:
    """Return the base that was saved with the adapter: in the same shards, or in the folder around verl's."""
    log, around = out.job.log, source.folder.parent
    if source.weights.layout.holds_base_of_adapter:
        if (base := base_within(read_model(source.weights, ReadOptions(), log))) is None:
            return None
        base = out.with_side_files(without_own_card(base, log))
        base = replace(base, side_files=base.side_files.without(ADAPTER_CONFIG))
        return with_published_names(base, base.side_files.json(CONFIG), None, log)
    if source.folder.name != ADAPTER_FOLDER or not entry_file(around.file_names, MODEL_FILES):
        return None
    log.note(f"The base is the model around the adapter, {around.path}.")
    return out.whole_model(around.path, is_base=True)


def _common_base(adapters: Sequence[Adapter], job: Job) -> StrPath:
    base, log = named_base(adapters[0], job.hub.revision, job.log), job.log
    first, *rest = (adapter.config.fields.get("base_model_name_or_path") for adapter in adapters)
    for adapter, named in zip(adapters[1:], rest, strict=True):
        if named and named != first:
            message = f"{adapter.config.path} names {named} as its base, and is merged into {base}."
            log.warn(message, UseOption("If that is right, pass it as {}.", "base"))
    return base


def _open_base(base: StrPath, adapters: Sequence[Adapter], out: Writing) -> Model:
    borrowed = out.borrowed_files
    configs = (adapter.model.side_files.json(CONFIG) for adapter in adapters)
    is_adapters = borrowed is not None and CONFIG in borrowed and borrowed.json(CONFIG) in configs
    model = out.whole_model(base, may_override_config=is_adapters, is_base=True)
    if model.parts and not model.tensors:
        message = f"{model.path} is made of {listed(model.parts)}, and a PEFT adapter belongs to one model."
        raise MismatchError("wrong_base", message, UseOption("Pass that one's folder as {}.", "base"), model.path)
    return model


def _settled(adapter: Adapter, model: Model, out: Writing, *, through_peft: bool) -> tuple[Adapter, Model]:
    """Settle what the training left outside the adapter's file."""
    log, borrowed = out.job.log, out.borrowed_files
    adapter, model = with_training_config(adapter, model, borrowed, log)
    if not (through_peft and out.output.dry_run):
        known = settings_known_to_peft(adapter.config.peft_type) if through_peft else set()
        adapter = with_unknown_settings_named(adapter, known, log)
    return with_outside_weights(adapter, model, log), model
