"""One family of errors: what happened, in which file, and what to do next."""

from __future__ import annotations

import shlex
from pathlib import Path


class CkptError(Exception):
    """A failure that the user can act on.

    `code` is a stable word for programs, `message` says what happened, `fix` says what to do next, and `path` is
    the file at fault, if there is one.
    """

    def __init__(self, code: str, message: str, fix: str, path: Path | None = None) -> None:
        super().__init__(code, message, fix, path)
        self.code = code
        self.message = message
        self.fix = fix
        self.path = path

    def __str__(self) -> str:
        return f"{self.message} {self.fix}"


class UsageError(CkptError, ValueError):
    """An argument makes no sense, whatever the files hold."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__("usage", message, fix)
        self.args = (message, fix)


class NotFoundError(CkptError):
    """A file, a rank or a tag is not there."""


class DamagedError(CkptError):
    """A file's content is wrong. Reading it again will not help."""


class MismatchError(CkptError):
    """Files that are each sound do not belong together."""


class UnsupportedError(CkptError):
    """The input is sound, but of a kind that cannot be handled exactly."""


class StorageError(CkptError):
    """The disk or the mount failed. The file itself may be fine."""


class OutputError(CkptError):
    """The result cannot be written where it was asked for."""


RESTORE = "Copy the file again from where it was saved, or use an earlier checkpoint."


def damaged(path: Path, problem: str, code: str = "corrupt") -> DamagedError:
    """`problem` continues a sentence that starts with the file's name."""
    look = shlex.join(["ckpt", "doctor", str(path)])
    return DamagedError(code, f"{path} {problem}.", f"{RESTORE} `{look}` says what can be saved.", path)
