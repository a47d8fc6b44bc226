"""A DCP folder as one model: `.metadata` says where each chunk of each tensor lies."""

from __future__ import annotations

import re
from itertools import takewhile
from operator import eq
from pathlib import Path

from ckpttools.errors import NotFoundError, UnsupportedError, damaged
from ckpttools.fixes import RunCommand, UseOption, worded
from ckpttools.formats.survey import survey_file
from ckpttools.formats.zip_read import LOCAL_SIGNATURE
from ckpttools.layouts.dcp.index import METADATA, SAVE_AGAIN, Index
from ckpttools.log import Log
from ckpttools.models.model import Model, Origin
from ckpttools.models.trainers.torchtitan import torchtitan_form
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.finite import diverged_names
from ckpttools.wording import counted, listed

RANK_METADATA = re.compile(r"__\d+\.metadata")
EVERYTHING = "."
"""As a key, all tensors under their full names."""

_MODEL_CONTAINER = re.compile(r"(model|module|net|network)?_?(state|state_dict)?", re.IGNORECASE)
_NOT_THE_MODEL = re.compile(r"optim|sched|rng|random|loader|scaler|train_state|^opt$|^ema", re.IGNORECASE)
_PARAMETER = re.compile(r"(?<![^.])(weight|bias)$")

Container = tuple[str, ...]


def read_index(folder: Folder) -> Index:
    if METADATA not in folder and any(map(RANK_METADATA.fullmatch, folder.names)):
        message = f"{folder.path} was saved with use_collectives=False, so each rank has metadata of its own."
        raise UnsupportedError("unsupported", message, SAVE_AGAIN, folder.path)
    if METADATA not in folder:
        path = folder.path / METADATA
        message = f"{path} is missing. It is written last, and `cp *` passes over it because it is hidden."
        raise NotFoundError("missing_file", message, "Copy it too, or use an earlier checkpoint.", path)
    return Index(folder)


def read_dcp(index: Index, key: str | None, log: Log) -> Model:
    """Read the model's weights without the name of their container, or whatever lies under the dotted `key`."""
    paths, folder = index.paths, index.path.parent
    container = _choose_container(list(paths.values()), key, folder)
    chosen = {name: path for name, path in paths.items() if path[: len(container)] == container}
    if key is None and not container:  # The model lies at the top, beside the containers of everything else.
        chosen = {name: path for name, path in chosen.items() if len(path) == 1}
    tensors = index.tensors(chosen)
    renamed = {".".join(path[len(container) :]): tensors[name] for name, path in chosen.items()}
    if len(renamed) != len(chosen):
        raise damaged(index.path, "gives two tensors the same name")
    ranks = {match[1] for path in index.files if (match := re.match(r"__(\d+)_", path.name))}
    _name_the_rest([path for name, path in paths.items() if name not in chosen], container, log, is_asked=bool(key))
    details = {"container": ".".join(container) or None, "world_size": len(ranks)}
    origin = Origin("dcp", folder, (index.path, *sorted(index.files)), details=details, shards="FSDP")
    return Model(renamed, origin, native=torchtitan_form(renamed) if key != EVERYTHING else None)


def model_names(index: Index) -> dict[str, str]:
    """Return the names that the model's tensors have in the model, or nothing if it is unclear which they are."""
    try:
        container = _choose_container(list(index.paths.values()), None, index.path.parent)
    except NotFoundError:
        return {}
    inside = (item for item in index.paths.items() if item[1][: len(container)] == container)
    return {name: ".".join(path[len(container) :]) for name, path in inside if container or len(path) == 1}


def check_other_state(index: Index, *, quick: bool) -> list[str]:
    """Raise if an entry that is no tensor, such as a scheduler's state, is damaged. Returns those that hold NaN."""
    sections, diverged = index.other_entries(), []
    for name, section in () if quick else sections.items():
        survey = survey_file(section) if section.head(len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE else None
        if survey is None or not survey.is_sound:
            raise damaged(section.path, f"is damaged at byte {section.start:,}, where {METADATA} puts {name!r}")
        diverged += [name] if survey.non_finite and diverged_names(survey.tensors) else []
    return diverged


def _name_the_rest(paths: list[Container], taken: Container, log: Log, *, is_asked: bool) -> None:
    """Name what lies beside the container that was taken. Weights that nobody chose to leave out get a warning."""

    def branch(path: Container) -> str:
        shared = sum(1 for _ in takewhile(bool, map(eq, path, taken)))
        return ".".join(path[: shared + 1])

    def is_weight(path: Container) -> bool:
        return bool(_PARAMETER.search(path[-1])) and not any(map(_NOT_THE_MODEL.search, path[:-1]))

    for is_doubtful, tell in ((False, log.note), (True, log.warn)):
        if rest := [path for path in paths if is_doubtful == (is_weight(path) and not is_asked)]:
            what = counted(len(rest), "weight" if is_doubtful else "tensor")
            message = f"Left out {what} under {listed(dict.fromkeys(map(branch, rest)))}."
            tell(message, UseOption("{} takes everything.", "key", EVERYTHING))


def _choose_container(paths: list[Container], key: str | None, folder: Path) -> Container:
    containers = list(dict.fromkeys(path[:-1] for path in paths))
    if key == EVERYTHING:
        return ()
    if key is not None:
        prefixes = (container[:length] for container in containers for length in range(1, len(container) + 1))
        candidates = list(dict.fromkeys(prefix for prefix in prefixes if ".".join(prefix) == key))
    else:
        plausible = [container for container in containers if not any(map(_NOT_THE_MODEL.search, container))]
        candidates = [c for c in plausible if c and _MODEL_CONTAINER.fullmatch(c[-1])] or plausible
        candidates = [c for c in candidates if not any(c != other == c[: len(other)] != () for other in candidates)]
    if len(candidates) == 1:
        return candidates[0]
    problem = f"has nothing under {key!r}" if key else "does not show which of its parts is the model"
    choices = listed(dict.fromkeys(".".join(container[:2]) or EVERYTHING for container in candidates or containers), 10)
    elsewhere = worded(
        RunCommand(f"Take one part out first, with {{}}: {choices}.", "convert", (folder, "out", "--key", "KEY"))
    )
    fix = UseOption(f"Choose with {{}}: {choices}.", "key", otherwise=elsewhere)
    raise NotFoundError("ambiguous", f"{folder} {problem}.", fix, folder)
