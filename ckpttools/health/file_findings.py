"""What is wrong with one file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ckpttools.errors import CkptError
from ckpttools.formats.tree import mapping_of
from ckpttools.health.advice import repair_command
from ckpttools.health.report import Finding
from ckpttools.health.scan import Advance
from ckpttools.health.survey import Survey, extent_of, survey_file
from ckpttools.health.zeroed import is_mask
from ckpttools.tensors.dtypes import to_float32
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.stream import blocks, peek
from ckpttools.wording import counted, listed

_UNSETTLED = "The file has no checksum to settle it: compare its SHA-256 with its original's."


def examine_file(
    path: Path, repair_target: Path, *, quick: bool, advance: Advance | None
) -> tuple[Survey | None, list[Finding]]:
    """`repair_target` is the file itself or the checkpoint around it."""
    try:
        survey = survey_file(path, quick=quick, advance=advance)
        return survey, [*_damage(survey, repair_command(repair_target)), *_non_finite(survey)]
    except CkptError as error:
        return None, [Finding.of(error)]


def _damage(survey: Survey, repair: str) -> Iterator[Finding]:
    path, total = survey.file.path, len(survey.tensors)
    lost = survey.lost_names()
    salvage = f"Copy the file again if you can. Otherwise {repair} saves what is left."
    toll = f"{len(lost):,} of its {counted(total, 'tensor')} lost: {listed(lost, 3)}" if lost else "no tensor is lost"
    if survey.is_cut:
        yield Finding(
            "truncated", "error", path, f"{path} is truncated at {survey.file.size:,} bytes; {toll}.", salvage
        )
    elif survey.lost_directory:
        message = f"{path} has a zip directory that is lost, damaged or buried under stray bytes; {toll}."
        yield Finding("truncated", "error", path, message, salvage if lost else f"Run {repair}.")
    elif survey.trailing_bytes:
        message = f"{path} has {survey.trailing_bytes:,} stray bytes at its end; {toll}."
        # torch looks a little way back for its directory.
        is_harmless = survey.format == "torch-zip"
        yield Finding("trailing_bytes", "warning" if is_harmless else "error", path, message, f"Run {repair}.")
    if survey.corrupt:
        names = listed(sorted(record.name for record in survey.corrupt), 3)
        message = f"{path} has bytes that were changed or zeroed after it was saved, in {names}; {toll}."
        yield Finding("crc_mismatch", "error", path, message, salvage)
    for hole in sorted(set(survey.holes.values()), key=lambda hole: (not hole.is_certain, hole.start))[:3]:
        names = listed((name for name, tensor in survey.tensors.items() if survey.holes.get(tensor) == hole), 3)
        message = f"{path} holds only zeros from byte {hole.start:,} to {hole.end:,}, in {names}."
        if hole.is_certain:
            yield Finding("zeroed", "error", path, message, salvage)
        else:
            yield Finding("zeroed", "warning", path, message, _UNSETTLED)
    if survey.blank:
        yield Finding("zeroed", "warning", path, f"{path} holds only zeros in {listed(survey.blank, 3)}.", _UNSETTLED)


def _non_finite(survey: Survey) -> Iterator[Finding]:
    buffers = mapping_of(survey.tree).get("buffer_names")
    masks = {f"module.{name}" for name in buffers if isinstance(name, str)} if isinstance(buffers, list) else set()
    names = [
        name
        for name, tensor in (survey.tensors.items() if survey.non_finite else ())
        if extent_of(tensor)[0] in survey.non_finite
        and not survey.why_lost(tensor)
        and truly_non_finite(tensor, name in masks or may_be_infinite(name, tensor))
    ]
    if names:
        yield non_finite_finding(survey.file.path, names)


def non_finite_finding(path: Path, names: list[str]) -> Finding:
    message = f"{path} holds NaN or infinity in {counted(len(names), 'tensor')}: {listed(names, 3)}."
    return Finding(
        "non_finite", "error", path, message, "The training had diverged by then. Use an earlier checkpoint."
    )


def may_be_infinite(name: str, tensor: LazyTensor) -> bool:
    """A best-score-so-far starts at infinity, and attention masks hold it."""
    return tensor.numel == 1 or is_mask(name)


def truly_non_finite(tensor: LazyTensor, allow_infinity: bool) -> bool:
    for block in blocks(tensor) if tensor.dtype.is_float else ():
        raw = peek(tensor, *block)
        values = raw if raw.dtype.kind == "f" else to_float32(raw, tensor.dtype)
        if np.isnan(values).any() if allow_infinity else not np.isfinite(values).all():
            return True
    return False
