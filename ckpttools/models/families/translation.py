"""A model's tensors under transformers' rules, and the exact way back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ckpttools.models.families.family import Family
from ckpttools.models.families.rules import Match, Rule
from ckpttools.models.families.steps import Slots, Step
from ckpttools.tensors.lazy import TensorMap, Tensors
from ckpttools.wording import natural_order


@dataclass
class Group:
    """Tensors that one rule rearranges together, such as a layer's experts. A mere renaming is a group of one."""

    sources: list[list[str]]
    """The old names, for each source of the rule."""
    results: TensorMap = field(default_factory=dict)
    """By new name."""
    result_names: list[list[str]] = field(default_factory=list)
    history: list[tuple[Step, Slots]] = field(default_factory=list)
    """Each step with what it was given."""

    @property
    def old_names(self) -> list[str]:
        return [name for slot in self.sources for name in slot]

    def undo(self, changed: Tensors) -> TensorMap:
        """Return the tensors that give `changed`, under the old names. Raises `ValueError` if the shapes do not fit."""
        slots = [[changed[name] for name in names] for names in self.result_names]
        for step, before in reversed(self.history):
            slots = step.undo(slots, before)
        pairs = zip(self.sources, slots, strict=True)
        return {name: tensor for names, slot in pairs for name, tensor in zip(names, slot, strict=True)}


@dataclass(frozen=True)
class Translation:
    groups: list[Group]
    unfollowed: list[str]
    """The names that a rule matches which ckpt cannot follow. They are in no group."""

    @property
    def tensors(self) -> TensorMap:
        return {name: tensor for group in self.groups for name, tensor in group.results.items()}


def translate(tensors: Tensors, family: Family, direction: Literal["load", "save"]) -> Translation:
    """Apply the rules by which transformers loads files, or saves a new model. The order of the tensors stays."""
    rules = family.rules(direction)
    renamer, converters = Renamer(rules), [r for r in rules if r.moves_data]
    groups: dict[str, Group] = {}
    pending: dict[tuple[Rule, str], tuple[Match, Group]] = {}
    unfollowed = []
    for name in (
        sorted(tensors, key=lambda name: [natural_order(part) for part in name.split(".")]) if rules else tensors
    ):
        renamed = renamer.rename(name) if direction == "load" else name
        rule, match = next(((r, m) for r in converters if renamed and (m := r.match(renamed))), (None, None))
        if rule and match:
            _, group = pending.setdefault((rule, rule.name_for(match, 0)), (match, Group([[] for _ in rule.sources])))
            group.sources[match.source].append(name)
            groups[name] = group
        elif new := renamed if direction == "load" else renamer.rename(name):
            groups[name] = Group([[name]], {new: tensors[name]}, [[new]])
        else:
            unfollowed.append(name)
    for (rule, _), (match, group) in pending.items():
        if not _rearrange(group, rule, match, tensors, family, renamer if direction == "save" else None):
            unfollowed += group.old_names
    skipped = set(unfollowed)
    ordered = {id(groups[name]): groups[name] for name in tensors if name not in skipped}
    return Translation(list(ordered.values()), unfollowed)


def renamed_for_memory(names: Sequence[str], family: Family) -> dict[str, str]:
    """Return what each name becomes under the rules that only rename."""
    renamer = Renamer.for_loading(family)
    return {name: renamer.rename(name) or name for name in sorted(names, key=natural_order)}


class Renamer:
    """Those of some rules that only rename."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = [rule for rule in rules if not rule.moves_data]
        self._active: set[Rule] = set()

    @classmethod
    def for_loading(cls, family: Family) -> Renamer:
        return cls(family.rules("load"))

    def rename(self, name: str) -> str | None:
        """Apply every rule that matches, in order. Returns None if one of them cannot be followed."""
        for rule in self._rules:
            if (match := rule.match(name)) is None:
                continue
            if not rule.is_known:
                return None
            self._active |= {rule} if match.source == 0 else set()
            if not rule.is_group or rule in self._active:
                name = rule.name_for(match, match.source if rule.is_group else 0)
        return name


def _rearrange(
    group: Group, rule: Rule, match: Match, tensors: Tensors, family: Family, renamer: Renamer | None
) -> bool:
    """Fill in the group's results. Returns False if the rule has an unknown step, or does not fit the tensors."""
    patterns = [pattern for pattern, names in zip(rule.sources, group.sources, strict=True) if names]
    if len(patterns) < len(rule.sources):
        return False
    slots = [[tensors[name] for name in names] for names in group.sources]
    for settings in rule.entry["steps"]:
        step = Step(settings, patterns if len(slots) == len(patterns) else rule.targets, rule.targets, family.config)
        if not step.is_known:
            return False
        group.history.append((step, slots))
        try:
            slots = step.apply(slots)
        except (ValueError, IndexError, ZeroDivisionError):
            return False
    if len(slots) != len(rule.targets):
        return False
    for target, slot in enumerate(slots):
        names = [rule.name_for(match, target).replace("*", str(index)) for index in range(len(slot))]
        names = [renamer.rename(name) or name for name in names] if renamer else names
        group.result_names.append(names)
        group.results |= zip(names, slot, strict=True)
    return len(group.results) == sum(map(len, slots))
