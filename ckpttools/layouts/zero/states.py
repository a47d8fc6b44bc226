"""What is needed from a model file and from an optimizer file, whichever release wrote them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from ckpttools.errors import MismatchError, UnsupportedError, damaged
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.flatten import flatten
from ckpttools.formats.scalars import scalar
from ckpttools.formats.torch_read import TorchFile
from ckpttools.formats.tree import Inert, attributes_of, mapping_of
from ckpttools.layouts.zero.files import ranks_in_name
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.lazy import LazyTensor, Shape, TensorMap

Shapes = dict[str, Shape]


class Partitioning(Enum):
    """Each value is the key under which the master weights are saved."""

    BY_PARAMETER = "fp32_flat_groups"
    """Stage 3."""
    BY_GROUP = "single_partition_of_fp32_groups"
    """Stages 1 and 2, and BF16_Optimizer."""
    INTERLEAVED = "local_sub_partitions_of_fp32_groups"
    """Stage 1 before 0.4.0."""


@dataclass(frozen=True)
class ModelStates:
    path: Path
    entries: dict[Any, Any]
    """The file's top level, where the user's client state is merged in too."""
    module: TensorMap
    omissions: list[str]
    """Warnings about what `module` leaves out of the saved state dict."""
    has_crcs: bool

    def count(self, key: str) -> int | None:
        value = self.entries.get(key)
        return value if type(value) is int else None

    def config(self, section: str, key: str) -> Any:
        return mapping_of(mapping_of(self.entries.get("ds_config")).get(section)).get(key)

    @property
    def is_bf16(self) -> bool:
        return True in (self.config("bf16", "enabled"), self.config("bfloat16", "enabled"))

    @property
    def half_precision(self) -> str | None:
        """The dtype that the config trains in, unless that is fp32 or no config was saved."""
        return "bfloat16" if self.is_bf16 else "float16" if self.config("fp16", "enabled") is True else None

    @property
    def is_half_precision(self) -> bool:
        return self.half_precision is not None

    @property
    def buffer_names(self) -> set[str] | None:
        names = self.entries.get("buffer_names")
        return {name for name in names if isinstance(name, str)} if isinstance(names, list) else None

    @property
    def frozen_shapes(self) -> Shapes:
        return shapes_of(self.entries.get("frozen_param_shapes") or {}, self.path)


@dataclass(frozen=True)
class OptimizerShard:
    """What is kept of one rank's optimizer file. There may be thousands, so the tree is not."""

    path: Path
    partitioning: Partitioning
    masters: list[list[LazyTensor]]
    """This rank's pieces of each group; one apiece unless interleaved."""
    partition_counts: list[int]
    """The number of ranks that share each group."""
    progress: dict[str, object]
    """What every rank of one save agrees on."""
    has_crcs: bool


@dataclass(frozen=True)
class OptimizerLayout:
    """What every optimizer file repeats, read from one of them."""

    stage: int | None
    param_shapes: Any
    """Here before 0.6.0; in the model file since."""
    alignment_paddings: Any
    param_groups: list[dict[Any, Any]]
    version: str | None


def read_model_states(file: SourceFile) -> ModelStates:
    saved = read_shard(file)
    return model_states_in(saved.tree, file.path, has_crcs=saved.has_crcs)


def model_states_in(tree: Any, path: Path, *, has_crcs: bool) -> ModelStates:
    entries = mapping_of(tree)
    if "module" not in entries:
        raise damaged(path, "is not a DeepSpeed model file: it has no `module`")
    flattened = flatten(entries["module"], path)
    return ModelStates(path, entries, flattened.require_readable(path), flattened.omissions(), has_crcs)


def read_optimizer_shard(file: SourceFile) -> tuple[OptimizerShard, OptimizerLayout]:
    saved, path = read_shard(file), file.path
    top = mapping_of(saved.tree)
    state = mapping_of(top.get("optimizer_state_dict"))
    partitioning = next((kind for kind in Partitioning if kind.value in state), None)
    if partitioning is None or state.get("ds_zero_partition_groups"):
        message = f"{path} holds no master weights in a known layout; its keys are {list(state)[:8]}."
        raise UnsupportedError("unsupported", message, "Convert it with DeepSpeed's `ds_to_universal`.", path)
    groups = [group if isinstance(group, list) else [group] for group in _as_list(state[partitioning.value])]
    if not groups or not all(isinstance(piece, LazyTensor) for group in groups for piece in group):
        raise damaged(path, f"holds no tensors under {partitioning.value}")
    counts = state.get("partition_count")
    counts = counts if isinstance(counts, list) else [counts] * len(groups)
    if len(counts) < len(groups) or not all(type(count) is int and count > 0 for count in counts):
        raise damaged(path, "does not say how many ranks share it")
    inner = state.get("base_optimizer_state", state.get("optimizer_state_dict"))
    param_groups = [mapping_of(group) for group in _as_list(mapping_of(inner).get("param_groups"))]
    progress = _progress(state, inner, param_groups)
    stage, version = state.get("zero_stage"), top.get("ds_version")
    stage = stage.args[0] if isinstance(stage, Inert) and stage.args else stage
    return OptimizerShard(path, partitioning, groups, counts, progress, saved.has_crcs), OptimizerLayout(
        stage if type(stage) is int else None,
        top.get("param_shapes"),
        state.get("param_alignment_paddings"),
        param_groups,
        version if isinstance(version, str) else None,
    )


def shapes_of(entries: Any, path: Path) -> Shapes:
    is_valid = isinstance(entries, dict) and all(
        isinstance(name, str) and isinstance(shape, tuple) and all(type(size) is int and size >= 0 for size in shape)
        for name, shape in entries.items()
    )
    if not is_valid:
        raise damaged(path, "has a list of parameter shapes that makes no sense")
    return {name: tuple(shape) for name, shape in entries.items()}


def release(version: object) -> tuple[int, ...]:
    """Return a version as numbers. Releases before 0.4.0 record none, and give ()."""
    return tuple(map(int, re.findall(r"[0-9]{1,6}", version)[:3])) if isinstance(version, str) else ()


def read_shard(file: SourceFile) -> TorchFile:
    saved = read_torch_file(file)
    require_own_rank(file.path, saved.saved_as)
    return saved


def require_own_rank(path: Path, saved_as: str | None) -> None:
    """Raise if the file was saved under another rank's name. Nothing else in a shard says which rank it is from."""
    original = ranks_in_name(f"{saved_as}.pt")
    if original is not None and original != ranks_in_name(path.name):
        message = f"{path} was saved as {saved_as}.pt: it is another rank's file, copied or renamed."
        raise MismatchError("stale_shard", message, "Put the original file back under this name.", path)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _progress(state: dict[Any, Any], inner: Any, param_groups: list[dict[Any, Any]]) -> dict[str, object]:
    moments = list(mapping_of(inner.get("state")).values()) if isinstance(inner, dict) else _as_list(inner)
    moments = [entry for group in moments for entry in (group if isinstance(group, list) else [group])]
    steps = (scalar(mapping_of(entry).get("step")) for entry in (*moments, *param_groups))
    scaler = attributes_of(state.get("loss_scaler"))
    return {
        "optimizer step": next((step for step in steps if step is not None), None),
        "loss scaler iteration": scalar(scaler.get("cur_iter")),
        "learning rate": scalar(param_groups[0].get("lr")) if param_groups else None,
    }
