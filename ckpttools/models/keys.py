"""Choosing and renaming a state dict's keys."""

from __future__ import annotations

import glob
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile

from ckpttools.errors import MismatchError
from ckpttools.fixes import Fix, UseOption
from ckpttools.log import Log
from ckpttools.models.model import Model
from ckpttools.models.parts import require_own_tensors
from ckpttools.wording import counted, listed

# What torch.compile, DDP and Lightning put around a model; several can stack.
_WRAPPERS = ("_orig_mod.", "module.", "_forward_module.")


def renamed(model: Model, new_name: Callable[[str], str | None]) -> Model:
    """Return the model with each key changed, or dropped where `new_name` gives None.

    Raises if two different tensors would get one name.
    """
    sources: dict[str, str] = {}
    for name, tensor in model.tensors.items():
        if (new := new_name(name)) is not None and model.tensors[sources.setdefault(new, name)] is not tensor:
            raise colliding_keys(model, sources[new], name, new)
    return replace(
        model,
        tensors={new: model.tensors[old] for new, old in sources.items()},
        roles={new: model.roles[old] for new, old in sources.items() if old in model.roles},
    )


def colliding_keys(model: Model, first: str, second: str, target: str) -> MismatchError:
    """Return the error for two keys that would both become `target`."""
    endings = zip(reversed(first.split(".")), reversed(second.split(".")), strict=False)
    shared = list(takewhile(lambda pair: pair[0] == pair[1], endings))
    prefixes = [".".join(key.split(".")[: -len(shared) or None]) for key in (first, second)]
    message = f"{model.path} holds both {first!r} and {second!r}, which would both become {target!r}."
    return MismatchError("key_collision", message, choose_between(prefixes), model.path)


def choose_between(prefixes: Sequence[str]) -> Fix:
    """Return the advice for keeping the keys under one of several prefixes."""
    droppable = [
        prefix for prefix in prefixes if not any(f"{o}.".startswith(f"{prefix}.") for o in prefixes if o != prefix)
    ]
    pattern = glob.escape([prefix for prefix in droppable or prefixes if prefix][-1]) + ".*"
    return UseOption("Leave out all but the one that is meant, as in {}.", "exclude", pattern)


def without_keys(model: Model, patterns: Sequence[str], log: Log) -> Model:
    """Drop the keys that match one of the shell patterns."""
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        require_own_tensors(model, "exclude")
        dropped = {name for name in model.tensors if fnmatchcase(name, pattern)}
        if not dropped:
            message = f"No key of {model.path} matches {pattern!r}."
            fix = (f"Keys look like {listed(model.tensors, 3)}.", UseOption("Check {}.", "exclude"))
            raise MismatchError("no_match", message, fix, model.path)
        model = replace(model, tensors={name: t for name, t in model.tensors.items() if name not in dropped})
        log.note(f"Excluded {counted(len(dropped), 'tensor')}: {listed(sorted(dropped))}.")
    return model


def without_prefix(model: Model, typed_prefix: str | None) -> Model:
    """Take the prefix off every key. Raises if a key lacks it."""
    if not typed_prefix:
        return model
    require_own_tensors(model, "strip_prefix")
    prefix = f"{typed_prefix.strip().removesuffix('.')}."
    if outside := [name for name in model.tensors if not name.startswith(prefix)]:
        fix: Fix = "Check the prefix."
        if len(outside) < len(model.tensors):
            pattern = _pattern_apart_from(prefix, outside[0])
            fix = UseOption("Leave those out with {}, or check the prefix.", "exclude", pattern)
        message = (
            f"{len(outside)} of the {len(model.tensors)} keys of {model.path} lack {prefix!r}: {listed(outside, 3)}."
        )
        raise MismatchError("no_match", message, fix, model.path)
    return renamed(model, lambda name: name.removeprefix(prefix))


def _pattern_apart_from(prefix: str, key: str) -> str:
    """Return the widest pattern of whole name parts that matches `key`, and no key under `prefix`."""
    starts = (key[: index + 1] for index, letter in enumerate(key) if letter == ".")
    return next((glob.escape(start) + "*" for start in starts if not prefix.startswith(start)), glob.escape(key))


def wrapper_prefix(names: Sequence[str]) -> str | None:
    """Return the prefix that a wrapper seems to have put on every key of a whole model's state dict."""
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
