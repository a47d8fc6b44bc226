"""The state dict: the module's keys in order, each filled from the best copy of its values."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.log import Log
from ckpttools.models.model import Role
from ckpttools.tensors.lazy import Shape, TensorMap
from ckpttools.wording import counted, listed


@dataclass(frozen=True)
class StateDict:
    tensors: TensorMap
    roles: dict[str, Role]
    lost: list[str]
    """Names whose values are in no file."""


def assemble(model: ModelStates, masters: TensorMap, gathered_frozen: TensorMap | None, log: Log) -> StateDict:
    """Build the state dict. `gathered_frozen` is None below stage 3, where the module holds every value."""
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
        log.warn(
            f"The model's state_dict() renames or omits {counted(len(unlisted), 'trained parameter')}; "
            f"they are written under their parameter names: {listed(unlisted)}."
        )
    for omission in model.omissions:
        log.warn(omission)
    trained = set(masters.values())
    if masters:
        roles = dict.fromkeys(tensors if model.buffer_names is not None else model.frozen_shapes, Role.FROZEN)
        roles |= {name: Role.TRAINED for name, tensor in tensors.items() if tensor in trained}
    else:
        roles = dict.fromkeys(tensors if model.frozen_shapes else (), Role.TRAINED)
        roles |= dict.fromkeys(model.frozen_shapes, Role.FROZEN)
    roles |= {name: Role.BUFFER for name, tensor in tensors.items() if tensor in buffers}
    return StateDict(tensors, {name: role for name, role in roles.items() if name in tensors}, lost)


def _placeholder_shapes(model: ModelStates, masters: TensorMap) -> set[Shape]:
    """Return the shapes that stand in for a sharded parameter: [0] today, and [1] in early releases."""
    stand_ins = (model.module[name].shape for name, t in masters.items() if name in model.module and t.numel > 1)
    return {(0,)} | ({(1,)} & set(stand_ins))


def _tied_partners(model: ModelStates, known: TensorMap) -> TensorMap:
    """Return the best copy for each name that shares its tensor in the module with a known one.

    `shared_params` is only a second source: it misses some ties, and wrongly joins all parameters without elements.
    """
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
