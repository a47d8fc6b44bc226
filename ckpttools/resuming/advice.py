"""What to tell the user to do about a training that did not finish."""

from __future__ import annotations

from pathlib import Path

from ckpttools.fixes import command
from ckpttools.resuming import escalate
from ckpttools.resuming.record import Record


def advice_after(record: Record, outcome: str, *, controls_batch: bool, auto: bool, has_tried_fp32: bool) -> str:
    changes = record.changes
    if outcome == "finished":
        return ""
    if record.run is None:
        return "Lower the script's batch size, or turn on gradient checkpointing." if outcome == "out_of_memory" else ""
    again = ("ckpt", "resume", short(record.run), *["--auto"] * auto)
    if outcome in escalate.NUMERICAL:
        fp32 = [] if has_tried_fp32 and changes.precision != "fp32" else ["--fp32"]
        remedy = f"Try {command(*again, *fp32, '--lr-scale', f'{changes.lr_scale / 2:g}')}."
        unjudged = command("CKPT_WATCH_LOSS=0", *again, "--lr-scale", 1, "--script-precision")
        return f"{remedy} If the loss rises by design, run {unjudged}." if outcome == "diverged" else remedy
    if outcome not in ("out_of_memory", "refused"):
        return f"To go on from the last good step, run {command(*again)}."
    if not controls_batch:
        return (
            f"Try {command(*again, '--gradient-checkpointing')}, or `--bf16`. `--split-batch` cannot reach the "
            "script's loop: lower the batch size and raise the accumulation with the script's own flags."
        )
    return (
        f"Try {command(*again, '--split-batch', changes.split_batch * 2)}, which keeps the global batch, "
        "or `--gradient-checkpointing`, or `--bf16` in place of fp32."
    )


def short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
