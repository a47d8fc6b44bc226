"""transformers: `TrainingArguments` and `Trainer`."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Iterator

from .batch import checking_accumulation, fit_batch
from .for_deepspeed import BATCH_KEYS, precision_of_engine
from .for_fsdp import report_global_batch
from .models import adapt_model
from .patching import Call, Function, Patches, need, replaced
from .paths import in_new_run
from .progress import scale_of_engine, scale_of_scaler
from .session import SECOND_TRAINING, Session
from .training_settings import deciding

_CHANGED_FIELDS = ("output_dir", "logging_nan_inf_filter", "per_device_train_batch_size", "gradient_accumulation_steps")
_PRECISION_FIELDS = ("fp16", "bf16")
_RL_TRAINER = re.compile(r"GRPO|GSPO|PPO|RLOO|OnlineDPO|XPO|NashMD")
_RL_LOGS = frozenset(("reward", "kl", "objective/kl"))
# By the id of each `TrainingArguments` that was changed. An attribute would be saved with it.
_as_written: dict[int, tuple[Any, dict[str, Any]]] = {}


class _NoStepLeft(BaseException):
    """Trainer looks at its last step only after it has trained one."""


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
        if session.has_finished:
            session.drop_remedies()
        if not session.resuming or _is_for_another_run(args, session):
            original(args)
            return
        fields = {name: getattr(args, name, None) for name in (*_CHANGED_FIELDS, *_PRECISION_FIELDS)}
        _as_written.setdefault(id(args), (args, fields))
        if args.output_dir is not None:
            session.redirect(args.output_dir)  # For its warning: the folder is replaced whatever it was.
        if not _is_in_place(args, session):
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
            # With no accumulation left, `checking_accumulation` has nothing to measure.
            has_lost_it = batch[1] == 1 != session.script_accumulation
            if has_lost_it and sys.modules["transformers"].__version__.startswith("4.46."):
                session.warn(
                    "transformers 4.46 scales some models' gradients with the accumulation, which has changed."
                )
        original(args)

    if settings.precision == "bf16" and hasattr(module, "is_torch_bf16_gpu_available"):
        # With no GPU, transformers wants `use_cpu` before it allows bf16, and that flag turns DeepSpeed off.
        @patches.around(module, "is_torch_bf16_gpu_available")
        def bf16_available(original: Function) -> bool:
            return bool(original()) or not sys.modules["torch"].cuda.is_available()


def _is_for_another_run(args: Any, session: Session) -> bool:
    """Earlier arguments of this script named the run, and these do not."""

    def names_run(folder: Any) -> bool:
        return folder is not None and in_new_run(os.fspath(folder), session.settings) is not None

    return not names_run(args.output_dir) and any(names_run(fields["output_dir"]) for _, fields in _as_written.values())


def _is_in_place(args: Any, session: Session) -> bool:
    return args.output_dir is not None and os.path.realpath(args.output_dir) == session.settings.run


def _give_arguments_back(args: Any, session: Session) -> None:
    """For a second training whose arguments were built before ckpt could know of it."""
    fields = _as_written.pop(id(args), (None, {}))[1]
    if any(bool(fields[name]) != bool(getattr(args, name)) for name in _PRECISION_FIELDS if name in fields):
        message = "The script's second training was set up with the precision that was meant for its first."
        session.refuse("second_training", message, "Give each training a command of its own.")
    vars(args).update({name: fields[name] for name in _CHANGED_FIELDS if fields.get(name) is not None})


def patch_deepspeed_batch(module: Any, patches: Patches, session: Session) -> None:
    """Batch sizes written out in DeepSpeed's config have to follow the changed arguments."""
    if session.settings.changes_batch and session.settings.framework == "trainer":

        @patches.around(need(module, "HfTrainerDeepSpeedConfig"), "trainer_config_process")
        def process(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
            if session.resuming:
                self.config.update(dict.fromkeys(BATCH_KEYS, "auto"))
            original(self, *args, **kwargs)


def patch_trainer(module: Any, patches: Patches, session: Session) -> None:
    trainer_class = need(module, "Trainer")
    need(trainer_class, "training_step")
    watcher_class = _watcher_class(need(module, "TrainerCallback"), session)
    settings = session.settings
    returned: list[bool] = []
    if settings.auto:
        session.rotation.guard()

    @patches.around(trainer_class, "train", "resume_from_checkpoint")
    def train(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        session.note_run(trainer.args.output_dir)
        call = Call(original, trainer, *args, **kwargs)
        if returned or session.in_trainer or session.has_finished or call.arguments.get("trial") is not None:
            _give_arguments_back(trainer.args, session)
            session.leave_alone(SECOND_TRAINING)
        elif session.has_begun:  # The call before this one raised.
            session.start_over()
            session.loaded = session.resuming and bool(call.arguments["resume_from_checkpoint"])
        if not session.claim_training():
            _give_arguments_back(trainer.args, session)
            return call()
        if trainer.model is not None:
            adapt_model(trainer.model, session)
        with ExitStack() as whole_training, ExitStack() as until_first_step:
            if session.resuming and not session.loaded:
                session.require_framework("trainer")
                report_global_batch(trainer, session)
                session.require_rank_count()
                _undo_later_edits(trainer.args, session)
                call.arguments["resume_from_checkpoint"] = settings.checkpoint
                until_first_step.enter_context(session.setting_up())
                if not getattr(trainer.args, "auto_find_batch_size", False):
                    batch_sizes.append(trainer.args.train_batch_size)
                    until_first_step.callback(batch_sizes.clear)
            watcher = watcher_class(trainer, until_first_step, call.arguments["resume_from_checkpoint"])
            trainer.add_callback(watcher)
            whole_training.callback(trainer.remove_callback, watcher)
            whole_training.callback(setattr, session, "in_trainer", False)
            whole_training.enter_context(_watching_losses(trainer, session))
            whole_training.callback(session.stop_watching)
            whole_training.enter_context(_telling_phases(trainer, watcher.between_epochs, session))
            session.in_trainer = True
            _describe(trainer, session)
            if settings.auto and _saves_only_the_model(trainer):
                session.warn(
                    "With `save_only_model`, Trainer's checkpoints hold no optimizer state, so `--auto` cannot go "
                    "back to them after a crash. Only the save that ckpt asks for after a signal holds it."
                )
            try:
                result = call()
            except _NoStepLeft:
                result = _end_without_a_step(trainer)
            # A callback may stop early for good, or to answer a notice.
            if trainer.state.global_step >= trainer.state.max_steps or not session.notices.script_was_told:
                session.note_end(trainer.state.max_steps)
            returned.append(True)
            return result

    @patches.around(trainer_class, "_save_checkpoint")
    def save_checkpoint(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        run = trainer.args.output_dir
        with session.saving(os.path.join(run, f"checkpoint-{trainer.state.global_step}"), run):
            can_save_more = not getattr(trainer, "is_distributed_loading_by_transformers", False)
            if not (_saves_only_the_model(trainer) and can_save_more and _is_answering(trainer, watcher_class)):
                return original(trainer, *args, **kwargs)
            vars(trainer.args).update(save_only_model=False)
            try:
                return original(trainer, *args, **kwargs)
            finally:
                vars(trainer.args).update(save_only_model=True)

    batch_sizes: list[int] = []
    if session.resuming:
        _patch_loading(module, patches, session, batch_sizes)


def _saves_only_the_model(trainer: Any) -> bool:
    return bool(getattr(trainer.args, "save_only_model", False))


def _is_answering(trainer: Any, watcher_class: Any) -> bool:
    """Whether this save is the one that ckpt asked for after a notice, which the training is to go on from."""
    return any(isinstance(one, watcher_class) and one.is_answering for one in trainer.callback_handler.callbacks)


def _describe(trainer: Any, session: Session) -> None:
    """Report the settings as the script has them, without ckpt's remedies."""
    settings = deciding({**vars(trainer.args), **_as_written.get(id(trainer.args), (None, {}))[1]})
    if model_type := getattr(getattr(trainer.model, "config", None), "model_type", None):
        settings["model_type"] = model_type
    with suppress(TypeError, NotImplementedError):  # A stream has no length.
        settings["training_samples"] = len(trainer.train_dataset)
    session.note_settings({name: value for name, value in settings.items() if not name.startswith("_")})
    if any(_RL_TRAINER.search(kind.__name__) for kind in type(trainer).__mro__):
        session.emit("reinforcement")


def _end_without_a_step(trainer: Any) -> Any:
    if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint is not None:
        trainer._load_best_model()
    trainer.control = trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    trainer.is_in_train = False
    metrics = {"train_runtime": 0.0, "train_loss": 0.0, "epoch": trainer.state.epoch}
    return sys.modules["transformers.trainer_utils"].TrainOutput(trainer.state.global_step, 0.0, metrics)


@contextmanager
def _watching_losses(trainer: Any, session: Session) -> Iterator[None]:
    """On the instance, since subclasses replace `training_step` without calling the original."""
    training_step = trainer.training_step
    last_loss = None

    @functools.wraps(training_step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal last_loss
        session.before_update(trainer.args.per_device_train_batch_size)
        with checking_accumulation(trainer, session) as returned:
            returned.append(loss := training_step(*args, **kwargs))
        if session.skips_update(session.progress.step + 1):
            # A NaN in Trainer's log would condemn every later checkpoint.
            loss = loss.nan_to_num(0, 0, 0) if last_loss is None else last_loss
        elif session.skips_update(session.progress.step + 2):
            last_loss = loss.detach().clone()
        session.progress.note_loss(loss)
        return loss

    with replaced(trainer, "training_step", watched):
        yield


@contextmanager
def _telling_phases(trainer: Any, between_epochs: ExitStack, session: Session) -> Iterator[None]:
    """Each phase includes its callbacks, which may upload or evaluate, and whatever a subclass does in its place."""
    handler = trainer.callback_handler

    def in_phase(kind: str, function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with session.phase(kind):
                return function(*args, **kwargs)

        return call

    def on_epoch_end(*args: Any, **kwargs: Any) -> Any:
        between_epochs.enter_context(session.phase("new epoch"))
        return end_epoch(*args, **kwargs)

    end_epoch = handler.on_epoch_end
    with ExitStack() as stack:
        stack.enter_context(between_epochs)
        stack.enter_context(replaced(trainer, "evaluate", in_phase("evaluation", trainer.evaluate)))
        stack.enter_context(replaced(handler, "on_save", in_phase("callbacks of a save", handler.on_save)))
        stack.enter_context(replaced(handler, "on_epoch_end", on_epoch_end))
        yield


def _undo_later_edits(args: Any, session: Session) -> None:
    """A script may set fields after `TrainingArguments` was built."""
    if not _is_in_place(args, session):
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
        def __init__(self, trainer: Any, until_first_step: ExitStack, resumes_from: Any) -> None:
            self.resumes_from = resumes_from
            self.trainer = trainer
            self.until_first_step = until_first_step
            self.engine: Any = None
            self.between_epochs = ExitStack()
            self.has_begun = self.is_answering = self.has_told_of_rewards = False

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.until_first_step.close()
            if self.has_begun:  # `auto_find_batch_size` has lowered the batch.
                session.start_over()
            self.has_begun = True
            if session.resuming and not session.loaded:
                session.loaded = state.global_step == session.settings.step
                session.require_loaded()
            session.progress.step = state.global_step
            self.engine = getattr(self.trainer, "deepspeed", None)
            if session.resuming and self.engine is not None:
                _wind_scheduler_forward(self.trainer.lr_scheduler, state.global_step - self.engine.skipped_steps)
            loaded = os.path.realpath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
            is_elsewhere = (
                isinstance(self.resumes_from, (str, os.PathLike)) and os.path.realpath(self.resumes_from) != loaded
            )
            if state.global_step and not is_elsewhere:
                session.note_own_resume(args.output_dir, loaded)
                session.rotation.note_loaded(loaded, state.global_step)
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
            if session.wants_save(saves_itself=True):
                # Trainer's own answer to SIGTERM makes a save, and one is enough.
                if getattr(args, "enable_jit_checkpoint", False) and session.notices.script_was_told:
                    session.answer_notice()
                    return
                self.is_answering = control.should_save = True
                control.should_evaluate = control.should_evaluate and not session.notices.is_ending

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self._answer()

        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.between_epochs.close()
            self._answer()  # An evaluation may have called the save off, as with `save_strategy="best"`.

        def _answer(self) -> None:
            if self.is_answering:
                self.is_answering = False
                session.answer_notice()

        def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if session.settings.stops_at_last_step and state.global_step >= state.max_steps > 0:
                raise _NoStepLeft

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if control.should_training_stop or state.global_step >= state.max_steps:
                session.pulse.stop()  # Loading the best model and the callbacks' uploads may take any time.

        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if not self.has_told_of_rewards and _RL_LOGS & set(logs or ()):
                self.has_told_of_rewards = True
                session.emit("reinforcement")
            entry = state.log_history[-1] if state.log_history else {}
            if session.skips_update(state.global_step) and not math.isfinite(entry.get("grad_norm") or 0):
                del entry["grad_norm"]

        def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            session.progress.flush()

    return Watcher
