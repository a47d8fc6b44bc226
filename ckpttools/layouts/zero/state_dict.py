"""The state dict: the module's keys in order, each filled from the best copy of its values."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.tensors.lazy import Shape, TensorMap
from ckpttools.wording import counted, listed


@dataclass(frozen=True)
class StateDict:
    tensors: TensorMap
    frozen: frozenset[str]
    buffers: frozenset[str]
    lost: list[str]
    """Names whose values are in no file."""


def assemble(
    model: ModelStates, masters: TensorMap, gathered_frozen: TensorMap | None, warnings: list[str]
) -> StateDict:
    """`gathered_frozen` is None below stage 3, where the module holds real values for every key."""
    known = {**(gathered_frozen or {}), **masters}
    placeholder_shapes = set() if gathered_frozen is None else _placeholder_shapes(model, masters)
    buffer_names = model.buffer_names or set()
    buffers = {tensor for name, tensor in model.module.items() if name in buffer_names}
    partners = _tied_partners(model, known)
    tensors, lost = {}, []
    for name, saved in model.module.items():
        best = known.get(name) or partners.get(name)
        if best is None and saved.shape in placeholder_shapes and saved not in buffers:
            lost.append(name)
        else:
            tensors[name] = best or saved
    if unlisted := [name for name in masters if name not in tensors]:
        tensors |= {name: masters[name] for name in unlisted}
        warnings.append(
            f"The model's state_dict() renames or omits {counted(len(unlisted), 'trained parameter')}; "
            f"they are written under their parameter names: {listed(unlisted)}."
        )
    if model.left_out:
        warnings.append(f"Left out, as they are not tensors: {listed(model.left_out)}.")
    in_buffers = frozenset(name for name, tensor in tensors.items() if tensor in buffers)
    trained = set(masters.values())
    if masters and model.buffer_names is not None:
        frozen = frozenset(n for n, tensor in tensors.items() if tensor not in trained and n not in in_buffers)
    else:
        frozen = frozenset(name for name in model.frozen_shapes if name in tensors)
    return StateDict(tensors, frozen, in_buffers, lost)


def _placeholder_shapes(model: ModelStates, masters: TensorMap) -> set[Shape]:
    """[0] today, [1] in early releases."""
    stand_ins = (model.module[name].shape for name, t in masters.items() if name in model.module and t.numel > 1)
    return {(0,)} | ({(1,)} & set(stand_ins))


def _tied_partners(model: ModelStates, known: TensorMap) -> TensorMap:
    """Module entries that are one tensor are tied. `shared_params` is only a second source: it misses some ties,
    and wrongly joins all parameters that have no elements."""
    module = model.module
    owners = [name for name in known if name in module]
    claims = Counter(module[name] for name in owners)
    by_copy = {module[name]: known[name] for name in owners if claims[module[name]] == 1}
    partners = {name: by_copy[copy] for name, copy in module.items() if copy in by_copy}
    for alias, owner in mapping_of(model.entries.get("shared_params")).items():
        is_listed = isinstance(owner, str) and alias in module and owner in module and owner in known
        if is_listed and known[owner].numel and module[alias].shape == module[owner].shape:
            partners.setdefault(alias, known[owner])
    return partners
