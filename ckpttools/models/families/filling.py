"""The tensors that a base has and a model trained from it lacks. transformers drops some on loading."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ckpttools.errors import MismatchError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import EMBEDDING, HEAD, Config, embedding_name
from ckpttools.models.families.family import Family
from ckpttools.models.families.spellings import stated_tie, under_prefix_of
from ckpttools.models.families.translation import translate
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model
from ckpttools.tensors.lazy import TensorMap, Tensors
from ckpttools.tensors.stream import same_bits
from ckpttools.wording import counted, listed


def with_tensors_of_base(model: Model, config: Config, base: Model, log: Log, *, carry: bool) -> Model:
    """Name the base's tensors that the model lacks, or with `carry` add them."""
    family = Family(config)
    in_memory = translate(model.tensors, family, "load").tensors
    own = {*model.tensors, *in_memory}
    stored = under_prefix_of(own, base.tensors, family) if carry else base.tensors
    loaded = translate(stored, family, "load")
    if carry:
        _require_same_model(model, in_memory, base, {**stored, **loaded.tensors})
    own |= _tied_to(own, loaded.tensors, family)
    if not family.has_head and (head := Family(config_of(base)).head):
        own.add(head)  # A classifier does not miss the head that it replaced.
    absent = [group for group in loaded.groups if not own & {*group.results, *group.old_names}]
    lacking = {name: stored[name] for group in absent for name in group.old_names}
    # A base that shares few names is only the source of a config, or was saved under another prefix.
    if not lacking or (2 * len(absent) > len(loaded.groups) and not carry):
        return model
    what = f"{counted(len(lacking), 'tensor')} of {base.path}"
    if not carry:
        fix = UseOption("{} copies them to the output.", "fill_from_base")
        log.warn(f"{model.path} lacks {what}: {listed(lacking, 3)}.", fix, code="base_has_more")
        return model
    log.note(f"Copied {what}, untrained: {listed(lacking, 3)}.")
    model = model.with_origin(files=(*model.origin.files, *base.origin.files))
    return replace(model, tensors={**model.tensors, **lacking})


def _require_same_model(model: Model, in_memory: Tensors, base: Model, known: TensorMap) -> None:
    """Raise unless the base has most of the model's tensors. A copy under another name could win on loading."""
    unknown = [name for name in in_memory if name not in known]
    # Rows may differ, since a training adds tokens and labels.
    matrices = (name for name, tensor in in_memory.items() if name in known and len(tensor.shape) == 2)
    if 2 * len(unknown) > len(in_memory):
        problem = f"has no {listed(unknown, 2)}"
    elif odd := next((name for name in matrices if in_memory[name].shape[1:] != known[name].shape[1:]), None):
        problem = f"has shape {list(known[odd].shape)} for {odd}, not {list(in_memory[odd].shape)}"
    else:
        return
    message = f"{base.path} cannot complete {model.path}: it {problem}."
    fixes = (
        UseOption("Pass {} the model that the training began with.", "config_from"),
        UseOption("Or leave out {}.", "fill_from_base"),
    )
    raise MismatchError("wrong_base", message, fixes, base.path)


def _tied_to(own: Collection[str], base: Tensors, family: Family) -> set[str]:
    """Return the names that repeat a tensor of the model's. The base's copy of one would undo its training."""
    stated, ties = stated_tie(family.config), family.ties
    if not family.is_known and (embedding := embedding_name(base)):
        ties = dict.fromkeys(filter(HEAD.fullmatch, base), embedding) | ties
    tied: set[str] = set()
    for copy, source in ties.items():
        # Older configs leave out a setting that is the family's default.
        is_repeated = stated is None and (copy not in base or source not in base or same_bits(base[copy], base[source]))
        if (stated or is_repeated or EMBEDDING.fullmatch(copy)) and (copy in own or source in own):
            tied |= {copy, source}
    # A torch file shows its other ties by sharing their data.
    shared = {tensor for name, tensor in base.items() if name in own and tensor.numel}
    return tied | {name for name, tensor in base.items() if tensor in shared and stated is not False}
