"""Finding the checkpoints of a run, from names alone where possible."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.tree import mapping_of
from ckpttools.health.report import Framework
from ckpttools.layouts.dcp import is_dcp_folder
from ckpttools.layouts.run_names import TRAINER_CHECKPOINT, TRAINER_STATE, random_states
from ckpttools.layouts.zero.files import is_tag_folder, list_tag
from ckpttools.layouts.zero.locate import read_latest, tags_in
from ckpttools.storage.source import list_folder
from ckpttools.storage.text import child_named, read_json_object
from ckpttools.wording import natural_order

_SIGNS_OF_TRAINER = {TRAINER_STATE, "training_args.bin", "scheduler.pt"}
_STEP_IN_NAME = re.compile(r"(?:step|checkpoint)[-_=]?([0-9]{1,18})")


@dataclass(frozen=True)
class Save:
    step: int
    path: Path
    framework: Framework
    tag_folder: Path | None = None


def find_saves(path: Path) -> list[Save]:
    """Oldest first. `path` is a run or one checkpoint; for anything else the list is empty."""
    if not path.is_dir():
        return []
    own = _as_save(path)
    if own is not None and (own.framework != "trainer" or _is_trainer_checkpoint(path)):
        return [own]
    saves = _saves_in(path)
    if not saves and (path / "checkpoints").is_dir():
        saves = _saves_in(path / "checkpoints")
    with suppress(CkptError):
        if (named := read_latest(path)) and not os.path.lexists(gone := child_named(path, named, path / "latest")):
            saves.append(Save(_step_in(named) or max((s.step + 1 for s in saves), default=0), gone, "deepspeed", gone))
    return sorted(saves, key=lambda save: (save.step, natural_order(save.path.name)))


def _saves_in(run: Path) -> list[Save]:
    saves = []
    for child in list_folder(run):
        # A mended copy stands in for a checkpoint only when the user names it.
        if child.name.startswith((".", "repaired-")):
            continue
        if child.suffix == ".ckpt" and not child.is_dir():
            saves.append(Save(_step_in(child.name) or _recorded_step(child), child, "lightning"))
        elif child.is_dir() and os.access(child, os.R_OK):
            if save := _as_save(child):
                saves.append(save)
            elif tag := _tag_of(child):
                saves.append(Save(_step_in(child.name) or _step_of_tag(tag), child, "deepspeed", tag))
            elif re.fullmatch(r"global_step\d+", child.name):  # A save that died before its first file.
                saves.append(Save(_step_of_tag(child), child, "deepspeed", child))
    return saves


def _as_save(folder: Path) -> Save | None:
    if is_tag_folder(folder):
        return Save(_step_of_tag(folder), folder, "deepspeed", folder)
    name, names = folder.resolve().name, [child.name for child in list_folder(folder)]
    framework: Framework
    if random_states(names, "accelerate") or (TRAINER_STATE not in names and "optimizer.bin" in names):
        framework = "accelerate"
    elif "latest" in names and TRAINER_CHECKPOINT.fullmatch(name) and not _SIGNS_OF_TRAINER & set(names):
        framework = "deepspeed"  # A loop of the user's own that borrows Trainer's folder names.
    elif _is_trainer_checkpoint(folder) or TRAINER_CHECKPOINT.fullmatch(folder.name):
        framework = "trainer"
    elif name.endswith(".ckpt") and tags_in(folder):
        framework = "lightning"
    elif is_dcp_folder(folder) and not re.search("model|optim", name):
        framework = "dcp"
    elif re.fullmatch(r"(step|checkpoint|epoch)_\d+", name) and not tags_in(folder):
        framework = "accelerate"
    else:
        return None
    tag = _tag_of(folder)
    step = _trainer_step(folder) if framework == "trainer" else None
    step = step or _step_in(name) or (_step_of_tag(tag) if tag else _last_number(name))
    return Save(step, folder, framework, tag)


def _is_trainer_checkpoint(folder: Path) -> bool:
    """A run folder can hold trainer_state.json and the final model too, but no optimizer or random state."""
    names = [child.name for child in list_folder(folder)]
    if any(map(TRAINER_CHECKPOINT.fullmatch, names)):
        return False
    has_state = random_states(names, "trainer") or {"optimizer.pt", "scheduler.pt"} & set(names)
    return bool(TRAINER_CHECKPOINT.fullmatch(folder.resolve().name) or (TRAINER_STATE in names and has_state))


def _tag_of(folder: Path) -> Path | None:
    tags = tags_in(folder)
    with suppress(CkptError):
        if (named := read_latest(folder)) in tags:
            return folder / str(named)
    return folder / tags[-1] if tags else None


def _step_in(name: str) -> int | None:
    return int(match[1]) if (match := _STEP_IN_NAME.search(name)) else None


def _last_number(name: str) -> int:
    return int([0, *re.findall(r"[0-9]{1,18}", name)][-1])


def _trainer_step(folder: Path) -> int | None:
    if (step := _step_in(folder.name)) is None:
        with suppress(CkptError):
            recorded = read_json_object(folder / TRAINER_STATE).get("global_step")
            return recorded if type(recorded) is int else None
    return step


def _step_of_tag(tag: Path) -> int:
    if (step := _step_in(tag.resolve().name)) is not None:
        return step
    with suppress(CkptError):
        if model_file := list_tag(tag).of_mp_rank(0).model.get(0):
            return _recorded_step(model_file)
    return _last_number(tag.name)


def _recorded_step(file: Path) -> int:
    with suppress(CkptError):
        top = mapping_of(read_torch_file(file).tree)
        return next((top[key] for key in ("global_step", "global_steps") if type(top.get(key)) is int), 0)
    return 0
