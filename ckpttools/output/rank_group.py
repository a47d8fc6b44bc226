"""The processes that share one job under `torchrun`. torch is imported only when there are several."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from ckpttools.errors import CkptError, UsageError, fix_of
from ckpttools.optional import require_package

Value = TypeVar("Value")

_RENDEZVOUS = timedelta(minutes=10)
# A rank that is done waits for the slowest. A dead one is noticed at once, by its closed connection.
_SLOWEST_RANK = timedelta(hours=24)


class RankGroup:
    """The processes of one job: this one alone, unless `joined` made the group."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.is_broken = False
        self._group = group

    def exchange(self, value: Value) -> list[Value]:
        """Return every rank's value, once all have called this. Raises if any has failed instead."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        self.is_broken = True
        try:
            dist.all_gather_object(values, value, group=self._group)
        except RuntimeError as error:
            raise _lost_contact(f"Rank {self.rank} lost contact with another rank, which has died", error) from error
        for rank, other in enumerate(values):
            if isinstance(other, CkptError) and rank != self.rank:
                raise CkptError(other.code, f"Rank {rank} failed: {other.message}", fix_of(other), other.path)
        self.is_broken = False
        return values


@contextmanager
def joined(*, distributed: bool) -> Iterator[RankGroup]:
    """Join the launcher's other ranks. Without `distributed`, a call from one rank of a training waits for nobody."""
    if not distributed:
        yield RankGroup()
        return
    dist = require_package("torch.distributed", "A distributed job")
    is_ours = not dist.is_initialized()
    if is_ours and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        raise UsageError("A distributed job needs a launcher.", "Start it with `torchrun ... -m ckpttools ...`.")
    try:
        if is_ours:
            dist.init_process_group("gloo", timeout=_RENDEZVOUS)
        group = dist.new_group(backend="gloo", timeout=_SLOWEST_RANK)
    except (RuntimeError, ValueError) as error:
        raise _lost_contact("Not all ranks arrived", error) from error
    ranks = RankGroup(dist.get_rank(), dist.get_world_size(), group)
    try:
        yield ranks
    except CkptError as error:
        # The others meet this in whichever exchange they reach next.
        if not ranks.is_broken:
            with suppress(CkptError):
                ranks.exchange(error)
        raise
    finally:
        dist.destroy_process_group(None if is_ours else group)


def _lost_contact(what: str, error: Exception) -> CkptError:
    cause = next(iter(str(error).splitlines()), "").rpartition("] ")[2].partition(". ")[0]
    fix = "The source is untouched. See that rank's log for the cause, then run the command again."
    return CkptError("rank_failed", f"{what} ({cause}).", fix)
