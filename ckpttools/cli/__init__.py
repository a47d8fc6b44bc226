"""The `ckpt` command. Each module parses, calls the library and prints; jobs are imported only when they run."""

from __future__ import annotations

import errno
import importlib
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

import click

from ckpttools.cli.output import is_first_rank, opening_bar, print_error
from ckpttools.errors import LIMIT_ADVICE, MORE_MEMORY, CkptError, UsageError
from ckpttools.jobs.version import version_text
from ckpttools.log import opening_display

# Underscores are read as hyphens, which gives DeepSpeed's spellings for free.
_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 110,
    "token_normalize_func": lambda token: token.replace("_", "-"),
}


@click.group(context_settings=_SETTINGS)
@click.version_option(version_text(), message="%(version)s")
def ckpt() -> None:
    """Turn the checkpoint that a training run left you into one you can use."""


for _found in pkgutil.iter_modules(__path__):
    _command = getattr(importlib.import_module(f"{__name__}.{_found.name}"), "command", None)
    if isinstance(_command, click.Command):
        ckpt.add_command(_command)


class _Stopped(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def _stop(signal_number: int, _: FrameType | None) -> None:
    raise _Stopped(signal_number)


def main() -> None:
    if sys.platform == "win32":
        sys.exit("ckpt needs Linux or macOS. On Windows, run it inside WSL.")
    # A scheduler's SIGTERM unwinds like Ctrl-C, so that staged output is removed.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _stop)
    # Our own threads do the work. OpenBLAS would reserve a buffer for each core as numpy is imported, and so fail
    # under `ulimit -v`. A training that we launch must get the environment as it was.
    if not {"run", "resume"} & set(sys.argv[1:2]):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.exit(_run(sys.argv[1:]))


def _run(arguments: Sequence[str]) -> int:
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if {"-q", "--quiet", "--json"} & set(own) and own is arguments and own[0] != "resume":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    is_silent = {"-q", "--quiet", "--json"} & set(own) or ("--distributed" in own and not is_first_rank())
    opening_display.set(None if is_silent else opening_bar)
    try:
        status = ckpt.main(list(arguments) or ["--help"], prog_name="ckpt", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, _Stopped) as error:
        if {"-d", "--debug"} & set(own):
            traceback.print_exc()
        failure, status = _explain(error)
        print_error(failure, as_json="--json" in own and ("--distributed" not in own or is_first_rank()))
        return status


def _explain(error: BaseException) -> tuple[CkptError, int]:
    if isinstance(error, CkptError):
        return error, 2 if isinstance(error, UsageError) else 1
    if isinstance(error, click.UsageError):
        return UsageError(error.format_message(), f"See `{error.ctx.command_path if error.ctx else 'ckpt'} --help`."), 2
    if isinstance(error, _Stopped):
        message = f"Stopped by {signal.Signals(error.signal_number).name}."
        return CkptError("interrupted", message, "The source is untouched."), 128 + error.signal_number
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return CkptError("out_of_memory", "Ran out of memory.", MORE_MEMORY), 1
    if isinstance(error, OSError):
        fix = LIMIT_ADVICE.get(error.errno, "Check that path, its permissions and its mount.")
        return CkptError("os_error", f"{error}.", fix), 1
    message = f"ckpt has a bug: {type(error).__name__}: {error}."
    return CkptError("internal", message, "The source is untouched. Run again with `--debug` and report it."), 1
