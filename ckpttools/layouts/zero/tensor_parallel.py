"""Tensor parallelism: each rank is a ZeRO checkpoint of its slices, and AutoTP records where they belong."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckpttools.errors import MismatchError, UnsupportedError, damaged
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.zero.consolidate import Reading, consolidate
from ckpttools.layouts.zero.files import TagFiles
from ckpttools.layouts.zero.state_dict import StateDict
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.models.model import Role
from ckpttools.tensors.dtypes import FLOAT32, Array
from ckpttools.tensors.lazy import LazyTensor, Shape, TensorMap, Window, Workspace, read_float32
from ckpttools.tensors.mosaic import Tile, from_tiles
from ckpttools.tensors.stream import peek
from ckpttools.tensors.strided import Strided, boxes, contiguous_strides
from ckpttools.wording import listed

_MAP_VERSION = 1
_SAMPLE_ELEMENTS = 4096


class _Unscaled(LazyTensor):
    """A row-parallel layer keeps its bias divided by the number of ranks."""

    __slots__ = ("_base", "_scale")

    def __init__(self, base: LazyTensor, scale: float) -> None:
        super().__init__(FLOAT32, base.shape)
        self._base = base
        self._scale = np.float32(scale)

    def inputs(self) -> Sequence[LazyTensor]:
        return (self._base,)

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        read_float32(self._base, start, out, workspace)
        out /= self._scale


def _recorded_splits(files: TagFiles, model: ModelStates) -> dict[str, Any]:
    """Return each parameter's entry in AutoTP's map, by name."""
    recorded = mapping_of(mapping_of(model.entries.get("universal_checkpoint_info")).get("affine_map"))
    if recorded.get("version") != _MAP_VERSION:
        raise unrecorded_split(
            files, f"{model.path.name} has no universal_checkpoint_info.affine_map of version {_MAP_VERSION}"
        )
    # Its keys are regular expressions that each match one name.
    patterns = mapping_of(recorded.get("params")).items()
    return {re.sub(r"\\(.)", r"\1", str(pattern).removeprefix("^").removesuffix("$")): e for pattern, e in patterns}


def merge_slices(files: TagFiles, models: Sequence[ModelStates], reading: Reading) -> StateDict:
    splits = _recorded_splits(files, models[0])
    ranks = [consolidate(files.of_mp_rank(rank), model, reading) for rank, model in enumerate(models)]
    first = ranks[0]
    for model, rank in zip(models, ranks, strict=True):
        if rank.tensors.keys() != first.tensors.keys():
            message = f"{model.path} lists other parameters than {models[0].path.name}."
            raise MismatchError("stale_shard", message, "Copy the right file into place.", model.path)
    merged: dict[LazyTensor, LazyTensor] = {}
    drifted: list[str] = []
    for name, tensor in first.tensors.items():
        if name in splits and tensor not in merged:
            try:
                merged[tensor] = whole_from_slices(name, splits[name], [rank.tensors[name] for rank in ranks], drifted)
            except (KeyError, TypeError, ValueError, IndexError, ArithmeticError) as error:
                raise damaged(models[0].path, f"records a split of {name!r} that does not add up ({error})") from error
    unmapped = [name for name, tensor in first.tensors.items() if tensor not in merged and tensor.numel]
    unknown = [
        n
        for n in unmapped
        if first.roles.get(n) is not Role.BUFFER or not all(_alike(r.tensors[n], first.tensors[n]) for r in ranks)
    ]
    if unknown:
        raise unrecorded_split(files, f"its affine_map has no entry for {listed(unknown, 3)}")
    if drifted:
        reading.log.warn(f"The ranks' copies of {listed(dict.fromkeys(drifted))} differ; the first is used.")
    tensors: TensorMap = {name: merged.get(tensor, tensor) for name, tensor in first.tensors.items()}
    return replace(first, tensors=tensors)


def whole_from_slices(name: str, split: Any, slices: Sequence[LazyTensor], drifted: list[str]) -> LazyTensor:
    shape = tuple(split["logical_shape"])
    tiles: dict[tuple[Shape, Shape], LazyTensor] = {}
    for rank, held in enumerate(slices):
        if held.shape != tuple(split["ranks"][rank]["shard_shape"]):
            raise ValueError(f"rank {rank} holds a slice of shape {list(held.shape)}")
        for piece in split["ranks"][rank]["pieces"]:
            values: LazyTensor = Strided(held, piece["dest"][0], piece["shape"], piece["dest"][1])
            values = values if piece.get("scale", 1) == 1 else _Unscaled(values, piece["scale"])
            for corner, tile in _tiles(values, piece["source"][0], tuple(piece["source"][1]), shape):
                if not _alike(tiles.setdefault((corner, tile.shape), tile), tile):
                    drifted.append(name)
    dtype = next(iter(tiles.values()), slices[0]).dtype
    return from_tiles(dtype, shape, [(corner, tile) for (corner, _), tile in tiles.items()])


def _tiles(values: LazyTensor, offset: int, strides: Shape, shape: Shape) -> Iterator[Tile]:
    """Cut a strided piece of the whole tensor into boxes."""
    if not values.numel:
        return
    if strides == contiguous_strides(shape):
        yield tuple(map(int, np.unravel_index(offset, shape))), values
    elif all(
        size == 1 or s == c for size, s, c in zip(values.shape, strides, contiguous_strides(values.shape), strict=True)
    ):
        done = 0
        for corner, sizes in boxes(shape, offset, values.numel):
            yield corner, (tile := Window(values, done, sizes))
            done += tile.numel
    else:
        for index in range(values.shape[0]):
            part = Window(values, index * (values.numel // values.shape[0]), values.shape[1:])
            yield from _tiles(part, offset + index * strides[0], strides[1:], shape)


def _alike(first: LazyTensor, second: LazyTensor) -> bool:
    count = min(first.numel, _SAMPLE_ELEMENTS)
    is_comparable = first.shape == second.shape
    return first is second or (is_comparable and peek(first, 0, count).tobytes() == peek(second, 0, count).tobytes())


def unrecorded_split(files: TagFiles, missing: str) -> UnsupportedError:
    return UnsupportedError(
        "unsupported",
        f"{files.path} is a tensor-parallel checkpoint that does not record how each tensor was split: {missing}.",
        "Merge it with the training framework's own converter, which knows the model, such as Megatron's.",
        files.path,
    )
