"""Setting the hook up in one process."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from types import ModuleType
from typing import Any, Callable

from .claim import Claim
from .fresh_start import guard_removals
from .listings import hide_own_folder
from .patching import AfterImport, Function, MisfitError, Patches
from .paths import in_new_run, redirect_arguments
from .session import Session
from .settings import Settings, read_settings

# A framework's module, and the module and function of the hook that patch it.
_PATCHERS = {
    "argparse": ("training_settings", "patch_argparse"),
    "transformers.hf_argparser": ("training_settings", "patch_argument_files"),
    "torch.distributed.elastic.multiprocessing.api": ("for_launchers", "patch_torchrun"),
    "torch.utils.data._utils.signal_handling": ("for_launchers", "patch_loader_workers"),
    "torch": ("for_torch", "patch_torch"),
    "torch.distributed.fsdp.api": ("for_fsdp", "patch_policy"),
    "torch.distributed.fsdp._fully_shard._fsdp_api": ("for_fsdp", "patch_policy"),
    "torch.distributed._composable.fsdp._fsdp_api": ("for_fsdp", "patch_policy"),  # Its place before 2.6.
    "hydra._internal.utils": ("for_hydra", "patch_hydra"),
    "safetensors": ("for_safetensors", "patch_safetensors"),
    "safetensors.torch": ("fresh_start", "patch_save_file"),
    "transformers.training_args": ("for_trainer", "patch_arguments"),
    "transformers.trainer": ("for_trainer", "patch_trainer"),
    "transformers.integrations.deepspeed": ("for_trainer", "patch_deepspeed_batch"),
    "transformers.deepspeed": ("for_trainer", "patch_deepspeed_batch"),  # Its place before 4.33.
    "accelerate.accelerator": ("for_accelerate", "patch_accelerator"),
    "accelerate.utils.deepspeed": ("for_accelerate", "patch_deepspeed_config"),
    "accelerate.utils.fsdp_utils": ("for_fsdp", "patch_optimizer_loading"),
    "lightning.pytorch.trainer.trainer": ("for_lightning", "patch_lightning"),
    "pytorch_lightning.trainer.trainer": ("for_lightning", "patch_lightning"),
    "deepspeed.runtime.config": ("for_deepspeed", "patch_config"),
    "deepspeed.runtime.engine": ("for_deepspeed", "patch_engine"),
    "deepspeed.runtime.zero.partition_parameters": ("for_deepspeed", "patch_zero_init"),
}


class _UntilLeftAlone(Patches):
    """Wrappers that step aside once the command is to run as it would alone."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def around(self, owner: Any, name: str, *parameters: str) -> Callable[[Function], None]:
        plan, session = super().around(owner, name, *parameters), self._session

        def plan_unless_alone(wrapper: Function) -> None:
            def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
                return original(*args, **kwargs) if session.is_alone else wrapper(original, *args, **kwargs)

            plan(call)

        return plan_unless_alone


def install(folder: str) -> None:
    settings = read_settings(folder)
    claim = Claim(folder)
    comes_later = settings.checkpoint is not None and claim.is_anothers()
    if settings.checkpoint is not None and not comes_later:
        settings = claim.for_a_restart(settings)
    session = Session(folder, settings)
    if session.resuming:
        # This reaches the command lines inside shell scripts, which the supervisor cannot see.
        words = redirect_arguments(sys.argv, os.getcwd(), settings)
        sys.argv[:] = _without_the_checkpoint(sys.argv, words, settings) if comes_later else words
    if comes_later:
        session.settings, session.resuming = Settings(settings.auto), False
    elif settings.precision:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if settings.precision == "bf16" else "no"

    def patch(module: ModuleType) -> None:
        file, function = _PATCHERS[module.__name__]
        patches = _UntilLeftAlone(session)
        try:
            getattr(importlib.import_module(f"{__package__}.{file}"), function)(module, patches, session)
        except MisfitError as misfit:
            session.misfit(module.__name__.partition(".")[0], str(misfit))
        else:
            patches.apply()

    for name in _PATCHERS.keys() & sys.modules.keys():
        patch(sys.modules[name])
    sys.meta_path.insert(0, AfterImport(set(_PATCHERS), patch))
    hide_own_folder()
    if session.resuming or settings.auto:
        guard_removals(session)
    _report_the_end(session)


def _without_the_checkpoint(words: list[str], redirected: list[str], settings: Settings) -> list[str]:
    """A later program follows the run to its new folder, but keeps the checkpoint that it names."""
    result = []
    for word, new in zip(words, redirected):
        if new != word and new.endswith(str(settings.checkpoint)):
            flag = new[: -len(str(settings.checkpoint))]
            moved = in_new_run(word[len(flag) :], settings)
            result.append(flag + moved if moved and os.path.exists(moved) else word)
        else:
            result.append(new)
    return result


def _report_the_end(session: Session) -> None:
    show = sys.excepthook

    def report_and_show(kind: Any, error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        session.ended(error)

    sys.excepthook = report_and_show
    # Libraries replace the excepthook; the interpreter keeps the exception whichever one ran.
    atexit.register(lambda: session.ended(getattr(sys, "last_value", None)))
