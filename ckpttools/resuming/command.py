"""What can be told from a launch command before it runs."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ckpttools.errors import NotFoundError, UnsupportedError, UsageError
from ckpttools.fixes import command as command_line
from ckpttools.resuming.hook.flags import flags_and_values

_NAMES_THE_OUTPUT = re.compile(r"-*(\w+\.)*(output|out|save)[-_]?dir")
_PYTHON = re.compile(r"python[\d.]*")
_RANKS_PER_NODE = {"torchrun": "--nproc-per-node", "deepspeed": "--num-gpus", "accelerate": "--num-processes"}
_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")


def check_words(command: Sequence[str]) -> tuple[str, ...]:
    if isinstance(command, str):
        raise UsageError("The command is one string.", 'Give its words, as in ["python", "train.py"].')
    words = tuple(map(os.fspath, command))
    if any("\0" in word for word in words):
        raise UsageError("The command holds a NUL character.", "Remove it.")
    return words


def require_runnable(command: Sequence[str], cwd: Path, *, needs_hook: bool) -> None:
    if not cwd.is_dir():
        message = f"{cwd}, where the training was started, is gone."
        raise NotFoundError("not_found", message, "Give the command after `--`, from where it should run.", cwd)
    program = command[0]
    if shutil.which(cwd / program if os.sep in program else program) is None:
        fix = (
            "Activate the training's environment. Give the command as separate words, with `env` before any NAME=value."
        )
        raise NotFoundError("no_program", f"{program!r} is not a program that can be run.", fix)
    if Path(program).name == "sbatch":
        raise UsageError("sbatch returns before the training starts.", "Put the `ckpt` line inside the batch script.")
    if needs_hook and (flag := flag_that_skips_hook(command)):
        message = f"Python's {flag} flag would keep ckpt's hook from loading."
        raise UnsupportedError("hook_not_loaded", message, f"Take it out of {command_line(*command)}.")


def require_single_supervisor() -> None:
    """Raise if a ckpt runs in each task. They agree with one another only under `--auto`, with a command given."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or ("LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE"))
    if tasks and tasks != "1":
        raise UsageError(
            f"ckpt was started as one of {tasks} tasks, and each would make a run folder of its own.",
            "Start it once, with the launcher after it: `ckpt resume RUN -- srun torchrun ...`.",
        )


def output_named_by(words: Sequence[str], cwd: Path) -> Path | None:
    """Return the folder that a flag such as `--output_dir` names."""
    values = [value for flag, value in flags_and_values(words) if value and _NAMES_THE_OUTPUT.fullmatch(flag.lower())]
    return Path(os.path.realpath(cwd / os.path.expanduser(values[-1]))) if values else None


def flag_that_skips_hook(words: Sequence[str]) -> str | None:
    if words and _PYTHON.fullmatch(Path(words[0]).name):
        for word in words[1:]:
            if found := re.match(r"-[bBdiOPqRsuvx]*([EIS])", word):
                return f"-{found[1]}"
            if not word.startswith("-") or word[:2] in ("-m", "-c"):
                break
    return None


def stated_rank_count(command: Sequence[str]) -> int | None:
    """The count where a launcher's flags spell it out. Otherwise the hook reports it, once the ranks are up."""
    launcher, words = Path(command[0]).name, list(command[1:])
    if _PYTHON.fullmatch(launcher) and words[:1] == ["-m"] and words[1:2] and words[1] in _TORCHRUN_MODULES:
        launcher, words = "torchrun", words[2:]
    if launcher not in _RANKS_PER_NODE:
        return None
    flags: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.endswith(".py"):
            break
        flag, equals, value = word.partition("=")
        flags.setdefault(flag.replace("_", "-"), value if equals else following)
    per_node, nodes = flags.get(_RANKS_PER_NODE[launcher], ""), flags.get("--nnodes", flags.get("--num-nodes", "1"))
    if launcher == "deepspeed" and re.fullmatch(r"localhost:\d+(,\d+)*", flags.get("--include", "")):
        return flags["--include"].count(",") + 1
    if launcher == "deepspeed" and "--num-nodes" not in flags:  # A hostfile may add nodes.
        return None
    return int(per_node) * int(nodes) or None if per_node.isdecimal() and nodes.isdecimal() else None
