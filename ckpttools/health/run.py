"""A verdict on each save of a run, and the last good step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ckpttools.errors import CkptError, NotFoundError
from ckpttools.fixes import RunCommand, commands_in, steps_of
from ckpttools.formats.scan import Advance
from ckpttools.health.course import Course, SaveCourse
from ckpttools.health.folder_findings import FolderState, examine_folder, examine_lone_file
from ckpttools.health.loss_scale import ScaleHistory
from ckpttools.health.report import TRAINING_FAULTS, CheckpointReport, RunReport, errors_in, finding_from
from ckpttools.health.save_findings import Verdict, if_finite, judge_save, read_history, with_course
from ckpttools.health.subject import Subject, loose_subject, save_subject
from ckpttools.layouts import weights_in_file
from ckpttools.log import Entry, Log
from ckpttools.runs.find import Save, find_saves
from ckpttools.runs.latest import latest_findings
from ckpttools.storage.catalog import Folder, Place
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.stream import Progress
from ckpttools.wording import listed

_REASONS = {
    "crc_mismatch": "damaged data",
    "loss_scale": "loss scale collapsed",
    "loss_spike": "loss diverged",
    "nan_loss": "loss is NaN",
    "non_finite": "NaN or infinity",
    "missing_tag": "named by `latest` but gone",
    "placeholders": "weights only in the shards",
    "lost_in_repair": "incomplete repair",
    "read_failed": "unreadable",
    "wrong_latest": "wrong `latest`",
}

# One save alone does not show whether the loss recovered later.
_JUDGED_BY_THE_RUN = ("loss_spike", "loss_shift", "nan_loss")

_Examined = Subject | SourceFile | CkptError
"""What there is to look at of one save."""


def examine_run(
    place: Place, log: Log, *, quick: bool = False, progress: Progress | None = None, as_the_watch: bool = False
) -> RunReport:
    """Examine a run, a save, a model folder or a file. `as_the_watch` is explained at `Course`."""
    if not isinstance(place, Folder):
        weights = weights_in_file(place)
        if weights.layout.is_training_state and not weights.layout.has_whole_files:
            log.warn(f"{place.path} cannot be checked alone, so all of {weights.folder.path} is examined.")
            return examine_run(weights.folder, log, quick=quick, progress=progress)
        state = examine_lone_file(place, quick=quick, advance=_counting([place], progress))
        return RunReport(place.path, [], None, [finding_from(entry, log) for entry in state.findings])
    saves = find_saves(place)
    is_one_save = [save.path for save in saves] == [place.path]
    loose = Subject(place, False) if is_one_save else loose_subject(place, saves)
    if not saves and loose.is_empty and not any(entry.level == "error" for entry in loose.findings):
        raise _nothing_in(loose)
    subjects = [_what_to_examine(save, place) for save in saves]
    advance = _counting([*subjects, loose], progress)
    course = Course(place, is_one_save=is_one_save, as_the_watch=as_the_watch)
    verdicts = _judge(saves, subjects, course, quick, advance)
    findings = [] if is_one_save else examine_folder(loose, quick=quick, advance=advance).findings
    if tags := [v for v in verdicts if v.save.tag_folder == v.save.path and v.save.path.parent == place.path]:
        # With no good tag, any that exists is as right as another.
        allowed = [v for v in tags if v.is_good] or [v for v in tags if v.save.weights]
        findings += latest_findings(place, [verdict.save.path for verdict in allowed])
    reports = [_report(verdict, verdicts, place.path, log) for verdict in verdicts]
    return RunReport(
        place.path,
        reports,
        _last_good(reports),
        [finding_from(entry, log) for entry in (*findings, *course.findings)],
        [(step, if_finite(loss)) for step, loss in course.losses],
        loss_scales=[(step, if_finite(scale)) for step, scale in course.loss_scales]
        or [(save.step, save.loss_scale) for save in reports if save.loss_scale is not None],
        onset=_first_fault(reports) if course.onset is None else course.onset,
    )


def with_whole_examination(quick: RunReport, save: CheckpointReport, whole: RunReport) -> RunReport:
    """Add to a quick report on a run what examining all the data of one of its saves has found."""
    found = [*whole.findings, *(finding for report in whole.checkpoints for finding in report.findings)]
    known = {(finding.code, finding.severity) for finding in save.findings}
    new = [f for f in found if (f.code, f.severity) not in known and f.code not in _JUDGED_BY_THE_RUN]
    judged = replace(save, findings=[*save.findings, *new])
    if errors_in(new):
        reason = _reason(finding.code for finding in errors_in(judged.findings))
        judged = replace(judged, status="bad", reason=reason, resumable=False)
    reports = [judged if report.path == save.path else report for report in quick.checkpoints]
    return replace(quick, checkpoints=reports, last_good=_last_good(reports))


def _last_good(reports: Sequence[CheckpointReport]) -> CheckpointReport | None:
    return next((report for report in reversed(reports) if report.status == "good"), None)


def _first_fault(reports: Sequence[CheckpointReport]) -> int | None:
    """Return the step of the first of the saves at the end whose files show that the training had gone wrong."""
    onset = None
    for save in takewhile(lambda save: save.status == "bad", reversed(reports)):
        if any(finding.code in TRAINING_FAULTS for finding in errors_in(save.findings)):
            onset = save.watched_step or save.step
    return onset


def _reason(codes: Iterable[str]) -> str:
    return ", ".join(_REASONS.get(code, code.replace("_", " ")) for code in dict.fromkeys(codes))


def _nothing_in(loose: Subject) -> NotFoundError:
    inner = [entry.path for entry in loose.findings if entry.path]
    fix = "Pass the folder that the training saved into; under Lightning, lightning_logs/version_N."
    fix = f"{fix} These hold weights: {listed(inner)}." if inner else fix
    path = loose.folder.path
    return NotFoundError("no_weights", f"{path} holds no checkpoints and no weights.", fix, path)


def _what_to_examine(save: Save, run: Folder) -> _Examined:
    try:
        return save.failure or (save_subject(save, save.folder) if save.folder else run.catalog.file(save.path))
    except CkptError as error:
        return error


def _judge(
    saves: list[Save], subjects: list[_Examined], course: Course, quick: bool, advance: Advance | None
) -> list[Verdict]:
    # Among saves that have an optimizer, one without has lost it.
    is_model_only = all(s.folder and s.framework.is_model_only(s.folder, s.weights) for s in saves if not s.failure)
    parts, scales = [], ScaleHistory()
    for save, subject in zip(saves, subjects, strict=True):
        if isinstance(subject, CkptError):
            parts.append((Verdict(save, [Entry.of(subject)]), SaveCourse()))
            continue
        examine = examine_folder if isinstance(subject, Subject) else examine_lone_file
        state: FolderState = examine(subject, quick=quick, advance=advance)  # type: ignore[arg-type]
        history, problems = read_history(save)
        state.findings += problems
        parts.append(
            (
                judge_save(save, state, history, scales, is_model_only=is_model_only or save.lacks_optimizer),
                course.add(save, history),
            )
        )
    course.finish()
    return [with_course(verdict, part) for verdict, part in parts]


def _counting(subjects: Sequence[_Examined], progress: Progress | None) -> Advance | None:
    if progress is None:
        return None
    total = sum(
        s.size if isinstance(s, SourceFile) else sum(s.sizes()) for s in subjects if not isinstance(s, CkptError)
    )
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        progress(done, total)

    return advance


def _report(verdict: Verdict, verdicts: list[Verdict], run: Path, log: Log) -> CheckpointReport:
    save = verdict.save
    earlier = [v for v in verdicts if v.save.step < save.step and v.is_resumable and v.save.framework.resume]
    findings = [_with_way_back(e, verdict, earlier[-1].save, run) if earlier else e for e in verdict.findings]
    return CheckpointReport(
        step=save.step,
        path=save.path,
        status="good" if verdict.is_good else "bad",
        reason=_reason(entry.code for entry in findings if entry.level == "error" or verdict.is_good),
        findings=[finding_from(entry, log) for entry in findings],
        framework=save.framework.name,
        tag_folder=save.tag_folder,
        world_size=verdict.world_size,
        loss=verdict.loss,
        loss_scale=verdict.loss_scale,
        resumable=verdict.is_resumable,
        recent_overflow=verdict.recent_overflow,
        watched_step=verdict.watched_step,
    )


def _with_way_back(entry: Entry, verdict: Verdict, good: Save, run: Path) -> Entry:
    """Add the command that resumes from an earlier save, to an error whose fix has no command yet."""
    if entry.level != "error" or commands_in(entry.fix):
        return entry
    is_fp16 = entry.code == "loss_scale" or verdict.loss_scale is not None
    changes = [*(["--fp32"] if is_fp16 else []), "--lr-scale", "0.5"] if entry.code in TRAINING_FAULTS else []
    sentence = f"Resume from step {good.step}: {{}}, then ` -- ` and your launch command unless `ckpt run` recorded it."
    resume = RunCommand(sentence, "resume", (run, "--step", good.step, *changes))
    return replace(entry, fix=resume if changes else (*steps_of(entry.fix), resume))
