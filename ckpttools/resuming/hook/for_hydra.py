"""Hydra: a resumed launch gets the run's folder in place of a newly dated one."""

from __future__ import annotations

import json
import os
from typing import Any

from .patching import Function, Patches
from .paths import is_within
from .session import Session
from .settings import Settings


def patch_hydra(module: Any, patches: Patches, session: Session) -> None:
    folder = _hydra_folder(session.settings)
    if folder is None:
        return

    @patches.around(module, "_run_hydra", "args")
    def run_hydra(original: Function, args: Any, *more: Any, **kwargs: Any) -> Any:
        # The last override of a key wins.
        args.overrides = [*args.overrides, f"hydra.run.dir={json.dumps(folder, ensure_ascii=False)}"]
        return original(args, *more, **kwargs)


def _hydra_folder(settings: Settings) -> str | None:
    if settings.run is None:
        return None
    if not settings.in_place:
        return settings.run if any(map(_is_hydras, settings.earlier_runs)) else None
    folder = settings.run
    while not _is_hydras(folder):  # The run may be a subfolder.
        folder = os.path.dirname(folder)
        if is_within(os.getcwd(), folder):
            return None
    return folder


def _is_hydras(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, ".hydra"))
