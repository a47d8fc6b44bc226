"""What is wrong with one folder: a model, an adapter or a save. Each file first, then how they fit together."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.formats.scalars import scalar
from ckpttools.formats.scan import Advance
from ckpttools.formats.tree import mapping_of
from ckpttools.formats.twins import Twins
from ckpttools.health.file_findings import examine_file
from ckpttools.health.loss_scale import LossScale, loss_scale_in
from ckpttools.health.model_findings import lone_file_findings, model_findings
from ckpttools.health.report import has_error
from ckpttools.health.subject import Subject
from ckpttools.layouts import (
    ADAPTER_FILES,
    DIFFUSERS_FILES,
    LAYOUTS,
    MODEL_FILES,
    Examination,
    advise_repair,
    weight_files,
)
from ckpttools.log import Entry
from ckpttools.models.file_roles import LOSS_RECORD, FileRole, file_role
from ckpttools.models.loss_record import read_losses
from ckpttools.models.model import Model
from ckpttools.models.side_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from ckpttools.models.tokenizer import TOKENIZER_CONFIG
from ckpttools.storage.catalog import Folder
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import listed


@dataclass
class FolderState:
    """The findings, and the few facts that are kept of the files."""

    findings: list[Entry] = field(default_factory=list)
    loss_scale: LossScale | None = None
    world_size: int | None = None
    optimizer_steps: dict[Path, int] = field(default_factory=dict)


def examine_lone_file(file: SourceFile, *, quick: bool, advance: Advance | None) -> FolderState:
    name = file.path.name
    repair = partial(advise_repair, target=file)
    survey, findings = examine_file(file, repair, is_named=True, quick=quick, advance=advance)
    if survey is None:
        return FolderState(findings)
    if file_role(name) is not FileRole.STATE and not any(layout.owns(name) for layout in LAYOUTS):
        is_loaded = bool(weight_files([name], MODEL_FILES + DIFFUSERS_FILES + ADAPTER_FILES))
        findings += lone_file_findings(survey.tensors, file.path, is_loaded=is_loaded)
    return FolderState(findings, loss_scale_in(survey.tree) if survey.is_sound else None)


def examine_folder(subject: Subject, *, quick: bool, advance: Advance | None) -> FolderState:
    folder, state = subject.folder, FolderState(list(subject.findings))
    spare = next((w.layout for w in subject.weights if w.layout.is_training_state and w.layout.has_whole_files), None)
    exam = Examination(folder, quick, advance, spare)
    with folder.catalog.keeping_parses():
        by_file = _examine_files(subject.files, state, exam)
        shards: Model | None = None
        for weights in subject.weights:
            found = [entry for path in weights.files for entry in by_file.pop(path, ())]
            try:
                found, model = weights.layout.check(weights, found, exam)
                if model is not None and weights.layout.is_training_state:
                    size = model.origin.details.get("world_size")
                    state.world_size = state.world_size or (size if isinstance(size, int) else None)
                    shards = shards or (None if has_error(found) else model)
                elif model is not None:
                    found += model_findings(model, shards, exam, is_in_save=subject.is_in_save)
            except CkptError as error:
                found.append(Entry.of(error))
            state.findings += found
    state.findings += [entry for found in by_file.values() for entry in found]
    losses = list(_recorded_losses(folder))
    if any(entry.code == "lost_in_repair" and has_error([entry]) for entry in losses):  # That names what is lacking.
        state.findings = [entry for entry in state.findings if entry.code != "missing_weights"]
    state.findings += [*_broken_json(folder), *losses]
    for part in subject.parts:
        inner = examine_folder(part, quick=quick, advance=advance)
        state.findings += inner.findings
        state.loss_scale = state.loss_scale or inner.loss_scale
    state.findings = list(dict.fromkeys(state.findings))
    return state


def _examine_files(paths: list[Path], state: FolderState, exam: Examination) -> dict[Path, list[Entry]]:
    """Return each file's findings, and add its facts to `state`."""
    examine = partial(_examine_file, exam=exam, unremarkable=Twins())
    # A full examination reads each file on all threads.
    examined = read_each(paths, examine) if exam.quick else list(map(examine, paths))
    for found in examined:
        state.loss_scale = state.loss_scale or found.loss_scale
        state.optimizer_steps |= found.optimizer_steps
    return {path: found.findings for path, found in zip(paths, examined, strict=True)}


def _examine_file(path: Path, exam: Examination, unremarkable: Twins) -> FolderState:
    file, repair = exam.folder.catalog.file(path), partial(advise_repair, target=exam.folder)
    with suppress(CkptError):  # The survey reports it.
        if exam.quick and unremarkable.has_sound_twin(file):
            return FolderState()
    survey, findings = examine_file(file, repair, is_named=False, quick=exam.quick, advance=exam.advance)
    if survey is None or not survey.is_sound:
        return FolderState(findings)
    step = _optimizer_step(survey.tree)
    found = FolderState(findings, loss_scale_in(survey.tree), optimizer_steps={} if step is None else {path: step})
    if exam.quick and survey.saved is not None and found == FolderState():
        unremarkable.add(survey.saved)
    return found


def _optimizer_step(tree: object) -> int | None:
    """Return the most steps that one of the first parameters has made. Some may not have had a gradient in each."""
    states = list(mapping_of(mapping_of(tree).get("state")).values())[:4]
    steps = [step for state in states if (step := scalar(mapping_of(state).get("step"))) and step < 1 << 60]
    return int(max(steps)) if steps else None


def _broken_json(folder: Folder) -> Iterator[Entry]:
    for name in (name for name in (CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG) if name in folder):
        try:
            read_json_object(folder.file(name))
        except CkptError as error:
            yield Entry.of(error)


def _recorded_losses(folder: Folder) -> Iterator[Entry]:
    path, fix = folder.path / LOSS_RECORD, f"Delete {folder.path / LOSS_RECORD} to accept that."
    try:
        losses = read_losses(folder)
    except CkptError as error:
        yield Entry.of(error)
        return
    if losses.lost:
        message = f"{folder.path} is a repaired or incomplete copy that lacks {listed(losses.lost, 3)}."
        yield Entry("error", "lost_in_repair", message, fix, path)
    elif losses:
        inexact = listed(losses.restarted + losses.reduced_precision, 3)
        message = f"{folder.path} is a repaired copy in which some state is rounded or starts afresh: {inexact}."
        yield Entry("warning", "lost_in_repair", message, fix, path)
