"""Where one rank's piece of a pickled DTensor or ShardedTensor lies in the whole tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttools.errors import UnsupportedError, damaged
from ckpttools.formats.tree import Global, Inert, SavedTensor
from ckpttools.formats.wrappers import unreadable_kind
from ckpttools.tensors.lazy import LazyTensor, Shape

_LOCAL = "_local_tensor"
_COORDINATE = "_coordinate_on_dim"
_GROUPS = ("_dim_group_names", "_dim_group_infos")


class _CutError(Exception):
    """A tensor is cut in a way that ckpt does not follow. The message names that way."""


@dataclass(frozen=True, slots=True)
class Box:
    """A rectangular part of a tensor."""

    whole: Shape
    corner: Shape
    sizes: Shape


@dataclass(frozen=True, slots=True)
class Piece:
    """What one rank has of a tensor."""

    box: Box
    tensor: LazyTensor | None
    """None if that is nothing."""
    ranks: int = 0
    """How many ranks share the tensor. 0 for a plain one, which does not say."""


def piece_of(value: Any, name: str, path: Path) -> Piece | None:
    """Return the piece that an entry of a state dict holds, or None if it is no tensor."""
    if isinstance(value, SavedTensor):
        return Piece(Box(value.shape, (0,) * len(value.shape), value.shape), value)
    if not isinstance(value, Inert) or (kind := unreadable_kind(value)) is None:
        return None
    with _described(name, path):
        if kind == "ShardedTensor":
            return _of_sharded_tensor(value)
        if kind != "DTensor":
            raise _CutError(f"a {kind} tensor")
        box, local = _box(value), _state(value)[_LOCAL]
        if not isinstance(local, LazyTensor):
            raise _CutError(f"a DTensor around a {unreadable_kind(local)} tensor")
        if local.shape != box.sizes and (local.numel or math.prod(box.sizes)):
            raise _CutError(f"a DTensor whose piece is {list(local.shape)}, where its placements say {list(box.sizes)}")
        return Piece(box, local, math.prod(_mesh_shape(_mesh(value))))


def box_of(dtensor: Inert, name: str, path: Path) -> Box:
    """Return the part that a DTensor's placements give to its rank, whatever piece it holds."""
    with _described(name, path):
        return _box(dtensor)


def is_dtensor(value: Any) -> bool:
    return isinstance(value, Inert) and unreadable_kind(value) == "DTensor"


def set_piece(recipe: Inert, tensor: LazyTensor) -> None:
    """Put other values into a DTensor or a ShardedTensor."""
    if is_dtensor(recipe):
        _state(recipe)[_LOCAL] = tensor
    else:
        _fields(recipe.args[3][0][0])["tensor"] = tensor


def world_mesh(dtensor: Inert, rank: int, world_size: int) -> Inert | None:
    """Return a DTensor's mesh, if that is all the ranks in their order and this rank saved it."""
    mesh = _fields(_state(dtensor)["_spec"])["mesh"]
    fields, shape = _fields(mesh), _mesh_shape(_fields(mesh))
    members = fields.get("_flatten_rank_map", fields.get("_flatten_mesh_list", ()))
    is_world = list(members) == list(range(world_size)) and math.prod(shape) == world_size
    return mesh if is_world and list(fields[_COORDINATE]) == _coordinate(rank, shape) else None


def neighbours(mesh: Inert, rank: int) -> list[list[int]]:
    """Return, for each axis of a world mesh, the ranks that are in one process group with this one."""
    shape, found = _mesh_shape(_fields(mesh)), []
    for axis, own in enumerate(_coordinate(rank, shape)):
        stride = math.prod(shape[axis + 1 :])
        found.append([rank + (index - own) * stride for index in range(shape[axis])])
    return found


def move_mesh(mesh: Inert, rank: int, peers: list[Inert]) -> None:
    """Make a world mesh that of another rank. `peers` are the meshes of a neighbour of it along each axis."""
    fields = _fields(mesh)
    fields[_COORDINATE] = type(fields[_COORDINATE])(_coordinate(rank, _mesh_shape(fields)))
    for key in (key for key in _GROUPS if key in fields):
        fields[key] = [_fields(peer)[key][axis] for axis, peer in enumerate(peers)]
    if "_rank" in fields:
        fields["_rank"] = rank


@contextmanager
def _described(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except _CutError as error:
        message = f"{path} holds {name!r} as {error}, which ckpt cannot join."
        fix = "Load the checkpoint in its training, and save a full state dict."
        raise UnsupportedError("unsupported", message, fix, path) from None
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise damaged(path, f"does not describe how {name!r} is cut ({error!r})") from error


def _fields(value: Any) -> dict[str, Any]:
    """Return an object's attributes, which a class with slots pickles as the second of two dicts."""
    return _attributes(value.state)


def _attributes(state: Any) -> dict[str, Any]:
    state = state[1] if isinstance(state, tuple) else state
    if not isinstance(state, dict):
        raise TypeError("an object has no attributes")
    return state


def _state(dtensor: Inert) -> dict[str, Any]:
    return _attributes(dtensor.args[3])


def _mesh(dtensor: Inert) -> dict[str, Any]:
    return _fields(_fields(_state(dtensor)["_spec"])["mesh"])


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    """Up to torch 2.8 a mesh is a tensor of ranks. Since then it is a layout, whose axes may be nested."""
    if "_layout" not in mesh:
        return _shape(mesh["mesh" if "mesh" in mesh else "_mesh"].shape)
    layout = _fields(mesh["_layout"])
    axes = [_fields(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return _shape(map(_product, axes if isinstance(axes, tuple | list) else [axes]))


def _product(sizes: Any) -> Any:
    return math.prod(map(_product, sizes)) if isinstance(sizes, tuple | list) else sizes


def _shape(sizes: Any) -> Shape:
    shape = tuple(sizes)
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a size is not a whole number")
    return shape


def _coordinate(rank: int, shape: Shape) -> list[int]:
    return [rank // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _box(dtensor: Inert) -> Box:
    whole, mesh = _shape(dtensor.args[2][2]), _mesh(dtensor)
    corner, sizes, mesh_shape = [0] * len(whole), list(whole), _mesh_shape(mesh)
    if mesh[_COORDINATE] is None:  # This rank is outside the mesh.
        return Box(whole, tuple(corner), (0,) * len(whole))
    coordinate = _shape(mesh[_COORDINATE])
    for axis, dim in _cuts(_fields(_state(dtensor)["_spec"]), mesh_shape, len(whole)):
        share = -(-sizes[dim] // mesh_shape[axis])  # As `torch.chunk` cuts, so the last pieces are short or empty.
        start = min(sizes[dim], share * coordinate[axis])
        corner[dim], sizes[dim] = corner[dim] + start, min(share, sizes[dim] - start)
    return Box(whole, tuple(corner), tuple(sizes))


def _cuts(spec: dict[str, Any], mesh_shape: Shape, dims: int) -> list[tuple[int, int]]:
    """Return the mesh axis and the tensor's dimension of each cut, in the order in which they were made."""
    plain: list[tuple[int, int]] = []
    strided: list[tuple[int, int, int]] = []
    for axis, (placement, _) in enumerate(zip(spec["placements"], mesh_shape, strict=True)):
        kind = placement.maker.name if isinstance(placement.maker, Global) else "unknown"
        if kind == "Shard":
            plain.append((axis, _fields(placement)["dim"] % dims))
        elif kind == "_StridedShard":
            strided.append((axis, _fields(placement)["dim"] % dims, _fields(placement)["split_factor"]))
        elif kind != "Replicate":
            raise _CutError(f"a DTensor with the placement {kind}")
    if not strided and any(list(entry.args[1]) != sorted(entry.args[1]) for entry in spec.get("shard_order") or ()):
        raise _CutError("a DTensor with a shard_order of its own")
    # FSDP on top of tensor parallelism cuts second although its axis comes first, and `_StridedShard` says so.
    for axis, dim, factor in reversed(strided):
        same_dim = [other for other, its_dim in plain if its_dim == dim]
        if math.prod(mesh_shape[other] for other in same_dim) != factor or min(same_dim, default=axis) < axis:
            raise _CutError(f"a DTensor with a _StridedShard of split_factor {factor}, whose piece is scattered")
        plain.append((axis, dim))
    return plain


def _of_sharded_tensor(recipe: Inert) -> Piece:
    shards, metadata, *_ = recipe.args[3]
    whole, ranks = _shape(_fields(metadata)["size"]), len(_fields(metadata)["shards_metadata"])
    if len(shards) > 1:
        raise _CutError("a ShardedTensor with several pieces on one rank")
    if not shards:
        return Piece(Box(whole, (0,) * len(whole), (0,) * len(whole)), None, ranks)
    local, place = _fields(shards[0])["tensor"], _fields(_fields(shards[0])["metadata"])
    if not isinstance(local, LazyTensor):
        raise _CutError("a ShardedTensor around something that is no plain array")
    return Piece(Box(whole, _shape(place["shard_offsets"]), local.shape), local, ranks)
