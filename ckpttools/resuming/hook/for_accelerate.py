"""Accelerate: a hand-written loop, and the DeepSpeed config that it shares with Trainer."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from typing import Any

from .for_deepspeed import set_precision
from .models import adapt_model
from .patching import Call, Function, Patches, need
from .paths import run_around
from .progress import scale_of_scaler
from .session import Session


def patch_deepspeed_config(module: Any, patches: Patches, session: Session) -> None:
    """Ahead of Trainer's check that the config agrees with its arguments."""
    precision = session.settings.precision
    if not precision:
        return

    @patches.around(need(module, "HfDeepSpeedConfig"), "__init__")
    def init(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        set_precision(self.config, precision)


def patch_accelerator(module: Any, patches: Patches, session: Session) -> None:
    accelerator_class = need(module, "Accelerator")
    precision = session.settings.precision

    if precision:

        @patches.around(accelerator_class, "__init__", "mixed_precision")
        def init(original: Function, *args: Any, **kwargs: Any) -> None:
            call = Call(original, *args, **kwargs)
            mixed = "bf16" if precision == "bf16" else "no"
            call.arguments["mixed_precision"] = os.environ["ACCELERATE_MIXED_PRECISION"] = mixed
            call()

    def prepare(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        for item in (*args, *kwargs.values()):
            if isinstance(item, sys.modules["torch"].nn.Module):
                adapt_model(item, session)
        return original(accelerator, *args, **kwargs)

    patches.around(accelerator_class, "prepare")(prepare)
    patches.around(accelerator_class, "prepare_model")(prepare)
    _watch_steps(module, patches, session)
    _patch_save(accelerator_class, patches, session)
    if session.resuming:
        _patch_load(accelerator_class, patches, session)
        return

    @patches.around(accelerator_class, "load_state", "input_dir")
    def load_state(original: Function, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = original(accelerator, input_dir, *args, **kwargs)
        session.note_own_resume(run_around(input_dir) if input_dir else accelerator.project_dir)
        return result


def _uses_deepspeed(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type == "DEEPSPEED")


def _precision(accelerator: Any) -> str:
    return "fp32" if accelerator.mixed_precision == "no" else str(accelerator.mixed_precision)


def _watch_steps(module: Any, patches: Patches, session: Session) -> None:
    """Under Trainer or DeepSpeed, those report the steps."""
    watched: list[Any] = []

    @patches.around(module.Accelerator, "backward", "loss")
    def backward(original: Function, accelerator: Any, loss: Any, **kwargs: Any) -> Any:
        if not session.in_trainer and not _uses_deepspeed(accelerator):
            if not watched:
                watched.append(next(iter(getattr(accelerator, "_optimizers", ())), None))
                session.note_start(_precision(accelerator))
            session.before_update(None)
            session.progress.note_loss(loss)
        return original(accelerator, loss, **kwargs)

    @patches.around(need(module, "AcceleratedOptimizer"), "step")
    def step(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        if watched and optimizer is watched[0] and optimizer.gradient_state.sync_gradients:
            session.progress.end_step(session.progress.step + 1, scale_of_scaler(optimizer.scaler))
        return result


def _naming(accelerator: Any, session: Session) -> Any:
    """The project's configuration if Accelerate names the checkpoints itself, pointed at the new run."""
    project = getattr(accelerator, "project_configuration", None)
    if project is None or not project.automatic_checkpoint_naming:
        return None
    if session.resuming:
        session.redirect(project.project_dir)
        project.project_dir = session.settings.run
    return project


def _patch_save(accelerator_class: Any, patches: Patches, session: Session) -> None:
    @patches.around(accelerator_class, "save_state", "output_dir")
    def save_state(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, accelerator, *args, **kwargs)
        project = _naming(accelerator, session)
        with ExitStack() as stack:
            if project is not None:
                run = os.fspath(project.project_dir)
                folder = os.path.join(run, "checkpoints", f"checkpoint_{project.iteration}")
                if session.holds_rotation:
                    stack.callback(setattr, project, "total_limit", project.total_limit)
                    project.total_limit = None
            elif call.arguments["output_dir"] is None:
                return call()
            else:
                folder = call.arguments["output_dir"] = session.redirect(call.arguments["output_dir"])
                run = run_around(folder)
            # Many loops save on the main process alone, which only DeepSpeed forbids.
            stack.enter_context(session.saving(folder, run, on_all_ranks=_uses_deepspeed(accelerator)))
            return call()


def _patch_load(accelerator_class: Any, patches: Patches, session: Session) -> None:
    settings = session.settings
    checkpoint = str(settings.checkpoint)

    @patches.around(accelerator_class, "load_state", "input_dir")
    def load_state(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, accelerator, *args, **kwargs)
        project, asked = _naming(accelerator, session), call.arguments["input_dir"]
        if asked is not None:
            call.arguments["input_dir"] = session.redirect(asked)
        if session.loaded:
            return call()
        session.require_framework("accelerate")
        if asked is not None and os.path.realpath(call.arguments["input_dir"]) != checkpoint:
            # Loops take their step from the folder's name, so loading another folder for them would be wrong.
            session.refuse(
                "other_checkpoint",
                f"The script asked for {asked}, not for {os.path.basename(checkpoint)}.",
                "Name a checkpoint of the run in the script's own flag for resuming, in the command after `--`.",
            )
        session.require_rank_count()
        call.arguments["input_dir"] = checkpoint
        with ExitStack() as stack:
            stack.enter_context(session.setting_up())
            if not os.path.exists(os.path.join(checkpoint, "scaler.pt")):  # Saved in fp32 or bf16.
                stack.callback(setattr, accelerator, "scaler", accelerator.scaler)
                accelerator.scaler = None
            result = call()
        number = checkpoint.rpartition("_")[2]
        if project is not None and number.isdigit():  # The count restarts at 0, and a name in use is an error.
            project.iteration = max(project.iteration, int(number) + 1)
        session.loaded = True
        session.note_start(_precision(accelerator))
        return result
