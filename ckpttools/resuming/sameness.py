"""Telling whether two launches are of one training, and naming what differs between them."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ckpttools.resuming.changes import Changes
from ckpttools.resuming.hook.flags import flags_and_values
from ckpttools.wording import listed

_NAMES_THIS_NODE = r"node[-_]rank|machine[-_]rank|local[-_]addr"
_NAMES_THE_MEETING = r"rdzv[-_](endpoint|id)|master[-_](addr|port)|main[-_]process[-_](ip|port)|hostfile|nodelist"
_SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".gin", ".py", ".sh")
_LARGEST_SETTINGS_BYTES = 1_000_000


def _without(pattern: str, words: Sequence[str]) -> list[str]:
    pairs = zip(words, flags_and_values(words), strict=True)
    return [flag if re.fullmatch(f"-*({pattern})", flag, re.IGNORECASE) else word for word, (flag, _) in pairs]


def on_any_node(words: Sequence[str]) -> list[str]:
    """Return the command without what differs between the nodes of one job."""
    return _without(_NAMES_THIS_NODE, words)


def in_any_job(words: Sequence[str]) -> list[str]:
    """Return the command without what differs between requeues."""
    return _without(f"{_NAMES_THIS_NODE}|{_NAMES_THE_MEETING}", words)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:16]


def scheduler_job() -> str | None:
    """Return the id that a job keeps through its requeues."""
    return os.environ.get("CKPT_JOB_ID") or os.environ.get("SLURM_JOB_ID")


def named_files(words: Sequence[str], cwd: Path) -> dict[str, str]:
    """Return a digest of each script and config file that the command names."""
    digests = {}
    for _, value in flags_and_values(words):
        with suppress(OSError):
            path = cwd / value
            if path.suffix in _SETTINGS_SUFFIXES and path.is_file() and path.stat().st_size <= _LARGEST_SETTINGS_BYTES:
                digests[value] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return digests


def changed_words(before: Sequence[str], now: Sequence[str]) -> str:
    def by_flag(words: Sequence[str]) -> dict[str, str]:
        values: dict[str, str] = {}
        for flag, value in flags_and_values(in_any_job(words)):
            if value.startswith("-") and not flag:  # A flag, which is named below.
                continue
            name = flag or "the other words"
            values[name] = f"{values.get(name, '')} {value}".strip()
        return values

    # Only the names, since a value may be a token and this goes to logs and chats.
    was, given = by_flag(before), by_flag(now)
    flags = {word.partition("=")[0] for word in {*in_any_job(before)} ^ {*in_any_job(now)} if word.startswith("-")}
    return listed(sorted(flags | {name for name in was | given if was.get(name) != given.get(name)}), 20)


def changed_files(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    return listed((name for name in before if now.get(name, before[name]) != before[name]), 20)


def left_to_the_script(settings: Mapping[str, str], changes: Changes) -> dict[str, str]:
    """Return the settings without those that ckpt's own changes decide."""
    decided = {
        r"precision|fp16|bf16|dtype": changes.precision,
        r"batch|accumulation": changes.split_batch > 1 or changes.global_batch,
        r"checkpointing": changes.gradient_checkpointing,
    }
    patterns = [pattern for pattern, is_changed in decided.items() if is_changed]
    return {name: value for name, value in settings.items() if not any(re.search(one, name) for one in patterns)}


def changed_settings(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    changed = (name for name in sorted(before.keys() & now.keys()) if before[name] != now[name])
    return listed((f"{name} from {before[name]} to {now[name]}" for name in changed), 20)
