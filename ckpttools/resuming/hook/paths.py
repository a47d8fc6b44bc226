"""Pointing paths and command lines at the new run folder."""

from __future__ import annotations

import os
import re
import sys
from typing import Sequence

from .flags import flags_and_values
from .settings import Settings

TENSOR_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
_LAUNCHER_WORD = re.compile(r"accelerate|launch|deepspeed|ds|torchrun|srun|mpirun|env|(ba)?sh|run|python[\d.]*")
_NAMES_AN_INPUT = re.compile(r"name|data|token|cache|config|pythonpath|^-*(model|m)$")
_NAMES_A_SETTING = re.compile(r"steps|limit|strategy|every|interval|type|precision|runs$")
_NAMES_A_FOLDER = re.compile(r"out|dir|path|folder|save|load|resume|ckpt|checkpoint|root|run|exp|log|^-.$")
_RESUMES = re.compile(r"resume|load|restore|from")
_NAMES_THE_OUTPUT = re.compile(r"^(?!.*(init|pretrain|base|teacher|saved)).*(out|save)")
_NAMES_ONE_SAVE = re.compile(r"(step|checkpoint|ckpt|epoch|iter)s?[-_=]?\d+$", re.IGNORECASE)
_RANK = re.compile(r"(?<![a-z])rank[-_=]?(\d{1,9})", re.IGNORECASE)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def rank_in(name: str) -> int | None:
    """The rank whose own file this is, as in `ckpt_rank1.pt`."""
    return int(match[1]) if (match := _RANK.search(name)) else None


def is_one_save(folder: str) -> bool:
    """Whether DeepSpeed's `save_dir` is a checkpoint. A run can have such a name too, as in `--output sft-epoch3`."""
    return bool(_NAMES_ONE_SAVE.search(folder)) and not _flags_that_name(folder)


def run_around(checkpoint: str) -> str:
    """The run that holds a checkpoint. A script that is given `out` may save under `out/checkpoints`."""
    folder = os.path.dirname(os.path.realpath(checkpoint))
    outer, name = os.path.split(folder)
    is_below_run = name == "checkpoints" and _flags_that_name(outer) and not _flags_that_name(folder)
    return outer if is_below_run and not is_within(os.getcwd(), outer) else folder


def is_named_as_output(folder: str) -> bool:
    return any(_NAMES_THE_OUTPUT.search(flag) for flag in _flags_that_name(folder))


def _flags_that_name(folder: str) -> list[str]:
    """Where this process's command line names the folder, other than as a checkpoint to resume from."""
    return [
        flag
        for flag, value in flags_and_values(sys.argv[1:])
        if value and not _RESUMES.search(flag) and os.path.realpath(os.path.expanduser(value)) == folder
    ]


def in_new_run(path: str, settings: Settings) -> str | None:
    """Where `path` belongs now, or None if it has nothing to do with this run."""
    if settings.run is None:
        return None
    real = os.path.realpath(os.path.expanduser(path))
    # The innermost folder decides, since one run may lie inside another.
    for folder in sorted([settings.run, *settings.earlier_runs], key=len, reverse=True):
        if is_within(real, folder):
            return settings.run + real[len(folder) :]
    return None


def redirect_arguments(words: Sequence[str], cwd: str, settings: Settings) -> list[str]:
    """Replace each argument that names an earlier run or one of its checkpoints. `words[0]` is the program."""
    result = list(words[:1])
    for word, (flag, value) in zip(words[1:], flags_and_values(words[1:])):
        is_launcher = not flag and _LAUNCHER_WORD.fullmatch(word)
        written_flag = word[: len(word) - len(value)]
        result.append(word if is_launcher else written_flag + _redirected(flag, value, cwd, settings))
    return result


def _redirected(flag: str, value: str, cwd: str, settings: Settings) -> str:
    if not value or "\0" in value or settings.run is None or settings.checkpoint is None:
        return value
    flag = flag.lower()
    if _NAMES_AN_INPUT.search(flag) and not re.search("out|save|resume", flag):
        return value
    # A run folder may be called `fp16` or `20`, so a bare word counts only where a folder is expected.
    if flag and os.sep not in value and (_NAMES_A_SETTING.search(flag) or not _NAMES_A_FOLDER.search(flag)):
        return value
    real = os.path.realpath(os.path.join(cwd, os.path.expanduser(value)))
    moved = in_new_run(real, settings)
    folder, name = os.path.split(settings.checkpoint)
    # In place, the checkpoint that the command names may have been moved aside.
    if moved is None or (moved == real and not (settings.in_place and _RESUMES.search(flag))):
        return value
    if moved in (settings.run, folder):
        return moved
    if os.path.dirname(moved) == folder and _is_checkpoint_name(os.path.basename(moved), name, settings):
        # A later line of a shell script may ask for a checkpoint that the resumed training has saved by then.
        return moved if os.path.isdir(moved) and not _RESUMES.search(flag) else settings.checkpoint
    return value


def _is_checkpoint_name(name: str, chosen: str, settings: Settings) -> bool:
    """The checkpoint that a command names may have been rotated away since."""
    return name in settings.checkpoint_names or re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", chosen)


def remove_links(folder: str) -> None:
    """A save into the staged checkpoint would otherwise write through its links, into the originals."""
    if os.path.islink(folder) and os.path.isfile(folder):
        os.unlink(folder)
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            if os.path.islink(path):
                os.unlink(path)
