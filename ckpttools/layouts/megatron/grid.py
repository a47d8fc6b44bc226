"""The files of Megatron's ranks, placed by slice, stage and expert rank, and joined into one state dict."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, product, takewhile
from pathlib import Path
from typing import Any

from ckpttools.errors import MismatchError, NotFoundError, UnsupportedError, damaged
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.flatten import flatten
from ckpttools.formats.tree import attributes_of, mapping_of
from ckpttools.layouts.zero.ranks import require_one_save
from ckpttools.log import Log
from ckpttools.models.trainers.megatron_arguments import tensor_ranks
from ckpttools.models.trainers.names import is_no_weight
from ckpttools.models.trainers.slices import Slices, slices_by_shapes
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.axes import reshaped, unstacked
from ckpttools.tensors.lazy import LazyTensor, TensorMap, Tensors
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.matrices import transposed
from ckpttools.wording import listed

RANK_FOLDER = re.compile(r"mp_rank_\d{1,4}(_\d{1,4}){0,2}")
MODEL_FILES = ("model_optim_rng.pt", "model_rng.pt")

_LAYER = re.compile(r"(?<![^.])((?:decoder|encoder|transformer)\.layers\.)(\d+)(?=\.)")
_EXPERT = re.compile(r"(?P<holder>.*\.experts\.)local_experts\.(?P<index>\d+)\.(?P<module>\w+)\.(?P<kind>\w+)")
_GROUPED_EXPERT = re.compile(r"(?P<holder>.*\.experts\.)(?P<module>linear_fc[12])\.(?P<kind>weight|bias)(?P<index>\d+)")
_ALL_EXPERTS = re.compile(r"(?P<holder>.*\.experts\.)weight(?P<number>[12])")
_GATHER = "Gather every node's files, or use an earlier checkpoint."

Place = tuple[int, int, int]
"""Slice, stage and expert rank."""


@dataclass(frozen=True)
class RankFile:
    path: Path
    chunks: list[TensorMap]
    """One for each virtual stage."""
    facts: dict[str, object]


@dataclass(frozen=True)
class Grid:
    files: dict[Place, RankFile]
    args: dict[str, Any]
    version: object
    step: int | None
    slices: int
    stages: int
    expert_ranks: int
    expert_slices: int

    def joined(self, log: Log, *, qkv_by_rank: bool, compare_copies: bool) -> TensorMap:
        """Return the whole model, with layers and experts numbered through."""
        dense: list[TensorMap] = [{} for _ in range(self.slices)]
        experts: list[TensorMap] = [{} for _ in range(self.expert_slices)]
        first_layer = 0
        for chunk, stage in product(range(len(self.files[min(self.files)].chunks)), range(self.stages)):
            layers = 0
            for (part, _, rank), file in sorted(item for item in self.files.items() if item[0][1] == stage):
                tensors = file.chunks[chunk]
                layers = max([layers, *(int(match[2]) + 1 for match in map(_LAYER.search, tensors) if match)])
                for name, tensor, is_expert in self._renumbered(tensors, first_layer, rank):
                    (experts[part % self.expert_slices] if is_expert else dense[part]).setdefault(name, tensor)
            first_layer += layers
        paths = [
            next(file.path for place, file in self.files.items() if place[0] == part) for part in range(self.slices)
        ]
        whole = Slices(dense, paths).joined(log, qkv_by_rank=qkv_by_rank, compare_copies=compare_copies)
        expert_paths = (paths * self.expert_slices)[: self.expert_slices]
        return whole | Slices(experts, expert_paths).joined(log, compare_copies=compare_copies)

    def _renumbered(self, tensors: Tensors, first_layer: int, rank: int) -> Iterator[tuple[str, LazyTensor, bool]]:
        each = (self.args.get("num_experts") or 0) // self.expert_ranks
        for own_name, tensor in tensors.items():
            name = _LAYER.sub(lambda match: f"{match[1]}{int(match[2]) + first_layer}", own_name, count=1)
            if match := _EXPERT.fullmatch(name) or _GROUPED_EXPERT.fullmatch(name):
                number = rank * each + int(match["index"])
                yield f"{match['holder']}experts.{number}.{match['module']}.{match['kind']}", tensor, True
            elif each and (match := _ALL_EXPERTS.fullmatch(name)):
                # One buffer holds the rank's experts, each as [in, out].
                width = self.args["hidden_size"]
                inner = tensor.numel // each // width
                stack = reshaped(tensor, (each, width, inner) if match["number"] == "1" else (each, inner, width))
                for number, matrix in enumerate(unstacked(stack, 0), rank * each):
                    yield (
                        f"{match['holder']}experts.{number}.linear_fc{match['number']}.weight",
                        transposed(matrix),
                        True,
                    )
            else:
                yield name, tensor, False


def read_grid(folder: Folder, paths: Sequence[Path], log: Log) -> Grid:
    """Read every rank's metadata. Raises unless the files are all there, and from one save."""
    first = mapping_of(read_torch_file(folder.catalog.file(paths[0])).tree)
    args = attributes_of(first.get("args"))
    files = read_each(paths, lambda path: _read_rank(folder, path, log))
    require_one_save({file.path: file.facts for file in files})
    numbers = [[int(number) for number in path.parent.name.split("_")[2:]] for path in paths]
    slices = tensor_ranks(args) if args else max(slices_by_shapes(files[0].chunks[0]), *(row[0] + 1 for row in numbers))
    stages, expert_ranks = args.get("pipeline_model_parallel_size") or 1, args.get("expert_model_parallel_size") or 1
    if not args and any(row[1:] for row in numbers):
        if any(".experts." in name for file in files for name in file.chunks[0]):
            message = f"{folder.path} has no arguments, so nothing tells its stages from its expert ranks."
            raise UnsupportedError("unsupported", message, "Save it again in the torch_dist format.", folder.path)
        stages = max(row[1] + 1 for row in numbers if row[1:])

    def name_of(place: Place) -> str:
        part, stage, rank = place
        return f"mp_rank_{part:02d}" + f"_{stage:03d}" * (stages > 1) + f"_{rank:03d}" * (expert_ranks > 1)

    by_name = {file.path.parent.name: file for file in files}
    places = list(product(range(slices), range(stages), range(expert_ranks)))
    placed = {place: by_name.pop(name_of(place)) for place in places if name_of(place) in by_name}
    if by_name:
        message = f"{folder.path} holds {listed(by_name)}, which a save of {slices} slices and {stages} stages has not."
        raise MismatchError(
            "stale_shard", message, "Move the files of the other save away.", folder.path / min(by_name)
        )
    expert_slices = args.get("expert_tensor_parallel_size") or slices
    if absent := _absent(placed, places, expert_slices if args.get("num_experts") else None):
        names = [f"{name_of(place)}/{paths[0].name}" for place in absent]
        raise NotFoundError("missing_rank", f"{folder.path} lacks {listed(names)}.", _GATHER, folder.path / names[0])
    if expert_slices > slices and args.get("num_experts"):
        message = f"{folder.path} cuts its experts into more slices than it has files for."
        raise UnsupportedError("unsupported", message, "Save it again in the torch_dist format.", folder.path)
    step = step if type(step := first.get("iteration")) is int else None
    return Grid(placed, args, first.get("checkpoint_version"), step, slices, stages, expert_ranks, expert_slices)


def _read_rank(folder: Folder, path: Path, log: Log) -> RankFile:
    top = mapping_of(read_torch_file(folder.catalog.file(path)).tree)
    keys = ["model"] if "model" in top else list(takewhile(top.__contains__, (f"model{n}" for n in count())))
    if not keys:
        raise damaged(path, "is not a file of Megatron's: it has no `model`")
    chunks = []
    for flattened in (flatten(top[key], path) for key in keys):
        if others := [name for name in flattened.others if not is_no_weight(name)]:
            log.warn(f"Left out of {path}, as they are not tensors: {listed(others)}.")
        chunks.append({name: t for name, t in flattened.require_readable(path).items() if not is_no_weight(name)})
    step = top.get("iteration")
    return RankFile(path, chunks, {"step": step if isinstance(step, int | str) else None, "virtual stages": len(keys)})


def _absent(placed: dict[Place, RankFile], places: list[Place], expert_slices: int | None) -> list[Place]:
    """Return places whose part of the model no file holds. Where experts are cut less, some have no file by design."""
    dense = {(part, stage) for part, stage, _ in placed}
    experts = {(part % expert_slices, stage, rank) for part, stage, rank in placed} if expert_slices else set()
    absent = []
    for part, stage, rank in places:
        if (part, stage) not in dense or (expert_slices and (part % expert_slices, stage, rank) not in experts):
            absent.append((part, stage, rank))
    return absent
