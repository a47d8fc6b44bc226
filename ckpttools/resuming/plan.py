"""One resumed launch as inert data: `--dry-run` prints it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools.errors import UnsupportedError
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.choose import Choice, folder_now, saved_in_any, support_for
from ckpttools.resuming.hook.paths import redirect_arguments
from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.ranks import global_batch_to_keep, may_hide_ranks
from ckpttools.resuming.record import Record
from ckpttools.runs.file_saves import place_of
from ckpttools.runs.find import find_saves
from ckpttools.runs.frameworks.plain import PLAIN


@dataclass(frozen=True)
class Plan:
    """One launch. `record` describes the new run, and `world_size` is its rank count, where known."""

    record: Record
    output: Path
    choice: Choice
    world_size: int | None
    auto: bool
    skipped_steps: tuple[int, ...] = ()

    @property
    def changes(self) -> Changes:
        return self.record.changes

    @property
    def reshards(self) -> bool:
        """True if ckpt must write the state anew for other ranks. FSDP spreads its own as it loads."""
        save = self.choice.checkpoint
        return save.tag_folder is not None and save.world_size not in (None, self.world_size)

    @property
    def staged(self) -> Path:
        """The checkpoint's place in the new run."""
        return self._moved(place_of(self.choice.checkpoint.path))

    @property
    def staged_tag(self) -> Path | None:
        tag_folder = self.choice.checkpoint.tag_folder
        return self._moved(tag_folder) if tag_folder else None

    def _moved(self, path: Path) -> Path:
        return self.output / path.relative_to(self.choice.run)

    def _twins(self) -> list[str]:
        """Return the names of the saves of the checkpoint's step. A loop may save one step twice, or on each rank."""
        save = self.choice.checkpoint
        own = find_saves(folder_now(self.output)) if save.framework == PLAIN.name and self.output.is_dir() else []
        return sorted({other.path.name for other in own if other.step == save.step})

    def settings(self) -> Settings:
        save, changes = self.choice.checkpoint, self.changes
        ranks, twins = self.world_size or 1, self._twins()
        return Settings(
            auto=self.auto,
            run=str(self.output),
            earlier_runs=[str(run) for run in self.record.earlier_runs],
            checkpoint_names=sorted({*(path.name for path in saved_in_any(self.record.earlier_runs)), *twins}),
            twins=twins,
            checkpoint=str(self.staged),
            tag_folder=str(self.staged_tag) if self.staged_tag else None,
            framework=save.framework,
            step=self.choice.counted_step,
            world_size=self.world_size,
            lr_scale=changes.lr_scale,
            precision=changes.precision,
            precision_until_step=changes.precision_until_step,
            split_batch=changes.split_batch,
            batch_per_rank=changes.global_batch // ranks if changes.global_batch else None,
            gradient_checkpointing=changes.gradient_checkpointing,
            in_place=not self.record.earlier_runs,
            skipped_steps=self.skipped_steps,
            stops_at_last_step=True,
            kept_checkpoint=str(self.staged) if self.auto else None,
        )

    def command(self) -> tuple[str, ...]:
        return tuple(redirect_arguments(self.record.command, str(self.record.cwd), self.settings()))


def make_plan(record: Record, output: Path, choice: Choice, world_size: int | None, *, auto: bool) -> Plan:
    """Plan a launch. Raises if the changes cannot be made from this checkpoint."""
    save, changes = choice.checkpoint, record.changes
    if not support_for(save).controls_batch and changes.split_batch > 1:
        raise UnsupportedError(
            "cannot_split",
            "This script's loop sets its own batch size and data position, so ckpt cannot split its micro-batch.",
            "Lower the batch size and raise the accumulation with the script's own flags, in the command after `--`.",
        )
    if changes.precision_until_step is not None and choice.counted_step >= changes.precision_until_step:
        changes = replace(changes, precision=None, precision_until_step=None)
    if record.world_size and may_hide_ranks(save):
        save = replace(save, world_size=record.world_size)
        choice = replace(choice, checkpoint=save)
    world_size = world_size or save.world_size
    if world_size is not None and save.world_size not in (None, world_size):
        changes = replace(changes, global_batch=global_batch_to_keep(save, world_size, changes.global_batch))
    return Plan(replace(record, run=output, changes=changes, world_size=world_size), output, choice, world_size, auto)
