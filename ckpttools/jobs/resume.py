"""`ckpt resume`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from ckpttools.health.report import RunReport
from ckpttools.jobs.reshard import reshard
from ckpttools.resuming.attempts import Attempts
from ckpttools.resuming.by_hand import Dialogue, Resume
from ckpttools.resuming.command import check_words
from ckpttools.resuming.policy import DEFAULT_ATTEMPTS
from ckpttools.resuming.request import Request
from ckpttools.resuming.result import TrainingResult
from ckpttools.resuming.supervision import Supervision
from ckpttools.storage.address import StrPath, path_of


def resume(
    run: StrPath | None = None,
    command: Sequence[str] = (),
    *,
    lr_scale: float | None = None,
    precision: Literal["fp32", "bf16", "script"] | None = None,
    fp32_steps: int | None = None,
    split_batch: int | None = None,
    gradient_checkpointing: bool | None = None,
    step: int | None = None,
    trained_on: int | None = None,
    output: StrPath | None = None,
    auto: bool = False,
    in_place: bool = False,
    on_event: str | None = None,
    max_attempts: int = DEFAULT_ATTEMPTS,
    grace_seconds: float = 30,
    quick: bool = False,
    dry_run: bool = False,
    stdout_to_stderr: bool = False,
    confirm: Callable[[str], bool] = lambda _: False,
    say: Callable[[str], None] = lambda _: None,
    alert: Callable[[str], None] | None = None,
    show_diagnosis: Callable[[RunReport], None] = lambda _: None,
    progress: Callable[[int, int], None] | None = None,
) -> TrainingResult:
    """Continue a training from its last good step, in a new run folder. No checkpoint of `run` changes.

    A change left as None is inherited from the resume that made `run`. Called again with the same arguments, a resume
    that was interrupted goes on from its own progress. A training that fails is a result; `CkptError` is for one that
    could not be resumed as asked.

    Args:
        run: The run folder, or one of its checkpoints, on a disk or in a bucket. By default the run that was last
            started here.
        command: The command that started the training. By default the recorded one.
        lr_scale: The factor on the script's own learning rate.
        precision: What to compute in. `script` drops the precision that an earlier resume set.
        fp32_steps: Compute in fp32 for this many steps, and then as the script does.
        split_batch: Split the micro-batch in this many parts, and keep the global batch.
        gradient_checkpointing: Recompute activations to save memory.
        step: The step to resume from, in place of the last good one.
        trained_on: The number of ranks that the run had, where its saves do not tell.
        output: The new run folder. By default `RUN-resume-1` beside the old one.
        dry_run: Plan the launch, and start nothing.
        confirm: Asked before a command that somebody else recorded is run.
        auto: Watch the training; when it dies, roll back and try a remedy.
        in_place: Go on in `run` itself. Its later checkpoints are moved aside.
        on_event: A command that gets each rollback, hang and ending as JSON on its input.
        max_attempts: The launches that `auto` may use. By default 5 in a row without progress.
        grace_seconds: How long the ranks get to stop before they are killed.
        quick: Judge checkpoints as `doctor` does with `quick`.
        stdout_to_stderr: Send the training's standard output to standard error.
        say: Gets each message as it arises.
        alert: Gets the warnings and the command that is about to run, in place of `say`.
        show_diagnosis: Gets doctor's report on the run.
        progress: Called with the bytes examined and the bytes in all.
    """
    how = Supervision(
        auto,
        max_attempts,
        grace_seconds,
        quick,
        stdout_to_stderr,
        say,
        alert or say,
        reshard_for_launch,
        in_place,
        on_event,
    )
    request = Request(
        run=None if run is None else path_of(run),
        command=check_words(command),
        lr_scale=lr_scale,
        precision=precision,
        fp32_steps=fp32_steps,
        split_batch=split_batch,
        gradient_checkpointing=gradient_checkpointing,
        step=step,
        trained_on=trained_on,
        output=None if output is None else path_of(output),
        in_place=in_place,
    )
    attempts = Attempts(how)
    job = Resume(request, how, attempts, Dialogue(confirm, show_diagnosis, progress), dry_run=dry_run)
    return job.run() if dry_run else attempts.carry_out(request.command, job.run)


def reshard_for_launch(checkpoint: Path, output: Path, world_size: int) -> list[str]:
    return reshard(checkpoint, output, world_size=world_size).warnings
