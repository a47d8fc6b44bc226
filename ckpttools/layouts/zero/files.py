"""The names of the files in a tag folder."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.errors import MismatchError
from ckpttools.storage.source import list_folder

# "pp" notwithstanding, the number after it is the data-parallel rank.
_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
_EXPERT = re.compile(r"(?:layer_(\d+)_)?expert_(\d+)_mp_rank_(\d+)_model_states\.pt")
_LAYER = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")


@dataclass
class RankFiles:
    """The files of one model-parallel rank, by data-parallel rank. Below stage 3 there is one model file, at 0."""

    folder: Path
    mp_rank: int
    model: dict[int, Path] = field(default_factory=dict)
    optimizer: dict[int, Path] = field(default_factory=dict)

    def model_path(self, rank: int, *, stage3: bool) -> Path:
        """Where the file is, or should be."""
        name = f"{f'zero_pp_rank_{rank}_' if stage3 else ''}mp_rank_{self.mp_rank:02d}_model_states.pt"
        return self.model.get(rank, self.folder / name)

    def optimizer_path(self, rank: int, *, bf16: bool) -> Path:
        """Where the file is, or should be."""
        for path in self.optimizer.values():
            return path.with_name(re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", path.name))
        return self.folder / f"{'bf16_' if bf16 else ''}zero_pp_rank_{rank}_mp_rank_{self.mp_rank:02d}_optim_states.pt"


@dataclass
class TagFiles:
    folder: Path
    everything: list[Path]
    mp_ranks: dict[int, RankFiles] = field(default_factory=dict)
    experts: dict[tuple[int | None, int], Path] = field(default_factory=dict)
    """By MoE layer and expert."""
    layers: dict[tuple[int, int], Path] = field(default_factory=dict)
    """By pipeline layer and tensor-parallel rank."""

    def of_mp_rank(self, mp_rank: int) -> RankFiles:
        return self.mp_ranks.setdefault(mp_rank, RankFiles(self.folder, mp_rank))


def is_shard_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_MODEL, _OPTIMIZER, _EXPERT, _LAYER))


def is_tag_folder(folder: Path) -> bool:
    try:
        return any(map(is_shard_name, os.listdir(folder)))
    except OSError:
        return False


def ranks_in_name(name: str) -> tuple[int, int] | None:
    """(data-parallel, model-parallel) for the name of a model or optimizer file."""
    match = _MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name)
    return (int(match[1] or 0), int(match[2])) if match else None


def list_tag(folder: Path) -> TagFiles:
    files = TagFiles(folder, list_folder(folder))
    for path in files.everything:
        if ranks := ranks_in_name(path.name):
            group = files.of_mp_rank(ranks[1])
            by_rank = group.model if _MODEL.fullmatch(path.name) else group.optimizer
            if (other := by_rank.setdefault(ranks[0], path)) != path:
                raise MismatchError(
                    "stale_shard",
                    f"{folder} holds two saves: both {other.name} and {path.name} are for rank {ranks[0]}.",
                    "Move the files of the older save (see `ls -lt`) to another folder.",
                    path,
                )
        elif match := _EXPERT.fullmatch(path.name):
            files.experts[int(match[1]) if match[1] else None, int(match[2])] = path
        elif match := _LAYER.fullmatch(path.name):
            files.layers[int(match[1]), int(match[2] or 0)] = path
    return files
