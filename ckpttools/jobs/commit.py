"""From a plan to a committed output: stage, write, verify, rename. Alone, or with the ranks of a team."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import MismatchError, OutputError
from ckpttools.layouts.model_plan import ModelPlan
from ckpttools.storage.records import ReadLedger
from ckpttools.storage.sink import write_synced
from ckpttools.storage.staging import staged, write_failures_explained
from ckpttools.storage.team import Team
from ckpttools.tensors.stream import Progress
from ckpttools.tensors.team_writer import divide, verify_together
from ckpttools.tensors.writer import write_files


@dataclass(frozen=True)
class Commit:
    output: Path
    is_one_file: bool = False
    replacing: Sequence[str] = ()
    """Files to remove from an output folder that exists."""
    allow_non_finite: bool = False
    may_be_infinite: Collection[str] = ()
    progress: Progress | None = None
    before_commit: Callable[[Path], None] | None = None
    """Given the staged folder, on one rank. If it raises, there is no output."""
    source: object = None
    """Facts about the input that all ranks must agree on. A run that is still saving can give each another one."""


def write_plan(plan: ModelPlan, commit: Commit, team: Team | None = None) -> list[str]:
    """Returns the names of the tensors that hold NaN or infinity, where that is allowed."""
    team = team or Team()
    with ExitStack() as stack:
        staging = stack.enter_context(staged(commit.output)) if team.rank == 0 else None
        stack.enter_context(write_failures_explained(commit.output))
        folder = _agree(team, plan, commit.source, staging.folder if staging else None)
        for parent in {(folder / name).parent for name in plan.sizes} - {folder}:
            parent.mkdir(parents=True, exist_ok=True)
        mine = divide({name: file.nbytes for name, file in plan.weights.items()}, team.size)[team.rank]
        ledger = ReadLedger()
        non_finite = write_files(
            {folder / name: plan.weights[name] for name in mine},
            allow_non_finite=commit.allow_non_finite,
            may_be_infinite=commit.may_be_infinite,
            progress=commit.progress,
            ledger=ledger,
        )
        verify_together(ledger, team)
        non_finite = sorted(name for names in team.exchange(non_finite) for name in names)
        if staging is not None:
            for name, data in plan.small_files.items():
                write_synced(folder / name, data)
            if commit.before_commit is not None:
                commit.before_commit(folder)
            if commit.is_one_file:
                staging.commit_file(commit.output.name)
            else:
                staging.commit_folder(commit.replacing)
    team.exchange(None)
    return non_finite


def _agree(team: Team, plan: ModelPlan, source: object, own_folder: Path | None) -> Path:
    """Rank 0's staging folder, once every rank is known to have the same plan and to see that folder."""
    if team.size == 1 and own_folder is not None:
        return own_folder
    layout = [(name, [(p.name, p.offset, p.tensor) for p in file.placements]) for name, file in plan.weights.items()]
    answers = team.exchange((own_folder, hashlib.sha256(repr((source, layout)).encode()).digest()))
    folder = answers[0][0]
    if any(digest != answers[0][1] for _, digest in answers):
        message = "The ranks found different inputs, or planned different outputs."
        raise MismatchError("ranks_disagree", message, "Give every node the same command, naming one checkpoint.")
    if folder is None or not folder.is_dir():
        message = f"Rank {team.rank} cannot see {folder}, which rank 0 created."
        raise OutputError("not_shared", message, "Choose an output on a file system that all nodes share.", folder)
    return folder
