"""Dividing a rank's share of the global batch anew."""

from __future__ import annotations

from .session import Session


def fit_batch(session: Session, micro_batch: int, accumulation: int) -> tuple[int, int]:
    """The micro-batch and accumulation that keep the global batch, given the script's own."""
    settings = session.settings
    if settings.split_batch > max(micro_batch, 1):
        session.refuse(
            "cannot_split",
            f"A micro-batch of {micro_batch} cannot be split in {settings.split_batch}.",
            f"Pass `--split-batch {micro_batch}`, and `--gradient-checkpointing` if memory is still short.",
        )
    per_rank = settings.batch_per_rank or micro_batch * accumulation
    largest = max(micro_batch // settings.split_batch, 1)
    fitted = next(size for size in range(largest, 0, -1) if per_rank % size == 0)
    return fitted, per_rank // fitted
