"""What a user can do next, as data. A fix is worded only when the command that shows it is known."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class UseOption:
    """Advice about one option, by its keyword name. `{}` in the sentence stands for the flag and its value.

    A command that lacks the option shows `otherwise` instead.
    """

    sentence: str
    option: str
    value: object = None
    otherwise: str = ""


@dataclass(frozen=True)
class RunCommand:
    """Advice to run a `ckpt` command. `{}` in the sentence stands for the command line."""

    sentence: str
    command: str
    arguments: tuple[object, ...] = ()


Step = str | UseOption | RunCommand
Fix = Step | tuple[Step, ...]


def steps_of(fix: Fix) -> tuple[Step, ...]:
    return fix if isinstance(fix, tuple) else (fix,)


def commands_in(fix: Fix) -> set[str]:
    """Return the names of the `ckpt` commands that the fix advises."""
    return {step.command for step in steps_of(fix) if isinstance(step, RunCommand)}


def without_command(fix: Fix, name: str) -> tuple[Step, ...]:
    return tuple(step for step in steps_of(fix) if name not in commands_in(step))


def worded(fix: Fix, options: Container[str] | None = None) -> str:
    """Return the fix as sentences, for a command that has these options. None stands for every option."""
    return " ".join(filter(None, (_worded_step(step, options) for step in steps_of(fix))))


def _worded_step(step: Step, options: Container[str] | None) -> str:
    if isinstance(step, RunCommand):
        return step.sentence.replace("{}", command("ckpt", step.command, *step.arguments), 1)
    if isinstance(step, str):
        return step
    if options is not None and step.option not in options:
        return step.otherwise
    values = () if step.value is None else (step.value,)
    return step.sentence.replace("{}", command("--" + step.option.replace("_", "-"), *values), 1)


def command(*words: object) -> str:
    """Return a command line that works when pasted into a shell, in backticks."""
    return f"`{' '.join(_quoted(as_typed(word) if isinstance(word, Path) else str(word)) for word in words)}`"


def as_typed(path: Path) -> str:
    """Return the path so that it is taken neither for an option nor for a home folder."""
    return f"./{path}" if str(path).startswith(("-", "~")) else str(path)


def _quoted(word: str) -> str:
    if not _UNPRINTABLE.search(word):
        return shlex.quote(word)
    # Such bytes cannot be printed, but the shell's $'...' spells them.
    return "$'" + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in os.fsencode(word)) + "'"
