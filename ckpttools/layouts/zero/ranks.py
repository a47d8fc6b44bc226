"""Reading every rank's optimizer file, and making sure that they are all there and from one save."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckpttools.errors import CkptError, DamagedError, MismatchError, NotFoundError, fix_of
from ckpttools.fixes import UseOption
from ckpttools.layouts.zero.files import RankFiles
from ckpttools.layouts.zero.states import ModelStates, OptimizerLayout, OptimizerShard, read_optimizer_shard
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import listed

STALE_FIX = (
    "Copy the right file into place, or use another checkpoint.",
    UseOption(
        "If you are sure that the files belong together, pass {}.",
        "trust_shards",
        otherwise="If you are sure that the files belong together, use `ckpt zero-to-fp32 --trust-shards`.",
    ),
)


def read_ranks(files: RankFiles, model: ModelStates) -> tuple[list[OptimizerShard], OptimizerLayout]:
    ranks, layouts = sorted(files.optimizer), []

    def read(rank: int) -> OptimizerShard | DamagedError:
        try:
            shard, repeated = read_optimizer_shard(files.folder.file(files.optimizer[rank].name))
        except DamagedError as error:
            return error
        if rank == ranks[0]:
            layouts.append(repeated)
        return shard

    found = dict(zip(ranks, read_each(ranks, read), strict=True))
    shards = {rank: shard for rank, shard in found.items() if isinstance(shard, OptimizerShard)}
    failures = [error for error in found.values() if isinstance(error, DamagedError)]
    if failures:
        first, *others = failures
        also = f" Also damaged: {listed(error.path.name for error in others if error.path)}." if others else ""
        raise DamagedError(first.code, first.message + also, fix_of(first), first.path)
    world_size = max(shards[min(shards)].partition_counts) if shards else model.count("dp_world_size") or 1
    _require_one_world(shards, world_size)
    missing = [rank for rank in range(min(world_size, 1 << 20)) if rank not in shards]
    if missing or not layouts:
        raise missing_ranks([files.optimizer_path(rank, bf16=model.is_bf16) for rank in missing], world_size)
    return [shards[rank] for rank in range(world_size)], layouts[0]


def missing_ranks(paths: Sequence[Path], world_size: int) -> CkptError:
    return NotFoundError(
        "missing_rank",
        f"{paths[0].parent} lacks {len(paths)} of its {world_size} ranks: {listed(path.name for path in paths)}.",
        "If the nodes saved to their own disks, gather every node's files in this folder. "
        "Otherwise use an earlier checkpoint.",
        paths[0],
    )


def require_one_save(facts: Mapping[Path, Mapping[str, object]]) -> None:
    """Raise unless each file agrees with most of the others on every fact that it records."""
    for label in next(iter(facts.values())):
        values = {path: repr(known[label]) for path, known in facts.items() if known[label] is not None}
        tally = Counter(values.values())
        if len(tally) < 2:
            continue
        usual = tally.most_common(1)[0][0]
        odd = [path for path, value in values.items() if value != usual]
        witness = next(path for path, value in values.items() if value == usual)
        also = f" Also out of step: {listed(path.name for path in odd[1:])}." if odd[1:] else ""
        message = (
            f"{odd[0]} and {witness.name} are from different saves: their {label} is "
            f"{values[odd[0]].removesuffix('.0')} and {usual.removesuffix('.0')}.{also}"
        )
        raise MismatchError("stale_shard", message, STALE_FIX, odd[0])


def _require_one_world(shards: Mapping[int, OptimizerShard], world_size: int) -> None:
    if not shards:
        return
    first = shards[min(shards)]
    form = (first.partitioning, first.partition_counts, len(first.masters))
    for rank, shard in shards.items():
        if rank >= world_size or (shard.partitioning, shard.partition_counts, len(shard.masters)) != form:
            extra = [other.path.name for number, other in shards.items() if number >= world_size]
            raise MismatchError(
                "stale_shard",
                f"{shard.path} is from another save than {first.path.name}: it is rank {rank} of "
                f"{max(shard.partition_counts)} with {len(shard.masters)} groups, "
                f"where that save has {world_size} ranks and {len(first.masters)} groups.",
                f"Move the leftovers to another folder: {listed(extra, 20)}."
                if rank >= world_size
                else "Copy the right file into place, or use another checkpoint.",
                shard.path,
            )
