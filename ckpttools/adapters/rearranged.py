"""Showing the merge those tensors of the base that transformers fuses, splits or turns as it loads them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ckpttools.adapters.adapter import Contents
from ckpttools.adapters.draft import Draft
from ckpttools.adapters.names import BaseNames
from ckpttools.errors import UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.models.families.translation import translate


@contextmanager
def as_in_memory(contents: Contents, draft: Draft) -> Iterator[None]:
    """Inside this block the draft has what the adapter changes as it was in training, and after it as the files do."""
    config, before = draft.adapter.config, list(draft.tensors)
    wanted = [*contents.copies]
    for module in dict.fromkeys(update.module for update in contents.updates):
        wanted += [f"{module}.{last}" for last in ("weight", "bias", *config.parameters_of(module))]
    if not wanted:
        yield
        return
    loaded = translate(draft.tensors, draft.family, "load")
    in_memory = BaseNames(loaded.tensors, draft.family, as_they_are=loaded.tensors)
    touched = {in_memory.find(name) for name in wanted if config.is_from_memory or name not in draft.tensors}
    if config.is_from_memory and (unfollowed := set(map(draft.names.find, wanted)) & set(loaded.unfollowed)):
        message = f"transformers rearranges {min(map(str, unfollowed))} on loading, in a way that ckpt cannot follow."
        raise UnsupportedError("needs_peft", message, UseOption("Add {}.", "use_peft"), draft.base_path)
    groups = [group for group in loaded.groups if group.history and touched & group.results.keys()]
    shown = {name: tensor for group in groups for name, tensor in group.results.items()}
    hidden = {name: draft.tensors.pop(name) for group in groups for name in group.old_names}
    draft.tensors |= shown
    if groups:
        draft.index_names(as_they_are=shown)
    yield
    changed = {name: draft.tensors.pop(name) for name in shown}
    for group in groups:
        is_unchanged = all(changed[name] is tensor for name, tensor in group.results.items())
        draft.tensors |= {name: hidden[name] for name in group.old_names} if is_unchanged else group.undo(changed)
    draft.tensors = {name: draft.tensors[name] for name in before}
    if groups:
        draft.index_names()
