"""Accelerate: a hand-written loop, and the DeepSpeed config that it shares with Trainer."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from contextlib import ExitStack
from typing import Any, Callable

from .counted_steps import updates_made
from .extra_save import extra_save, renumbered, step_in_name
from .for_deepspeed import set_precision
from .for_fsdp import follow_rank_count
from .models import adapt_model
from .patching import Call, Function, Patches, need
from .paths import run_around
from .progress import scale_of_scaler
from .session import SECOND_TRAINING, Session
from .skipping import skip_accelerated_step

_STEPS_OF_ANOTHER_OPTIMIZER = 200


def patch_deepspeed_config(module: Any, patches: Patches, session: Session) -> None:
    """Ahead of Trainer's check that the config agrees with its arguments."""
    precision = session.settings.precision
    if not precision:
        return

    @patches.around(need(module, "HfDeepSpeedConfig"), "__init__")
    def init(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not session.has_finished:
            set_precision(self.config, precision)


def patch_accelerator(module: Any, patches: Patches, session: Session) -> None:
    accelerator_class = need(module, "Accelerator")
    precision = session.settings.precision

    if precision:

        @patches.around(accelerator_class, "__init__", "mixed_precision")
        def init(original: Function, *args: Any, **kwargs: Any) -> None:
            call = Call(original, *args, **kwargs)
            if session.settings.precision:
                mixed = "bf16" if precision == "bf16" else "no"
                call.arguments["mixed_precision"] = os.environ["ACCELERATE_MIXED_PRECISION"] = mixed
            call()

    def prepare(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        items = (*args, *kwargs.values())
        if not session.in_trainer and any(hasattr(item, "param_groups") for item in items):
            session.set_up_own_loop()
        for item in items:
            if isinstance(item, sys.modules["torch"].nn.Module):
                adapt_model(item, session)
        return original(accelerator, *args, **kwargs)

    patches.around(accelerator_class, "prepare")(prepare)
    patches.around(accelerator_class, "prepare_model")(prepare)
    _watch_steps(module, patches, session)
    _patch_save(accelerator_class, patches, session)
    if session.settings.auto:
        session.rotation.guard()

    if hasattr(accelerator_class, "end_training"):

        @patches.around(accelerator_class, "end_training")
        def end_training(original: Function, *args: Any, **kwargs: Any) -> Any:
            session.end_own_loop()
            return original(*args, **kwargs)

    if session.resuming:
        _patch_load(accelerator_class, patches, session)
        return

    @patches.around(accelerator_class, "load_state", "input_dir")
    def load_state(original: Function, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = original(accelerator, input_dir, *args, **kwargs)
        if not session.in_trainer and not session.has_begun:
            named = step_in_name(os.fspath(input_dir or ""))
            optimizer = next(iter(getattr(accelerator, "_optimizers", ())), None)
            session.progress.step = named or updates_made(getattr(optimizer, "state", None))
            if input_dir:
                session.rotation.note_loaded(input_dir, session.progress.step)
        session.note_own_resume(run_around(input_dir) if input_dir else accelerator.project_dir, input_dir)
        return result


def _uses_deepspeed(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type == "DEEPSPEED")


def _precision(accelerator: Any) -> str:
    return "fp32" if accelerator.mixed_precision == "no" else str(accelerator.mixed_precision)


def _watch_steps(module: Any, patches: Patches, session: Session) -> None:
    """Under Trainer or DeepSpeed, those report the steps."""
    watched: list[Any] = []
    steps_of_others = 0

    @patches.around(module.Accelerator, "backward", "loss")
    def backward(original: Function, accelerator: Any, loss: Any, **kwargs: Any) -> Any:
        if not session.in_trainer and not _uses_deepspeed(accelerator):
            if not watched or not session.has_begun:
                first = next(iter(getattr(accelerator, "_optimizers", ())), None)
                watched[:] = [weakref.ref(first) if first else lambda: None, weakref.ref(accelerator)]
                session.note_start(_precision(accelerator))
            extra_save(session).save_if_due()
            session.before_update(None)
            session.progress.note_loss(loss)
        return original(accelerator, loss, **kwargs)

    @patches.around(need(module, "AcceleratedOptimizer"), "step")
    def step(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal steps_of_others
        if not optimizer.gradient_state.sync_gradients:
            return original(optimizer, *args, **kwargs)
        result = None
        if session.skips_update(session.progress.step + 1):
            skip_accelerated_step(optimizer)
        else:
            result = original(optimizer, *args, **kwargs)
        if not watched or session.in_trainer:
            return result
        if optimizer is watched[0]():
            steps_of_others = 0
            session.progress.end_step(session.progress.step + 1, scale_of_scaler(optimizer.scaler))
            accelerator = watched[1]()
            extra_save(session).end_step(getattr(accelerator, "_models", ()))
        elif (steps_of_others := steps_of_others + 1) > _STEPS_OF_ANOTHER_OPTIMIZER:
            session.leave_alone(SECOND_TRAINING)
        return result


def _repeat_save(accelerator: Any, folder: str, options: dict[str, Any], session: Session) -> None:
    """Keep the way to save as the script just did, for a notice."""
    reference, saved_step = weakref.ref(accelerator), session.progress.step
    is_automatic = _naming(accelerator, session) is not None
    # The loader has given out the next batch by then, and a loop that counts its checkpoints would miscount.
    is_repeatable = not getattr(accelerator, "use_stateful_dataloader", False) and "client_state" not in options
    is_repeatable = is_repeatable and (not is_automatic or bool(getattr(accelerator, "_custom_objects", ())))

    def plan(step: int) -> Callable[[], None] | None:
        parent, name = os.path.split(os.path.abspath(folder))
        new_name = name if is_automatic else renumbered(name, saved_step, step)
        if not is_repeatable or new_name is None or reference() is None:
            return None
        return functools.partial(_save_between_steps, reference(), os.path.join(parent, new_name), options)

    extra_save(session).learn(folder, plan, has_hooks=bool(getattr(accelerator, "_save_model_state_pre_hook", None)))


def _save_between_steps(accelerator: Any, folder: str, options: dict[str, Any]) -> None:
    """`accumulate` may have counted the next batch already."""
    counted = accelerator.step
    accelerator.step -= counted % accelerator.gradient_accumulation_steps
    try:
        accelerator.save_state(folder, **options)
    finally:
        accelerator.step = counted


def _naming(accelerator: Any, session: Session) -> Any:
    """The project's configuration if Accelerate names the checkpoints itself, pointed at the new run."""
    project = getattr(accelerator, "project_configuration", None)
    if project is None or not project.automatic_checkpoint_naming:
        return None
    if session.resuming and not session.settings.in_place:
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
            elif call.arguments["output_dir"] is None:
                return call()
            else:
                folder = call.arguments["output_dir"] = session.redirect(call.arguments["output_dir"])
                run = run_around(folder)
            # Many loops save on the main process alone, which only DeepSpeed forbids.
            stack.enter_context(session.saving(folder, run, on_all_ranks=_uses_deepspeed(accelerator)))
            result = call()
        if not session.in_trainer:
            _repeat_save(
                accelerator, os.fspath(folder), {k: v for k, v in kwargs.items() if k != "output_dir"}, session
            )
        return result


def _patch_load(accelerator_class: Any, patches: Patches, session: Session) -> None:
    settings = session.settings
    checkpoint = str(settings.checkpoint)

    @patches.around(accelerator_class, "load_state", "input_dir")
    def load_state(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, accelerator, *args, **kwargs)
        project, asked = _naming(accelerator, session), call.arguments["input_dir"]
        if asked is not None:
            call.arguments["input_dir"] = session.redirect(asked)
        if session.loaded or not session.resuming:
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
        follow_rank_count(accelerator, session)
        session.loaded = True
        _repeat_save(accelerator, checkpoint, {}, session)
        session.note_start(_precision(accelerator))
        return result
