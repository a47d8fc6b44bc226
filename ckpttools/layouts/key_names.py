"""Choosing and renaming a state dict's keys."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ckpttools.errors import MismatchError
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.tensors.lazy import TensorMap
from ckpttools.wording import counted, listed

# What torch.compile, DDP and Lightning put around a model; several can stack.
_WRAPPERS = ("_orig_mod.", "module.", "_forward_module.")


def select_keys(checkpoint: Checkpoint, exclude: Sequence[str], strip_prefix: str | None) -> Checkpoint:
    """Drop the keys that match a pattern of `exclude`, then take the prefix off all that remain."""
    names, notes = list(checkpoint.tensors), list(checkpoint.notes)
    for pattern in [exclude] if isinstance(exclude, str) else exclude:
        dropped = {name for name in names if fnmatchcase(name, pattern)}
        if not dropped:
            message = f"No key of {checkpoint.path} matches `--exclude` {pattern!r}."
            raise MismatchError("no_match", message, f"Keys look like {listed(names, 3)}.", checkpoint.path)
        names = [name for name in names if name not in dropped]
        notes.append(f"Excluded {counted(len(dropped), 'tensor')}: {listed(sorted(dropped))}.")
    prefix = f"{strip_prefix.strip().removesuffix('.')}." if strip_prefix else ""
    if outside := [name for name in names if not name.startswith(prefix)]:
        fix = "Check the prefix."
        if len(outside) < len(names):
            first, dot, _ = outside[0].partition(".")
            fix = f"Leave those out with `--exclude {shlex.quote(first + (dot and '.*'))}`, or check the prefix."
        message = f"{len(outside)} of the {len(names)} keys of {checkpoint.path} lack {prefix!r}: {listed(outside, 3)}."
        raise MismatchError("no_match", message, fix, checkpoint.path)
    return replace(
        checkpoint,
        tensors={name.removeprefix(prefix): checkpoint.tensors[name] for name in names},
        frozen=frozenset(name.removeprefix(prefix) for name in checkpoint.frozen if name.startswith(prefix)),
        buffers=frozenset(name.removeprefix(prefix) for name in checkpoint.buffers if name.startswith(prefix)),
        notes=notes,
    )


def wrapper_prefix(names: Sequence[str]) -> str | None:
    """The prefix that a wrapper seems to have put on every key of a whole model's state dict."""
    prefix = ""
    while names:
        first, dot, _ = names[0].removeprefix(prefix).partition(".")
        longer = prefix + first + dot
        if not dot or not all(name.startswith(longer) for name in names):
            break
        # One module's own parts, or a list of layers, are no wrapper.
        if not any("." in (rest := name.removeprefix(longer)) and not rest[0].isdigit() for name in names):
            break
        prefix = longer
        if first + dot not in _WRAPPERS and not names[0].removeprefix(prefix).startswith(_WRAPPERS):
            break
    return prefix or None


def placeholder_names(tensors: TensorMap) -> list[str]:
    """ZeRO-3 leaves these where a parameter was not gathered before saving."""
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,) and tensor.dtype.is_float]
    return empty if any("weight" in name or "lora_" in name for name in empty) else []
