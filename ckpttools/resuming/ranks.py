"""Resuming on another number of ranks than the checkpoint has."""

from __future__ import annotations

from ckpttools.errors import MismatchError
from ckpttools.fixes import command
from ckpttools.health.report import CheckpointReport
from ckpttools.layouts import find_weights
from ckpttools.resuming.choose import folder_now, support_for
from ckpttools.runs.frameworks import framework_named
from ckpttools.wording import counted, listed

_ONLY_SHARDED = "Only ZeRO checkpoints can be resharded, and FSDP's where they are full or in DCP."


def may_hide_ranks(save: CheckpointReport) -> bool:
    """Return True if the save may be from many ranks, of which only the main one saved."""
    return support_for(save).may_save_on_one_rank and save.tag_folder is None and save.world_size in (None, 1)


def global_batch_to_keep(save: CheckpointReport, world_size: int, held: int | None) -> int | None:
    """Return the samples per step that the checkpoint was trained with. Raises if the new ranks cannot keep that.

    None means that the state fits the new ranks, and that only the script knows its batch.
    """

    def cannot(reason: str, other_way: str = "") -> MismatchError:
        message = f"The launch has {counted(world_size, 'rank')}, and {save.path} is for {save.world_size}. {reason}"
        return MismatchError("rank_count", message, f"Launch {save.world_size}{other_way}.", save.path)

    framework, controls_batch = framework_named(save.framework), support_for(save).controls_batch
    if save.path.is_dir() and framework.fits_any_rank_count(folder := folder_now(save.path)):
        per_rank = framework.samples_per_rank(folder)
        samples = per_rank and save.world_size and per_rank * save.world_size
        if not controls_batch or not (held or samples):
            return None
    else:
        if may_hide_ranks(save) and save.world_size == 1:
            hint = f". If it was trained on {world_size} and saved by the main process alone, add "
            raise cannot(_ONLY_SHARDED, f"{hint}`--trained-on {world_size}`")
        found = find_weights(folder_now(save.tag_folder)) if save.tag_folder else []
        if (ranks := next((weights.layout.ranks(weights) for weights in found), None)) is None:
            raise cannot(_ONLY_SHARDED)
        if ranks.model_ranks > 1:
            raise cannot("The model itself is split over the ranks.")
        if not controls_batch:
            reshard = command("ckpt", "reshard", save.path, "OUTPUT", "--world-size", world_size)
            raise cannot(
                "The script's loop sets its own batch, and its scheduler counts each step once per rank.",
                f", or run {reshard} and adapt the script to that count",
            )
        samples = ranks.samples_per_step
    if not (batch := held or samples):
        raise cannot("It does not tell its global batch.")
    if batch % world_size:
        counts = (count for count in range(1, min(batch, 2 * world_size) + 1) if batch % count == 0)
        raise cannot(
            f"Its global batch of {batch} does not divide by {world_size}.",
            f", or a count that divides it, such as {listed(list(counts)[-4:])}",
        )
    return batch
