"""Resuming on another number of ranks than the checkpoint has."""

from __future__ import annotations

from ckpttools.errors import MismatchError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.tree import mapping_of
from ckpttools.health.report import CheckpointReport
from ckpttools.layouts.zero.files import list_tag
from ckpttools.wording import command, counted, listed


def may_hide_ranks(save: CheckpointReport) -> bool:
    """An Accelerate loop that saves on its main process alone leaves the files of a one-rank run."""
    return save.framework == "accelerate" and save.tag_folder is None and save.world_size == 1


def global_batch_to_keep(save: CheckpointReport, world_size: int, held: int | None) -> int:
    """The samples per step that the checkpoint was trained with. Raises if `world_size` ranks cannot keep that."""

    def cannot(reason: str, other_way: str = "") -> MismatchError:
        message = f"The launch has {counted(world_size, 'rank')}, and {save.path} is for {save.world_size}. {reason}"
        return MismatchError("rank_count", message, f"Launch {save.world_size}{other_way}.", save.path)

    if may_hide_ranks(save):
        hint = (
            f". If it was trained on {world_size} and saved by the main process alone, add `--trained-on {world_size}`"
        )
        raise cannot("Only ZeRO checkpoints can be resharded.", hint)
    files = list(list_tag(save.tag_folder).mp_ranks.values()) if save.tag_folder else []
    if not files or not files[0].optimizer or not files[0].model:
        raise cannot("Only ZeRO checkpoints can be resharded.")
    if len(files) > 1:
        raise cannot("The model itself is split over the ranks.")
    if save.framework == "accelerate":
        reshard = command("ckpt", "reshard", save.path, "OUTPUT", "--world-size", world_size)
        raise cannot(
            "An Accelerate loop sets its own batch, and its scheduler counts each step once per rank.",
            f", or run {reshard} and adapt the script to that count",
        )
    states = mapping_of(read_torch_file(next(iter(files[0].model.values()))).tree)
    samples, steps = states.get("global_samples"), states.get("global_steps")
    if held is not None:
        batch = held
    elif isinstance(samples, int) and isinstance(steps, int) and steps and samples % steps == 0:
        batch = samples // steps
    else:
        raise cannot("It does not tell its global batch.")
    if batch % world_size:
        counts = (count for count in range(1, min(batch, 2 * world_size) + 1) if batch % count == 0)
        raise cannot(
            f"Its global batch of {batch} does not divide by {world_size}.",
            f", or a count that divides it, such as {listed(list(counts)[-4:])}",
        )
    return batch
