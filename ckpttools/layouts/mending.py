"""Adding one file to a repair plan: what every layout's `mend` shares."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ckpttools.errors import CkptError, StorageError, UnsupportedError
from ckpttools.formats.plan import plan_copy
from ckpttools.formats.salvage import RepairPlan, TensorOutcome, outcomes, plan_mended
from ckpttools.formats.survey import Survey, survey_file
from ckpttools.layouts.layout import Mending, Spare
from ckpttools.models.file_roles import FileRole, file_role, is_tensor_file, must_hold_tensors
from ckpttools.models.model import placeholder_names
from ckpttools.models.trainers.slices import is_copy
from ckpttools.tensors.lazy import Tensors, cast
from ckpttools.tensors.stream import same_bits
from ckpttools.wording import counted


def surveyed(path: Path, mending: Mending) -> Survey | None:
    """Return the file's survey, or None if not even the names of its tensors can be had.

    Neither failing storage nor a limit of ours is a reason to give a file up, so those are raised.
    """
    try:
        return survey_file(mending.root.catalog.file(path))
    except CkptError as error:
        if isinstance(error, StorageError) or error.code == "limit":
            raise
        mending.log.warn(error.message)
        return None


def add_mended(survey: Survey, mending: Mending, refills: Tensors | None = None, source: str = "") -> None:
    """Plan the file with all that is whole in it, and with `refills`, which come from `source`."""
    plan, path = mending.plan, survey.file.path
    _describe(survey, plan)
    plan.files[mending.root.name_of(path)] = plan_mended(survey, dict(refills or {}))
    plan.tensors += outcomes(survey, dict(refills or {}), source)


def add_refilled(survey: Survey, mending: Mending, spare: Spare) -> None:
    """Plan a file of weights, taking from `spare` whatever is lost, empty or different in it."""
    path, lost, placeholders = survey.file.path, survey.lost_names(), placeholder_names(survey.tensors)
    kept = {name: tensor for name, tensor in survey.tensors.items() if name not in lost}
    is_needed = spare.is_master or lost or placeholders
    if (wrong := disagreeing(kept, spare.tensors) if is_needed else []) and not spare.is_master:
        mending.log.warn(f"Nothing is taken from {spare.source}, which disagree with {path} on {wrong[0]}.")
        spare = Spare()
    wanted = [name for name in (*lost, *placeholders, *wrong) if name in spare.tensors]
    refills = {name: cast(spare.tensors[name], survey.tensors[name].dtype) for name in wanted}
    refills = {n: t for n, t in refills.items() if survey.tensors[n].shape in (t.shape, (0,)) and t.numel}
    plan, first = mending.plan, len(mending.plan.tensors)
    add_mended(survey, mending, refills, spare.source)
    if refills:
        plan.actions.append(f"Refilled {counted(len(refills), 'tensor')} of {path} from {spare.source}.")
    hollow = {name for name in placeholders if name not in spare.tensors}
    plan.tensors[first:] = [
        TensorOutcome(path, outcome.name, "lost", "an empty ZeRO-3 placeholder") if outcome.name in hollow else outcome
        for outcome in plan.tensors[first:]
    ]


def mend_slices(groups: Sequence[Sequence[Path]], mending: Mending) -> None:
    """Plan the files of tensor-parallel ranks. Within a group, what all hold whole is refilled from another."""
    for paths in groups:
        surveys = {path: surveyed(path, mending) for path in paths}
        mending.plan.lost_files += [path for path, survey in surveys.items() if survey is None]
        readable = [survey for survey in surveys.values() if survey is not None]
        whole = {n: t for s in readable for n, t in s.tensors.items() if is_copy(n) and not s.why_lost(t)}
        for survey in readable:
            refills = {name: whole[name] for name in survey.lost_names() if name in whole}
            add_mended(survey, mending, refills, "another rank")
            if refills:
                mending.plan.actions.append(
                    f"Refilled {counted(len(refills), 'tensor')} of {survey.file.path} from another rank."
                )


def mend_other_file(path: Path, mending: Mending) -> None:
    """Plan a file that belongs to no layout. One that ckpt cannot look into is copied as it is."""
    catalog, name = mending.root.catalog, mending.root.name_of(path)
    if (status := catalog.status(path)) is None or not status.is_file:
        mending.log.warn(f"{path} is not a file that can be copied, and is left out.")
        return
    file = catalog.file(path)
    try:
        survey = survey_file(file) if is_tensor_file(file) else None
    except StorageError:
        raise
    except CkptError as error:
        if not isinstance(error, UnsupportedError) or (error.code == "unknown_format" and must_hold_tensors(path.name)):
            mending.log.warn(error.message)
            mending.plan.lost_files.append(path)
            return
        mending.log.warn(f"{error.message} It is copied unchecked.")
        survey = None
    if survey is None:
        mending.plan.files[name] = plan_copy(file)
    elif survey.lost_names() and file_role(path.name) is FileRole.STATE and not path.name.startswith("optim"):
        # Trainer does without a random state, but fails on half of one.
        mending.plan.lost_files.append(path)
    else:
        add_mended(survey, mending)


def disagreeing(saved: Tensors, masters: Tensors) -> list[str]:
    """Return the floating-point tensors of a weights file that the master weights do not round to."""
    pairs = ((name, tensor, masters[name]) for name, tensor in saved.items() if name in masters)
    return [
        name
        for name, tensor, master in pairs
        if tensor.shape == master.shape and tensor.dtype.is_float and master.dtype.itemsize >= tensor.dtype.itemsize
        if not same_bits(tensor, cast(master, tensor.dtype))
    ]


def _describe(survey: Survey, plan: RepairPlan) -> None:
    path, total = survey.file.path, len(survey.tensors)
    if lost := survey.lost_names():
        plan.actions.append(f"Kept {total - len(lost):,} of the {total:,} tensors of {path}.")
    elif survey.trailing_bytes:
        plan.actions.append(f"Dropped {counted(survey.trailing_bytes, 'stray byte')} from the end of {path}.")
    elif not survey.is_sound:
        plan.actions.append(f"Rebuilt the zip directory of {path}.")
