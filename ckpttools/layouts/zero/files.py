"""The names of the files in a tag folder."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import MismatchError
from ckpttools.layouts.layout import Weights
from ckpttools.storage.catalog import Folder

# "pp" notwithstanding, the number after it is the data-parallel rank.
_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
_EXPERT = re.compile(r"(?:layer_(\d+)_)?expert_(\d+)_mp_rank_(\d+)_model_states\.pt")
_LAYER = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")


@dataclass
class RankFiles:
    """The files of one model-parallel rank, by data-parallel rank. Below stage 3 there is one model file, at 0."""

    folder: Folder
    mp_rank: int
    model: dict[int, Path] = field(default_factory=dict)
    optimizer: dict[int, Path] = field(default_factory=dict)

    def model_path(self, rank: int, *, stage3: bool) -> Path:
        """Return where the file is, or should be."""
        name = f"{f'zero_pp_rank_{rank}_' if stage3 else ''}mp_rank_{self.mp_rank:02d}_model_states.pt"
        return self.model.get(rank, self.folder.path / name)

    def optimizer_path(self, rank: int, *, bf16: bool) -> Path:
        """Return where the file is, or should be."""
        for path in self.optimizer.values():
            return path.with_name(re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", path.name))
        return (
            self.folder.path
            / f"{'bf16_' if bf16 else ''}zero_pp_rank_{rank}_mp_rank_{self.mp_rank:02d}_optim_states.pt"
        )


@dataclass
class TagFiles:
    folder: Folder
    shards: tuple[Path, ...]
    mp_ranks: dict[int, RankFiles] = field(default_factory=dict)
    experts: dict[tuple[int | None, int], Path] = field(default_factory=dict)
    """By MoE layer and expert."""
    layers: dict[tuple[int, int], Path] = field(default_factory=dict)
    """By pipeline layer and tensor-parallel rank."""

    @property
    def path(self) -> Path:
        return self.folder.path

    def of_mp_rank(self, mp_rank: int) -> RankFiles:
        return self.mp_ranks.setdefault(mp_rank, RankFiles(self.folder, mp_rank))


def is_shard_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_MODEL, _OPTIMIZER, _EXPERT, _LAYER))


def is_optimizer_name(name: str) -> bool:
    return bool(_OPTIMIZER.fullmatch(name))


def ranks_in_name(name: str) -> tuple[int, int] | None:
    """Return the data-parallel and the model-parallel rank in the name of a model or optimizer file."""
    match = _MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name)
    return (int(match[1] or 0), int(match[2])) if match else None


def list_tag(weights: Weights) -> TagFiles:
    weights.folder.names  # noqa: B018  A tag that could not be listed raises here.
    files = TagFiles(weights.folder, weights.files)
    for path in files.shards:
        if ranks := ranks_in_name(path.name):
            group = files.of_mp_rank(ranks[1])
            by_rank = group.model if _MODEL.fullmatch(path.name) else group.optimizer
            if (other := by_rank.setdefault(ranks[0], path)) != path:
                raise MismatchError(
                    "stale_shard",
                    f"{files.path} holds two saves: both {other.name} and {path.name} are for rank {ranks[0]}.",
                    "Move the files of the older save (see `ls -lt`) to another folder.",
                    path,
                )
        elif match := _EXPERT.fullmatch(path.name):
            files.experts[int(match[1]) if match[1] else None, int(match[2])] = path
        elif match := _LAYER.fullmatch(path.name):
            files.layers[int(match[1]), int(match[2] or 0)] = path
    return files
