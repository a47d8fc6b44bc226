"""transformers: `TrainingArguments` and `Trainer`."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

from .batch import fit_batch
from .for_deepspeed import BATCH_KEYS, precision_of_engine
from .models import adapt_model
from .patching import Call, Function, Patches, need
from .progress import scale_of_engine, scale_of_scaler
from .session import Session


def patch_arguments(module: Any, patches: Patches, session: Session) -> None:
    if not session.resuming or session.settings.framework != "trainer":
        return
    settings = session.settings
    arguments_class = need(module, "TrainingArguments")
    for field in ("fp16", "bf16", "per_device_train_batch_size", "gradient_accumulation_steps"):
        need(arguments_class, field)
    fitted: set[tuple[int, int]] = set()

    @patches.around(arguments_class, "__post_init__")
    def post_init(original: Function, args: Any) -> None:
        if args.output_dir is not None:
            session.redirect(args.output_dir)  # For its warning: the folder is replaced whatever it was.
        args.output_dir = settings.run
        # The filter logs a NaN loss as a falling one, which would hide a second death.
        args.logging_nan_inf_filter = False
        if settings.precision:
            args.fp16 = args.fp16_full_eval = args.bf16_full_eval = False
            args.bf16 = settings.precision == "bf16"
        batch = (args.per_device_train_batch_size, args.gradient_accumulation_steps)
        if settings.changes_batch and batch not in fitted:  # A copy of the arguments comes through here again.
            batch = args.per_device_train_batch_size, args.gradient_accumulation_steps = fit_batch(session, *batch)
            fitted.add(batch)
            if sys.modules["transformers"].__version__.startswith("4.46."):
                session.warn(
                    "transformers 4.46 scales some models' gradients with the accumulation, which has changed."
                )
        original(args)

    if settings.precision == "bf16" and hasattr(module, "is_torch_bf16_gpu_available"):
        # With no GPU, transformers wants `use_cpu` before it allows bf16, and that flag turns DeepSpeed off.
        @patches.around(module, "is_torch_bf16_gpu_available")
        def bf16_available(original: Function) -> bool:
            return bool(original()) or not sys.modules["torch"].cuda.is_available()


def patch_deepspeed_batch(module: Any, patches: Patches, session: Session) -> None:
    """Batch sizes written out in DeepSpeed's config have to follow the changed arguments."""
    if session.settings.changes_batch and session.settings.framework == "trainer":

        @patches.around(need(module, "HfTrainerDeepSpeedConfig"), "trainer_config_process")
        def process(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
            self.config.update(dict.fromkeys(BATCH_KEYS, "auto"))
            original(self, *args, **kwargs)


def patch_trainer(module: Any, patches: Patches, session: Session) -> None:
    trainer_class = need(module, "Trainer")
    need(trainer_class, "training_step")
    watcher_class = _watcher_class(need(module, "TrainerCallback"), session)
    settings = session.settings

    @patches.around(trainer_class, "train", "resume_from_checkpoint")
    def train(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, trainer, *args, **kwargs)
        if trainer.model is not None:
            adapt_model(trainer.model, session)
        with ExitStack() as whole_training, ExitStack() as until_first_step:
            if session.resuming and not session.loaded:
                session.require_framework("trainer")
                session.require_rank_count()
                _undo_later_edits(trainer.args, session)
                call.arguments["resume_from_checkpoint"] = settings.checkpoint
                until_first_step.enter_context(session.setting_up())
                if not getattr(trainer.args, "auto_find_batch_size", False):
                    batch_sizes.append(trainer.args.train_batch_size)
                    until_first_step.callback(batch_sizes.clear)
            watcher = watcher_class(trainer, until_first_step)
            trainer.add_callback(watcher)
            whole_training.callback(trainer.remove_callback, watcher)
            whole_training.callback(setattr, session, "in_trainer", False)
            whole_training.enter_context(_watching_losses(trainer, session))
            session.in_trainer = True
            return call()

    @patches.around(trainer_class, "_save_checkpoint")
    def save_checkpoint(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        run = trainer.args.output_dir
        with ExitStack() as stack:
            stack.enter_context(session.saving(os.path.join(run, f"checkpoint-{trainer.state.global_step}"), run))
            if session.holds_rotation:
                # Through the dict, since some releases freeze the arguments.
                fields = vars(trainer.args)
                stack.callback(fields.update, save_total_limit=trainer.args.save_total_limit)
                fields.update(save_total_limit=None)
            return original(trainer, *args, **kwargs)

    batch_sizes: list[int] = []
    if session.resuming:
        _patch_loading(module, patches, session, batch_sizes)


@contextmanager
def _watching_losses(trainer: Any, session: Session) -> Iterator[None]:
    """On the instance, since subclasses replace `training_step` without calling the original."""
    training_step, was_on_instance = trainer.training_step, "training_step" in vars(trainer)

    @functools.wraps(training_step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        session.before_update(trainer.args.per_device_train_batch_size)
        loss = training_step(*args, **kwargs)
        session.progress.note_loss(loss)
        return loss

    trainer.training_step = watched
    try:
        yield
    finally:
        if was_on_instance:
            trainer.training_step = training_step
        else:
            del trainer.training_step


def _undo_later_edits(args: Any, session: Session) -> None:
    """A script may set fields after `TrainingArguments` was built."""
    if os.path.realpath(args.output_dir) != session.settings.run:
        session.redirect(args.output_dir)
        vars(args).update(output_dir=session.settings.run)
    if session.settings.precision and args.fp16:
        vars(args).update(fp16=False)


def _patch_loading(module: Any, patches: Patches, session: Session, batch_sizes: list[int]) -> None:
    trainer_class, state_class = module.Trainer, need(module, "TrainerState")
    load_state = need(state_class, "load_from_json").__func__

    def load_from_json(cls: Any, json_path: str) -> Any:
        """4.x releases go back to the micro-batch in the saved state, whatever the arguments say."""
        state = load_state(cls, json_path)
        if batch_sizes and getattr(state, "train_batch_size", None) is not None:
            state.train_batch_size = batch_sizes[0]
        return state

    patches.replace(state_class, "load_from_json", classmethod(load_from_json))

    @patches.around(trainer_class, "_get_learning_rate")
    def get_learning_rate(original: Function, trainer: Any) -> Any:
        rate = original(trainer)
        return rate if rate is None else rate * session.settings.lr_scale

    if hasattr(trainer_class, "_load_scaler"):  # Earlier releases check for a scaler themselves.

        @patches.around(trainer_class, "_load_scaler")
        def load_scaler(original: Function, trainer: Any, checkpoint: Any) -> None:
            if trainer.accelerator.scaler is not None:
                original(trainer, checkpoint)


def _wind_scheduler_forward(scheduler: Any, updates: int) -> None:
    """Under DeepSpeed, 4.31 does not save Trainer's own scheduler, and would warm up again."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    if hasattr(scheduler, "lr_lambdas") and scheduler.last_epoch == 0 and updates > 0:
        scheduler.last_epoch = updates - 1
        scheduler.step()


def _watcher_class(callback_class: Any, session: Session) -> Any:
    class Watcher(callback_class):  # type: ignore[misc]
        def __init__(self, trainer: Any, until_first_step: ExitStack) -> None:
            self.trainer = trainer
            self.until_first_step = until_first_step
            self.engine: Any = None

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.until_first_step.close()
            if session.resuming and not session.loaded:
                session.loaded = state.global_step == session.settings.step
                session.require_loaded()
            session.progress.step = state.global_step
            self.engine = getattr(self.trainer, "deepspeed", None)
            if session.resuming and self.engine is not None:
                _wind_scheduler_forward(self.trainer.lr_scheduler, state.global_step - self.engine.skipped_steps)
            if state.global_step:
                session.note_own_resume(args.output_dir)
            session.note_start(self._precision(args))

        def _precision(self, args: Any) -> str:
            if self.engine is not None:
                return precision_of_engine(self.engine)
            mixed = getattr(getattr(self.trainer, "accelerator", None), "mixed_precision", None)
            return "fp16" if args.fp16 or mixed == "fp16" else "bf16" if args.bf16 or mixed == "bf16" else "fp32"

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if self.engine is not None:
                scale = scale_of_engine(self.engine)
            else:
                scale = scale_of_scaler(getattr(getattr(self.trainer, "accelerator", self.trainer), "scaler", None))
            session.progress.end_step(state.global_step, scale, losses_add_up=True)
            if session.precision_is_over:
                control.should_save = True

        def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            session.progress.flush()

    return Watcher
