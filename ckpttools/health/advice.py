"""When `ckpt repair` would help, and the command for it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpttools.errors import CkptError
from ckpttools.layouts.zero.states import read_model_states, release
from ckpttools.storage.hub import with_own_name
from ckpttools.wording import command

_LOSSES_OF_ONE_FILE = ("corrupt", "crc_mismatch", "empty", "missing_rank", "stale_shard", "truncated")


def repair_command(target: Path) -> str:
    """Its output is a name that is free, and that Trainer's rotation passes over."""
    named = with_own_name(target)
    candidates = (named.with_name(f"repaired{f'-{n}' if n > 1 else ''}-{named.name}") for n in range(1, 1 << 20))
    return command("ckpt", "repair", target, "--output", next(path for path in candidates if not os.path.lexists(path)))


def rescue_advice(shard: Path | None, checkpoint: Path) -> str | None:
    """Below stage 3 the model file holds a rounded copy of what each optimizer file holds."""
    if shard is None or not shard.name.endswith("optim_states.pt"):
        return None
    model_file = shard.parent / "mp_rank_00_model_states.pt"
    try:
        model = read_model_states(model_file)
    except CkptError:
        return None
    if model.count("mp_world_size") not in (None, 1) or model.entries.get("num_experts"):
        return None
    others = [path for path in shard.parent.glob("*optim_states.pt") if path != shard]
    if release(model.entries.get("ds_version")) >= (0, 7) and others:
        return f"Failing that, {repair_command(checkpoint)} takes that rank's weights from their half-precision copy."
    return f"Failing that, {command('ckpt', 'convert', model_file, 'half', '--key', 'module')} gives that file's copy."


@contextmanager
def pointing_to_repair(checkpoint: Path) -> Iterator[None]:
    """Adds the advice to an error about a ZeRO shard, where it applies."""
    try:
        yield
    except CkptError as error:
        if error.code in _LOSSES_OF_ONE_FILE and (advice := rescue_advice(error.path, checkpoint)):
            error.fix = f"{error.fix} {advice}"
        raise
