"""From the path that a user typed to one tag folder."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools.errors import NotFoundError
from ckpttools.layouts.run_names import TRAINER_CHECKPOINT
from ckpttools.layouts.zero.files import is_shard_name, is_tag_folder
from ckpttools.storage.hub import with_own_name
from ckpttools.storage.source import list_folder
from ckpttools.storage.text import child_named, read_text
from ckpttools.wording import command, listed, natural_order

_SIGNS_OF_A_CHECKPOINT = ("latest", "trainer_state.json", "config.json", "adapter_config.json", "zero_to_fp32.py")


@dataclass(frozen=True)
class Located:
    tag_folder: Path
    folder: Path
    """The checkpoint around the tag folder, with `latest` and the config; the tag folder itself if it stands alone."""
    notes: tuple[str, ...] = ()


def locate_tag(path: Path, tag: str | None = None) -> Located:
    """`path` is a tag folder or a file in one, a folder of tags, or a run folder of those."""
    if not path.is_dir():
        if not (is_shard_name(path.name) or path.name == "latest"):
            raise _not_zero(path)
        path = path.parent
    if tags_in(path) or os.path.lexists(path / "latest"):
        return _choose_tag(path, tag)
    if is_tag_folder(path):
        return _given_tag_folder(path, tag)
    return _choose_checkpoint(path, tag)


def default_output(located: Located, label: str) -> Path:
    """Beside the checkpoint, under a name that Trainer's rotation of `checkpoint-*` passes over."""
    folder = with_own_name(located.folder)
    name = folder.name
    if located.tag_folder != located.folder and len(tags_in(located.folder)) > 1:
        name += f"-{located.tag_folder.resolve().name}"
    return folder.parent / f"{label}-{name}"


def holds_zero_checkpoint(folder: Path) -> bool:
    return is_tag_folder(folder) or bool(tags_in(folder) or _checkpoints_in(folder))


def tags_in(folder: Path) -> list[str]:
    return [child.name for child in _subfolders(folder) if is_tag_folder(child)]


def read_latest(folder: Path) -> str | None:
    latest = folder / "latest"
    return read_text(latest).strip() or None if latest.is_file() else None


def _subfolders(folder: Path) -> list[Path]:
    children = (child for child in list_folder(folder) if not child.name.startswith(".") and os.path.isdir(child))
    return sorted((child for child in children if os.access(child, os.R_OK)), key=lambda c: natural_order(c.name))


def _checkpoints_in(run: Path) -> list[Path]:
    return [child for child in _subfolders(run) if tags_in(child)]


def _given_tag_folder(folder: Path, tag: str | None) -> Located:
    absolute = Path(os.path.abspath(folder))
    if tag is not None and tag.strip().rstrip("/") != absolute.name:
        message = f"{folder} is itself a tag folder, so it has no tag {tag!r}."
        raise NotFoundError("tag_not_found", message, "Leave out `--tag`, or pass the folder above it.", folder)
    above = folder.parent if folder.name not in ("", "..") else absolute.parent
    for around in (above, folder.resolve().parent):
        if any((around / name).exists() for name in _SIGNS_OF_A_CHECKPOINT):
            return Located(folder, around)
    return Located(folder, folder)


def _choose_tag(folder: Path, tag: str | None) -> Located:
    tags = tags_in(folder)
    choose = f"Choose one with `--tag`: {listed(reversed(tags), 20)}." if tags else "Copy its tag folder too."
    if tag is not None:
        chosen = folder / tag.strip()
        if not is_tag_folder(chosen):
            raise NotFoundError("tag_not_found", f"{folder} has no tag {tag!r}.", choose, chosen)
        return Located(chosen, folder)
    if (named := read_latest(folder)) is not None:
        chosen = child_named(folder, named, folder / "latest")
        if not is_tag_folder(chosen):
            message = f"{folder / 'latest'} names {named[:200]!r}, but {folder} has no such checkpoint."
            raise NotFoundError("tag_not_found", message, choose, folder / "latest")
        others = [other for other in tags if other != chosen.name]
        note = f"Using {chosen}, which `latest` names. Other tags: {listed(reversed(others))}."
        return Located(chosen, folder, (note,) if others else ())
    if len(tags) != 1:
        message = f"{folder} has {len(tags)} tags, and no `latest` file names one."
        raise NotFoundError("ambiguous_tag", message, choose, folder)
    return Located(folder / tags[0], folder, (f"No `latest` file names a tag; using the only one, {tags[0]}.",))


def _choose_checkpoint(run: Path, tag: str | None) -> Located:
    checkpoints = _checkpoints_in(run)
    if not checkpoints:
        raise _not_zero(run)
    candidates = [child for child in checkpoints if tag is None or is_tag_folder(child / tag.strip())]
    numbered = [child for child in _subfolders(run) if TRAINER_CHECKPOINT.fullmatch(child.name)]
    if tag is None and set(numbered) & set(checkpoints):
        chosen, why = numbered[-1], "the newest checkpoint"
        if chosen not in checkpoints:
            earlier = [child for child in numbered if child in checkpoints][-1]
            message = f"{chosen}, the newest checkpoint, has no ZeRO shards: its save did not finish."
            fix = f"Use an earlier one: {command('ckpt', 'zero-to-fp32', earlier)}."
            raise NotFoundError("not_found", message, fix, chosen)
    elif len(candidates) == 1:
        chosen, why = candidates[0], "the only checkpoint" + (" with that tag" if tag else "")
    else:
        having = f" with the tag {tag!r}" if tag else ""
        fix = f"Pass one of: {listed(reversed(candidates or checkpoints), 20)}."
        raise NotFoundError("ambiguous_tag", f"{run} holds {len(candidates)} checkpoints{having}.", fix, run)
    located = _choose_tag(chosen, tag)
    return replace(located, notes=(f"Using {chosen}, {why} in {run}.", *located.notes))


def _not_zero(path: Path) -> NotFoundError:
    return NotFoundError(
        "not_zero",
        f"{path} is not a DeepSpeed checkpoint: no *_model_states.pt or *_optim_states.pt files were found.",
        f"Pass the folder that holds `latest`. For other kinds, use {command('ckpt', 'convert', path, 'out')}.",
        path,
    )
