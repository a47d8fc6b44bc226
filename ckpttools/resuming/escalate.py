"""What `--auto` tries next."""

from __future__ import annotations

from dataclasses import replace

from ckpttools.health.report import TRAINING_FAULTS, RunReport, errors_in
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.journal import Launched

NUMERICAL = ("loss_scale", "nan_loss", "diverged")
_SAME_DIVERGENCE_STEPS = 1000


def died_of_numerics(report: RunReport) -> bool:
    return any(finding.code in TRAINING_FAULTS for finding in errors_in(report.checkpoints[-1].findings))


def after_numerical_death(changes: Changes, precision: str | None) -> Changes:
    """Return the next remedy: first half the rate, which costs no memory, then fp32, then half the rate again."""
    if changes.lr_scale < 1 and precision != "fp32":
        return replace(changes, precision="fp32", precision_until_step=None)
    return replace(changes, lr_scale=changes.lr_scale / 2)


def after_fp32_did_not_help(changes: Changes, launches: list[Launched]) -> Changes | None:
    """Return half the rate in the earlier precision, if the last launch's divergence has come with fp32 and without."""
    end = launches[-1].attempt.last_step or 0
    alike = [
        launched.attempt.changes
        for launched in launches
        if launched.death == "diverged" and abs((launched.attempt.last_step or 0) - end) <= _SAME_DIVERGENCE_STEPS
    ]
    in_fp32 = [tried.precision == "fp32" for tried in alike]
    if launches[-1].death != "diverged" or in_fp32[0] or not any(in_fp32):
        return None
    return replace(changes, lr_scale=changes.lr_scale / 2, precision=alike[0].precision)


def after_running_out_of_memory(changes: Changes, last: Launched, *, can_split: bool) -> Changes | None:
    """Return a smaller micro-batch while there is one, then gradient checkpointing, and then None."""
    # Where the launch died before its first step, the hook will say so if a remedy does not apply.
    if can_split and last.micro_batch != 1:
        return replace(changes, split_batch=changes.split_batch * 2)
    if not changes.gradient_checkpointing and (last.can_checkpoint_activations or not last.has_trained):
        return replace(changes, gradient_checkpointing=True)
    return None


def after_refused_remedy(changes: Changes, before: Changes) -> Changes | None:
    """Return what to try once the script could not take the remedy for memory that was added to `before`."""
    if changes.split_batch > before.split_batch and not before.gradient_checkpointing:
        return replace(before, gradient_checkpointing=True)
    return None
