"""What is wrong with one file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ckpttools.errors import CkptError
from ckpttools.fixes import RunCommand
from ckpttools.formats.scan import Advance
from ckpttools.formats.survey import Survey, extent_of, survey_file
from ckpttools.formats.tree import listed_buffers
from ckpttools.log import Entry
from ckpttools.models.file_roles import must_hold_tensors
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.finite import holds_non_finite, may_be_infinite, non_finite_entry
from ckpttools.wording import counted, listed

Repair = Callable[[str], RunCommand]
"""Given a sentence, returns the advice to repair the file or the checkpoint around it."""

_UNSETTLED = "The file has no checksum to settle it: compare its SHA-256 with its original's."
_TRY_ITS_LIBRARY = "Check it by loading it with the library that wrote it."


def examine_file(
    file: SourceFile, repair: Repair, *, is_named: bool, quick: bool, advance: Advance | None
) -> tuple[Survey | None, list[Entry]]:
    """Survey a file, and return that with the findings. `is_named` says that the user asked for this very file."""
    try:
        survey = survey_file(file, quick=quick, advance=advance)
        unchecked = [Entry("warning", "unchecked", text, _TRY_ITS_LIBRARY, file.path) for text in survey.unchecked]
        return survey, [*_damage(survey, repair), *_non_finite(survey), *unchecked]
    except CkptError as error:
        entry = Entry.of(error)
        if error.code == "unknown_format" and not (is_named or must_hold_tensors(file.path.name)):
            message = f"{file.path} is in a format that ckpt does not read, and was not checked."
            entry = replace(entry, level="warning", code="unchecked", message=message, fix=_TRY_ITS_LIBRARY)
        return None, [entry]


def _damage(survey: Survey, repair: Repair) -> Iterator[Entry]:
    path, total, lost = survey.file.path, len(survey.tensors), survey.lost_names()
    toll = f"{len(lost):,} of its {counted(total, 'tensor')} lost: {listed(lost, 3)}" if lost else "no tensor is lost"

    def damage(code: str, message: str, *, is_lossless: bool = False) -> Entry:
        sentence = "Run {}." if is_lossless else "Copy the file again if you can. Otherwise {} saves what is left."
        return Entry("error", code, message, repair(sentence), path)

    if survey.is_cut:
        yield damage("truncated", f"{path} is truncated at {survey.file.size:,} bytes; {toll}.")
    elif survey.lost_directory:
        message = f"{path} has a zip directory that is lost, damaged or buried under stray bytes; {toll}."
        yield damage("truncated", message, is_lossless=not lost)
    elif survey.trailing_bytes:
        message = f"{path} has {survey.trailing_bytes:,} stray bytes at its end; {toll}."
        entry = damage("trailing_bytes", message, is_lossless=True)
        # torch looks a little way back for its directory.
        yield replace(entry, level="warning") if survey.format == "torch-zip" else entry
    if survey.corrupt:
        names = listed(sorted(record.name for record in survey.corrupt), 3)
        yield damage(
            "crc_mismatch", f"{path} has bytes that were changed or zeroed after it was saved, in {names}; {toll}."
        )
    for hole in sorted(set(survey.holes.values()), key=lambda hole: (not hole.is_certain, hole.start))[:3]:
        names = listed((name for name, tensor in survey.tensors.items() if survey.holes.get(tensor) == hole), 3)
        message = f"{path} holds only zeros from byte {hole.start:,} to {hole.end:,}, in {names}."
        yield damage("zeroed", message) if hole.is_certain else Entry("warning", "zeroed", message, _UNSETTLED, path)
    if survey.blank:
        yield Entry("warning", "zeroed", f"{path} holds only zeros in {listed(survey.blank, 3)}.", _UNSETTLED, path)


def _non_finite(survey: Survey) -> Iterator[Entry]:
    buffers = {f"module.{name}" for name in listed_buffers(survey.tree)}
    names = [
        name
        for name, tensor in (survey.tensors.items() if survey.non_finite else ())
        if extent_of(tensor)[0] in survey.non_finite
        and not survey.why_lost(tensor)
        and holds_non_finite(tensor, allow_infinity=may_be_infinite(name, tensor, is_buffer=name in buffers))
    ]
    if names:
        yield non_finite_entry(survey.file.path, names)
