"""One family of errors: what happened, in which file, and what to do next."""

from __future__ import annotations

import errno
from pathlib import Path

from ckpttools.fixes import Fix, RunCommand, Step, steps_of, worded

MORE_MEMORY = "Set CKPT_THREADS=1, or raise the memory limit."
LIMIT_ADVICE: dict[int | None, str] = {
    errno.EMFILE: "Raise the limit that `ulimit -n` shows.",
    errno.ENFILE: "The whole system has too many files open. Run the command again when it has fewer.",
}
"""By errno, for failures that are no fault of the path or its disk."""


class CkptError(Exception):
    """A failure that the user can act on.

    `code` is a stable word for programs, `message` says what happened, `fix` says what to do next, and `path` is
    the file at fault, if there is one.
    """

    def __init__(self, code: str, message: str, fix: Fix, path: Path | None = None) -> None:
        self.code = code
        self.message = message
        self.fix = worded(fix)
        self.path = path
        self._steps = steps_of(fix)
        super().__init__(code, message, self.fix, path)

    def __str__(self) -> str:
        return f"{self.message} {self.fix}"


class UsageError(CkptError, ValueError):
    """An argument makes no sense, whatever the files hold."""

    def __init__(self, message: str, fix: Fix) -> None:
        super().__init__("usage", message, fix)
        self.args = (message, self.fix)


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


def damaged(path: Path, problem: str, code: str = "corrupt") -> DamagedError:
    """Return the error for a damaged file. `problem` continues a sentence that starts with the file's name."""
    restore = "Copy the file again from where it was saved, or use an earlier checkpoint."
    fix = (restore, RunCommand("{} says what can be saved.", "doctor", (path,)))
    return DamagedError(code, f"{path} {problem}.", fix, path)


def in_the_way(path: Path, problem: str) -> OutputError:
    """Return the error for something in the output that cannot be replaced. `problem` follows its name."""
    return OutputError("output_exists", f"{path} {problem}.", "Move it away, or choose another output.", path)


def fix_of(error: CkptError) -> tuple[Step, ...]:
    """Return the error's fix as data. Its public field `fix` is the worded form."""
    return error._steps


def extend_fix(error: CkptError, more: Fix) -> None:
    error._steps += steps_of(more)
    error.fix = worded(error._steps)
