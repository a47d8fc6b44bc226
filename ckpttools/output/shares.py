"""Dividing output files among the ranks, and checking CRCs from the pieces that each one read."""

from __future__ import annotations

from collections.abc import Mapping

from ckpttools.output.rank_group import RankGroup
from ckpttools.storage.records import ReadLedger, Record
from ckpttools.tensors.stream import verify


def divide(sizes: Mapping[str, int], ranks: int) -> list[list[str]]:
    """Return the names for each rank: largest first, each to whoever has least."""
    shares: list[list[str]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        lightest = loads.index(min(loads))
        shares[lightest].append(name)
        loads[lightest] += sizes[name]
    return [sorted(share) for share in shares]


def verify_together(ledger: ReadLedger, ranks: RankGroup) -> None:
    """Check the CRCs. The first rank that touched a record joins everyone's pieces of it, so none reads it again."""
    records = {_key(record): record for record in ledger.sums}
    by_rank = ranks.exchange({key: ledger.sums[record].pieces() for key, record in records.items()})
    for key, record in records.items():
        if any(key in theirs for theirs in by_rank[: ranks.rank]):
            del ledger.sums[record]
            continue
        for theirs in by_rank[ranks.rank + 1 :]:
            for start, end, crc in theirs.get(key, ()):
                ledger.add(record, start, end, crc)
    verify(ledger)


def _key(record: Record) -> tuple[str, int]:
    return str(record.file.path), record.file.start + record.offset
