"""Dividing a rank's share of the global batch anew."""

from __future__ import annotations

import math
from contextlib import contextmanager
from typing import Any, Iterator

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
    session.script_accumulation = accumulation
    per_rank = settings.batch_per_rank or micro_batch * accumulation
    largest = max(micro_batch // settings.split_batch, 1)
    fitted = next(size for size in range(largest, 0, -1) if per_rank % size == 0)
    return fitted, per_rank // fitted


@contextmanager
def checking_accumulation(trainer: Any, session: Session) -> Iterator[list[Any]]:
    """Wrap a `training_step` of Trainer, and append the loss that it returns. Refuses if the gradient is another's.

    The returned losses add up to the step's loss. transformers 4.46 divides by the accumulation what it returns but not
    what it differentiates, or under DeepSpeed divides twice, so there a changed accumulation scales the gradients.
    """
    accumulation, accelerator = trainer.args.gradient_accumulation_steps, getattr(trainer, "accelerator", None)
    returned: list[Any] = []
    if accelerator is None or session.script_accumulation in (None, accumulation):
        yield returned
        return
    session.script_accumulation = None  # Once is enough.
    backward, differentiated = accelerator.backward, []

    def noting_backward(loss: Any, **kwargs: Any) -> Any:
        if accelerator.distributed_type == "DEEPSPEED":
            divisor = accumulation if kwargs.get("scale_wrt_gas", True) else 1
        else:
            divisor = accelerator.gradient_accumulation_steps
        differentiated.append(float(loss.detach().mean()) / divisor)
        return backward(loss, **kwargs)

    accelerator.backward = noting_backward
    try:
        yield returned
    finally:
        del accelerator.backward
    reported = float(returned[0].detach().mean())
    weight = sum(differentiated) / reported if reported else 1
    if accumulation > 1 and any(math.isclose(weight, bad, rel_tol=0.02) for bad in (accumulation, 1 / accumulation)):
        session.refuse(
            "cannot_split",
            f"With an accumulation of {accumulation}, this Trainer's gradients are {weight:.2g} times those of its "
            "loss, so a changed accumulation would change the training.",
            "Upgrade transformers if it is 4.46. Otherwise pass `--split-batch 1`, and keep the number of ranks.",
        )
