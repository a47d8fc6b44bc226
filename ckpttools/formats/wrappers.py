"""Recognising the recipes of tensors that are not one dense array: sparse, quantised, distributed and the like."""

from __future__ import annotations

import re
from typing import Any

from ckpttools.formats.tree import Global, Inert, Storage

META = "meta"
_KINDS = {
    "_rebuild_meta_tensor_no_storage": META,
    "_rebuild_nested_tensor": "nested",
    "_rebuild_njt": "nested",
    "_rebuild_qtensor": "quantised",
    "_rebuild_sparse_csr_tensor": "sparse",
    "_rebuild_sparse_tensor": "sparse",
}
_VIEW = "conjugated or negated"
PLAIN_VALUE_KINDS = frozenset({"sparse", "nested", "DTensor", "ShardedTensor", _VIEW})
"""Kinds whose values are those of the dense tensors inside them, so that checking those checks all."""

_TENSOR_CLASS = re.compile(r"torch(\.\w+)*\.(\w*Tensor|Parameter|Variable)")
_MOST_LAYERS = 8


def unreadable_kind(recipe: Inert) -> str | None:
    """Return a word for the kind of tensor that a recipe makes, or None if it makes something else."""
    return _kind(recipe.maker, recipe.args, 0)


def _kind(maker: Any, args: Any, layers: int) -> str | None:
    if not isinstance(maker, Global) or not isinstance(args, tuple) or layers > _MOST_LAYERS:
        return None
    first = args[0] if args else None
    if not maker.module.startswith("torch"):
        return str(maker) if isinstance(first, Storage) else None
    if maker.name in _KINDS:
        return _KINDS[maker.name]
    if maker.name == "_rebuild_wrapper_subclass" and isinstance(first, Global):
        return first.name
    if maker.name.startswith("_rebuild_from_type") and len(args) == 4:
        return _kind(first, args[2], layers + 1) or "subclassed"
    if maker.name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3") and isinstance(first, Storage):
        dtype = args[6] if len(args) > 6 else None
        return dtype.name if isinstance(dtype, Global) else _VIEW
    is_class = _TENSOR_CLASS.fullmatch(str(maker))
    if not (is_class or maker.name.startswith("_rebuild_") or isinstance(first, Storage)):
        return None
    # A parameter, or a copy for another device, of something that is itself no plain array.
    inner = _kind(first.maker, first.args, layers + 1) if isinstance(first, Inert) else None
    return inner or (maker.name if is_class else str(maker))
