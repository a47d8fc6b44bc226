"""Setting the hook up in one process."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from .patching import AfterImport, MisfitError, Patches
from .paths import redirect_arguments
from .session import Session
from .settings import read_settings

# A framework's module, and the module and function of the hook that patch it.
_PATCHERS = {
    "torch": ("for_torch", "patch_torch"),
    "safetensors": ("for_safetensors", "patch_safetensors"),
    "transformers.training_args": ("for_trainer", "patch_arguments"),
    "transformers.trainer": ("for_trainer", "patch_trainer"),
    "transformers.integrations.deepspeed": ("for_trainer", "patch_deepspeed_batch"),
    "transformers.deepspeed": ("for_trainer", "patch_deepspeed_batch"),  # Its place before 4.33.
    "accelerate.accelerator": ("for_accelerate", "patch_accelerator"),
    "accelerate.utils.deepspeed": ("for_accelerate", "patch_deepspeed_config"),
    "deepspeed.runtime.config": ("for_deepspeed", "patch_config"),
    "deepspeed.runtime.engine": ("for_deepspeed", "patch_engine"),
    "deepspeed.runtime.zero.partition_parameters": ("for_deepspeed", "patch_zero_init"),
}


def install(folder: str) -> None:
    settings = read_settings(folder)
    session = Session(folder, settings)
    if session.resuming:
        # This reaches the command lines inside shell scripts, which the supervisor cannot see.
        sys.argv[:] = redirect_arguments(sys.argv, os.getcwd(), settings)
    if settings.precision:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if settings.precision == "bf16" else "no"

    def patch(module: ModuleType) -> None:
        file, function = _PATCHERS[module.__name__]
        patches = Patches()
        try:
            getattr(importlib.import_module(f"{__package__}.{file}"), function)(module, patches, session)
        except MisfitError as misfit:
            session.misfit(module.__name__.partition(".")[0], str(misfit))
        else:
            patches.apply()

    for name in _PATCHERS.keys() & sys.modules.keys():
        patch(sys.modules[name])
    sys.meta_path.insert(0, AfterImport(set(_PATCHERS), patch))
    _report_the_end(session)


def _report_the_end(session: Session) -> None:
    show = sys.excepthook

    def report_and_show(kind: Any, error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        session.ended(error)

    sys.excepthook = report_and_show
    # Libraries replace the excepthook; the interpreter keeps the exception whichever one ran.
    atexit.register(lambda: session.ended(getattr(sys, "last_value", None)))
