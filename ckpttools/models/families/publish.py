"""From the names that transformers 5 has in memory, which trainers save, to those that models are published with."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import Config
from ckpttools.models.families.family import Family
from ckpttools.models.families.translation import translate
from ckpttools.models.model import Model, Origin
from ckpttools.models.quantised.signs import is_quantised
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import TensorMap, Tensors
from ckpttools.tensors.strided import zeros
from ckpttools.wording import listed

_ONLY_FIVE = "Programs other than transformers 5 may load those as random weights."


def with_published_names(model: Model, config: Config, base: Model | None, log: Log) -> Model:
    """Rename and rearrange the tensors as `save_pretrained` would. `base` shows how its own files have them."""
    tensors = _published(model, family := Family(config), base, log)
    if (
        base is None
        and (tensors or model.origin.shards)
        and (level := _dropped_level(tensors or model.tensors, family))
    ):
        log.note(
            f"As save_pretrained does, the names lack a level `{level}` that transformers 4 needs.",
            UseOption("{} takes the names from the base's files.", "config_from", "BASE"),
        )
    if tensors is None:
        return model
    log.note(f"The tensors take their published names, {_example(model.tensors, tensors)}.", code="renamed")
    by_tensor = {model.tensors[name]: role for name, role in model.roles.items() if name in model.tensors}
    return replace(model, tensors=tensors, roles={name: by_tensor[t] for name, t in tensors.items() if t in by_tensor})


def model_of_names(names: Iterable[str], config: Config, path: Path) -> Model:
    """Return a stand-in for a base whose weights are not at hand, with those names that loading only changes."""
    nothing = zeros(FLOAT32, 0)
    groups = translate(dict.fromkeys(names, nothing), Family(config), "load").groups
    return Model({group.old_names[0]: nothing for group in groups if not group.history}, Origin("model", path, ()))


def warn_of_memory_names(model: Model, config: Config, log: Log) -> None:
    if (tensors := _published(model, Family(config), None, log)) is not None:
        message = f"The state dict's names are not the published ones, {_example(model.tensors, tensors)}. {_ONLY_FIVE}"
        log.warn(message, UseOption("{} writes the published ones.", "names", "published"), code="memory_names")


def warn_of_published_names(model: Model, config: Config, log: Log) -> None:
    """Say so if a model's own names, which are kept, are not those of transformers 5's state dict."""
    if not (model.is_adapter or is_quantised(model.tensors, config)):
        loaded = translate(model.tensors, Family(config), "load")
        if model.tensors.keys() - {*loaded.tensors, *loaded.unfollowed}:
            example = _example(model.tensors, loaded.tensors)
            log.warn(
                f"The source has the published names, and they stay. transformers 5 has others in memory, {example}.",
                "Load it with `from_pretrained`, not with `load_state_dict`.",
            )


def _published(model: Model, family: Family, base: Model | None, log: Log) -> TensorMap | None:
    """Return the tensors as they are published, or None if they are so already or must stay as they are."""
    own = model.tensors
    if model.is_adapter or is_quantised(own, family.config):
        return None
    saved = translate(own, family, "save")
    tensors = saved.tensors | {name: own[name] for name in saved.unfollowed}
    back = translate(tensors, family, "load")
    lost = own.keys() - {*back.tensors, *saved.unfollowed} if not back.unfollowed else set()
    # Loading changes names that are published already. It also misfires on a few, where transformers keeps the old.
    if len(lost) > len(own.keys() - tensors.keys()):
        return None
    if one_way := sorted(lost - tensors.keys()):
        log.warn(f"transformers could not load {listed(one_way, 3)} under a published name, so all names stay.")
        return None
    if saved.unfollowed:
        message = f"transformers rearranges {listed(saved.unfollowed, 3)} on saving, in a way that ckpt cannot follow."
        log.warn(f"{message} The names stay. {_ONLY_FIVE}", "Load the output and save it with transformers.")
        return None
    tensors = tensors if base is None else _as_in(base.tensors, own, family)
    # Where rules move data under unchanged names, a model folder has been through them, and custom code has none.
    is_settled = (model.origin.home is not None and not model.origin.shards) or "auto_map" in family.config
    is_same = tensors.keys() == own.keys() and (is_settled or all(tensors[name] is own[name] for name in own))
    return None if is_same else tensors


def _as_in(base: Tensors, own: Tensors, family: Family) -> TensorMap:
    """Undo what loading the base did. Tensors that it does not have go by the rules for a new model."""
    tensors: TensorMap = {}
    rest = dict(own)
    for group in translate(base, family, "load").groups:
        if group.results.keys() <= rest.keys():
            with suppress(ValueError, IndexError):  # The base has other sizes, and so is no guide here.
                tensors |= group.undo(rest)
                for name in group.results:
                    del rest[name]
    return tensors | translate(rest, family, "save").tensors


def _dropped_level(tensors: Tensors, family: Family) -> str | None:
    """Return the module that transformers 5 took out of CLIP's and SigLIP's towers, if the names need it."""
    for level in ("vision_model", "text_model"):
        is_dropped = any(rule.sources[0].startswith(f"^{level}\\.") for rule in family.rules("load"))
        if is_dropped and not any(f"{level}." in name for name in tensors):
            return level
    return None


def _example(old: Tensors, new: Tensors) -> str:
    gone = next((name for name in old if name not in new), None)
    if gone is None:
        return f"with {next(name for name in old if old[name] is not new.get(name))} rearranged"
    arrived = [name for name in new if name not in old]
    same = next((name for name in arrived if new[name] is old[gone]), None)
    return f"such as {same or _nearest(gone, arrived)} for {gone}"


def _nearest(name: str, others: list[str]) -> str:
    parts = set(name.split("."))
    return max(others, key=lambda other: len(parts & set(other.split("."))))
