"""The files that name a run's current save: DeepSpeed's `latest`, and the tracker of verl and Megatron."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import CkptError, DamagedError, NotFoundError
from ckpttools.fixes import Fix, UseOption
from ckpttools.layouts import Weights, advise_repair
from ckpttools.log import Entry, Log
from ckpttools.storage.catalog import Folder
from ckpttools.storage.text import read_text
from ckpttools.wording import listed

LATEST = "latest"
POINTERS = (LATEST, "latest_universal")
TRACKER = "latest_checkpointed_iteration.txt"


def tracked_step(run: Folder) -> int | None:
    """Return the step that the trainer would resume from. It writes that once a save is complete."""
    text = _named_in(run, TRACKER) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def latest_path(folder: Folder) -> Path:
    """Return `latest`, or the file that `ds_to_universal` writes if its output is all that is left of that tag."""
    if POINTERS[1] not in folder:
        return folder.path / LATEST
    plain, universal = (_named_in(folder, name) for name in POINTERS)
    is_replaced = universal and (not plain or (not folder.has_folder(plain) and universal.startswith(f"{plain}_")))
    return folder.path / POINTERS[bool(is_replaced)]


def _named_in(folder: Folder, name: str) -> str | None:
    with suppress(DamagedError, NotFoundError):  # Whoever needs the tag reports that.
        return read_text(folder.file(name)).strip() if name in folder.file_names else None
    return None


def read_latest(folder: Folder) -> str | None:
    """Return the tag that the folder's `latest` names, if it has such a file and that is not empty."""
    name = latest_path(folder).name
    return read_text(folder.file(name)).strip() or None if name in folder.file_names else None


def choose_tag(folder: Folder, tags: Sequence[Weights], asked: str | None, log: Log) -> Weights:
    """Return the tag that was asked for, else the one that `latest` names, else the only one."""
    by_path = {tag.path: tag for tag in tags}
    if folder.path in by_path:
        if asked is not None and asked.strip().rstrip("/") != folder.name:
            message = f"{folder.path} is itself a tag folder, so it has no tag {asked!r}."
            fix = UseOption("Leave out {}, or pass the folder above it.", "tag")
            raise NotFoundError("tag_not_found", message, fix, folder.path)
        return by_path[folder.path]
    names = listed((tag.path.name for tag in reversed(tags)), 20)
    choose: Fix = UseOption(f"Choose one with {{}}: {names}.", "tag", otherwise=f"Pass the folder of one: {names}.")
    choose = choose if tags else "Copy its tag folder too."
    if asked is not None:
        if (chosen := by_path.get(folder.path / asked.strip())) is None:
            raise NotFoundError("tag_not_found", f"{folder.path} has no tag {asked!r}.", choose, folder.path / asked)
        return chosen
    latest = latest_path(folder)
    if (named := read_latest(folder)) is not None:
        if (chosen := by_path.get(folder.path_named(named, latest))) is None:
            message = f"{latest} names {named[:200]!r}, but {folder.path} has no such checkpoint."
            raise NotFoundError("tag_not_found", message, choose, latest)
        if others := [tag.path.name for tag in reversed(tags) if tag is not chosen]:
            log.note(f"Using {chosen.path}, which `latest` names. Other tags: {listed(others)}.")
        return chosen
    if len(tags) != 1:
        message = f"{folder.path} has {len(tags)} tags, and no `latest` file names one."
        raise NotFoundError("ambiguous_tag", message, choose, folder.path)
    log.note(f"No `latest` file names a tag; using the only one, {tags[0].path.name}.")
    return tags[0]


def latest_findings(folder: Folder, allowed: Sequence[Path]) -> Iterator[Entry]:
    """Yield what is wrong with `latest`, which may rightly name any of the allowed tags. The last is the best."""
    path = latest_path(folder)

    def fix() -> Fix:
        if not allowed:
            return "Use another run."
        return f"Write {allowed[-1].name} into it,", advise_repair("or make a corrected copy with {}.", folder)

    try:
        named = read_latest(folder)
    except CkptError as error:
        yield Entry("error", "wrong_latest", error.message, fix(), path)
        return
    if named is None:
        message = f"{path} is missing or empty, so DeepSpeed would silently start from step 0."
        yield Entry("warning", "wrong_latest", message, fix(), path)
    elif named not in (tag.name for tag in allowed):
        problem = "a bad checkpoint" if folder.has_folder(named) else "a folder that is not there"
        yield Entry("error", "wrong_latest", f"{path} names {named[:200]!r}, {problem}.", fix(), path)
    elif folder.file(path.name).head(4096).strip() != named.encode():
        message = f"{path} starts with a byte-order mark, which DeepSpeed takes for part of the tag."
        yield Entry("warning", "wrong_latest", message, fix(), path)
