"""PyTorch Lightning, as `lightning.pytorch` or as `pytorch_lightning`."""

from __future__ import annotations

import importlib
import os
import re
import signal
import sys
import threading
from contextlib import ExitStack
from typing import Any

from .lightning_saves import folders_of, name_the_run, patch_saves, save_now
from .models import adapt_model
from .patching import Call, Function, Patches, need
from .progress import scale_of_engine, scale_of_scaler
from .session import SECOND_TRAINING, Session

_SETTINGS = ("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val", "world_size")


def patch_lightning(module: Any, patches: Patches, session: Session) -> None:
    package = module.__name__[: -len(".trainer.trainer")]
    trainer_class = need(module, "Trainer")
    callbacks = importlib.import_module(f"{package}.callbacks")
    watcher_class = _watcher_class(need(callbacks, "Callback"), session)
    returned: list[bool] = []
    patch_saves(module, need(callbacks, "ModelCheckpoint"), patches, session)
    if session.settings.precision:
        _patch_precision(need(module, "_AcceleratorConnector"), patches, session.settings.precision)

    # Unlike `fit`, this runs in each rank's own process, whether the script was started again or spawned.
    @patches.around(trainer_class, "_run", "model", "ckpt_path")
    def run(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, trainer, *args, **kwargs)
        if trainer.state.fn != "fit":
            with session.phase("evaluation"):
                return call()
        if any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks):  # A search by the Tuner.
            with session.setting_up():
                return call()
        if returned or session.in_trainer or session.has_finished:
            session.leave_alone(SECOND_TRAINING)
            return call()
        if session.has_begun:  # The call before this one raised.
            session.start_over()
        with ExitStack() as whole_training, ExitStack() as until_first_step:
            until_first_step.enter_context(session.setting_up())
            if session.resuming and not session.loaded:
                session.require_framework("lightning")
                call.arguments["ckpt_path"] = session.settings.checkpoint
            watcher = watcher_class(until_first_step)
            trainer.callbacks.insert(0, watcher)
            whole_training.callback(lambda: watcher in trainer.callbacks and trainer.callbacks.remove(watcher))
            whole_training.callback(setattr, session, "in_trainer", False)
            whole_training.callback(session.stop_watching)
            session.in_trainer = True
            result = call()
            returned.append(True)
            return result

    if session.settings.framework == "lightning":
        loops = importlib.import_module(f"{package}.loops.training_epoch_loop")
        _keep_data_position(need(loops, "_TrainingEpochLoop"), patches, session)


def _patch_precision(connector_class: Any, patches: Patches, precision: str) -> None:
    @patches.around(connector_class, "__init__", "precision", "plugins", "strategy")
    def init(original: Function, *args: Any, **kwargs: Any) -> None:
        call = Call(original, *args, **kwargs)
        arguments = call.arguments
        plugins = arguments["plugins"] if isinstance(arguments["plugins"], (list, tuple)) else [arguments["plugins"]]
        own = [*plugins, getattr(arguments["strategy"], "_precision_plugin", None)]
        # Lightning takes a precision plugin or the flag, not both. The first step shows what such a plugin does.
        if not any(hasattr(plugin, "forward_context") for plugin in own):
            bf16 = "bf16-true" if arguments["precision"] == "bf16-true" else "bf16-mixed"
            arguments["precision"] = bf16 if precision == "bf16" else "32-true"
        call()


def _keep_data_position(loop_class: Any, patches: Patches, session: Session) -> None:
    """Within an epoch Lightning counts on from the saved batch, but feeds the epoch's first batches again."""
    is_first = True

    @patches.around(loop_class, "on_run_start", "data_fetcher")
    def on_run_start(original: Function, loop: Any, data_fetcher: Any) -> None:
        nonlocal is_first
        original(loop, data_fetcher)
        if not is_first or not session.loaded:
            return
        is_first, done, trainer = False, loop.batch_progress.current.ready, loop.trainer
        loaders = trainer.fit_loop._combined_loader.flattened
        if not 0 < done < trainer.num_training_batches or all(hasattr(loader, "state_dict") for loader in loaders):
            return
        is_stock = all(map(_is_stock, loaders)) and type(data_fetcher).__name__ == "_PrefetchDataFetcher"
        if not is_stock or (trainer.datamodule is not None and trainer.datamodule.state_dict()):
            session.warn(
                "Unless the script restores its data position, Lightning feeds the epoch's first batches again."
            )
            return
        with session.phase("skipping batches"):
            iter(data_fetcher)
            for _ in range(done):
                next(data_fetcher)


def _is_stock(loader: Any) -> bool:
    """A loader or sampler of the script's own, or a stream, may skip ahead by itself."""
    if isinstance(getattr(loader, "dataset", None), sys.modules["torch"].utils.data.IterableDataset):
        return False
    parts = (loader, getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None))
    return all(type(part).__module__.startswith("torch.") for part in parts)


def _take_back_sigterm(trainer: Any) -> None:
    """Lightning's handler broadcasts in the middle of whatever collective is under way, and the ranks then hang."""
    before = getattr(trainer._signal_connector, "_original_handlers", {}).get(signal.SIGTERM)
    if before is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, before)


def _precision_of(trainer: Any) -> str:
    found = re.match(r"bf16|16", str(trainer.precision))
    return "fp32" if found is None else {"16": "fp16", "bf16": "bf16"}[found[0]]


def _scale_of(trainer: Any) -> Any:
    engine = getattr(trainer.strategy, "deepspeed_engine", None)
    if engine is not None:
        return scale_of_engine(engine)
    return scale_of_scaler(getattr(trainer.precision_plugin, "scaler", None))


def _watcher_class(callback_class: Any, session: Session) -> Any:
    class Watcher(callback_class):  # type: ignore[misc]
        def __init__(self, until_first_step: ExitStack) -> None:
            self.until_first_step = until_first_step
            self.evaluation = ExitStack()
            self.is_watching = False

        def setup(self, trainer: Any, model: Any, stage: str) -> None:
            session.claim_training()  # No sooner, since only now does a rank that Lightning started know its number.
            if session.resuming and not session.loaded:
                session.require_rank_count()
            adapt_model(model, session)

        def on_train_start(self, trainer: Any, model: Any) -> None:
            self.until_first_step.close()
            if session.resuming and not session.loaded:
                session.loaded = trainer.ckpt_path == session.settings.checkpoint
                session.require_loaded()
            if session.is_alone:
                return
            if len(trainer.optimizers) > 1:
                session.leave_unwatched("The model has several optimizers, so ckpt cannot tell its steps.")
                return
            self.is_watching = True
            if session.settings.auto and trainer.world_size > 1 and folders_of(trainer):
                _take_back_sigterm(trainer)
            name_the_run(trainer, session)
            session.progress.step = trainer.global_step
            session.note_start(_precision_of(trainer))
            own = {f"hparams.{name}": value for name, value in model.hparams.items() if _is_plain(value)}
            session.note_settings({**{name: getattr(trainer, name) for name in _SETTINGS}, **own})

        def on_train_batch_start(self, *_: Any) -> None:
            if self.is_watching:
                session.before_update(None)

        def on_before_optimizer_step(self, trainer: Any, model: Any, optimizer: Any) -> None:
            if not self.is_watching or not session.skips_update(trainer.global_step + 1):
                return
            if hasattr(trainer.strategy, "deepspeed_engine"):
                message = "ckpt cannot leave out an update under Lightning with DeepSpeed."
                session.refuse("cannot_skip", message, "Take the bad batch out of the data.")
            optimizer.zero_grad(set_to_none=True)  # An optimizer passes over what has no gradient.

        def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, *_: Any) -> None:
            if not self.is_watching:
                return
            session.progress.note_loss(outputs.get("loss") if isinstance(outputs, dict) else outputs)
            if trainer.global_step > session.progress.step:
                losses_add_up = model.automatic_optimization
                session.progress.end_step(trainer.global_step, _scale_of(trainer), losses_add_up=losses_add_up)
                hands_over = session.precision_is_over and session.hand_over_from is None
                if folders_of(trainer) and (session.wants_save() or hands_over):
                    save_now(trainer)

        def on_validation_start(self, *_: Any) -> None:
            if self.is_watching:  # The sanity check is too short to tell how long a validation takes.
                self.evaluation.enter_context(session.phase("evaluation"))

        def on_validation_end(self, *_: Any) -> None:
            self.evaluation.close()

        def on_train_end(self, trainer: Any, model: Any) -> None:
            session.progress.flush()
            # A callback may stop early for good, or to answer a notice.
            if self.is_watching and not (trainer.should_stop and session.notices.script_was_told):
                session.note_end(trainer.max_steps)

    return Watcher


def _is_plain(value: Any) -> bool:
    return isinstance(value, (int, float, str)) and os.sep not in str(value)
