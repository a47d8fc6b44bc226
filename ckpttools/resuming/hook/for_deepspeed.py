"""DeepSpeed: its config and its engine, under Trainer, Accelerate or a bare loop."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from contextlib import nullcontext
from typing import Any, Callable

from .batch import fit_batch
from .claim import is_retried_for_memory
from .deepspeed_state import load_in_any_precision
from .extra_save import extra_save, renumbered
from .models import adapt_model
from .patching import Call, Function, MisfitError, Patches, need
from .paths import in_new_run, is_one_save, run_around
from .progress import scale_of_engine
from .session import Session
from .skipping import engine_without_update

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_TIED_TO_PRECISION = ("bfloat16", "amp", "torch_autocast", "data_types", "communication_data_type")


def set_precision(config: dict[str, Any], precision: str) -> None:
    for key in _TIED_TO_PRECISION:
        config.pop(key, None)
    config["fp16"] = {"enabled": False}
    config["bf16"] = {"enabled": precision == "bf16"}


def precision_of_engine(engine: Any) -> str:
    return "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "fp32"


def _comes_after_own_loop(session: Session) -> bool:
    return session.has_begun and not session.in_trainer and not is_retried_for_memory()


def patch_config(module: Any, patches: Patches, session: Session) -> None:
    settings = session.settings
    config_class = need(module, "DeepSpeedConfig")
    if settings.precision:

        @patches.around(config_class, "_initialize_params")
        def initialize(original: Function, config: Any, fields: dict[str, Any]) -> None:
            if session.has_finished or _comes_after_own_loop(session):
                original(config, fields)
                return
            # Copies, so that the script's own dict stays as it was. `_param_dict` is what checkpoints record.
            fields, config._param_dict = dict(fields), dict(config._param_dict)
            set_precision(fields, str(settings.precision))
            set_precision(config._param_dict, str(settings.precision))
            original(config, fields)

    if settings.changes_batch and settings.framework == "deepspeed":

        @patches.around(config_class, "_set_batch_related_parameters")
        def set_batch(original: Function, config: Any) -> None:
            original(config)
            if _comes_after_own_loop(session):
                return
            asked = config.script_micro_batch = config.train_micro_batch_size_per_gpu
            micro_batch, accumulation = fit_batch(session, asked, config.gradient_accumulation_steps)
            sizes = dict(
                zip(BATCH_KEYS, (int(micro_batch * accumulation * config.world_size), micro_batch, accumulation))
            )
            vars(config).update(sizes)
            config._param_dict = {**config._param_dict, **sizes}


def patch_zero_init(module: Any, patches: Patches, session: Session) -> None:
    """`zero.Init` builds the weights in fp16 unless told otherwise, before any engine exists."""
    if session.settings.precision:

        @patches.around(need(module, "InsertPostInitMethodToModuleSubClasses"), "_set_dtype")
        def set_dtype(original: Function, context: Any, *args: Any, **kwargs: Any) -> None:
            if session.has_finished or _comes_after_own_loop(session):
                original(context, *args, **kwargs)
                return
            torch = sys.modules["torch"]
            context.dtype = torch.bfloat16 if session.settings.precision == "bf16" else torch.float32


def patch_engine(module: Any, patches: Patches, session: Session) -> None:
    engine_class = need(module, "DeepSpeedEngine")
    for name in ("fp16_enabled", "bfloat16_enabled", "zero_optimization_stage", "train_micro_batch_size_per_gpu"):
        need(engine_class, name)

    @patches.around(engine_class, "__init__", "model")
    def init(original: Function, *args: Any, **kwargs: Any) -> None:
        call = Call(original, *args, **kwargs)
        config = getattr(call.arguments.get("config_class"), "_param_dict", {})
        if not session.in_trainer and (call.arguments.get("optimizer") is not None or "optimizer" in config):
            session.set_up_own_loop()
            session.arguments.update(_settings_of(config))
        adapt_model(call.arguments["model"], session)
        with session.setting_up():
            call()

    @patches.around(engine_class, "save_checkpoint", "save_dir", "tag")
    def save_checkpoint(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, engine, *args, **kwargs)
        if not call.arguments["save_dir"]:
            return call()
        folder = call.arguments["save_dir"] = session.redirect(call.arguments["save_dir"])
        folder, tag = os.path.realpath(folder), call.arguments["tag"]
        if is_one_save(folder) and folder != session.settings.run:
            checkpoint, run = folder, run_around(folder)
        else:
            checkpoint = os.path.join(folder, f"global_step{engine.global_steps}" if tag is None else str(tag))
            run = os.path.dirname(checkpoint)
        is_outermost = not session.in_trainer and not session.is_saving
        with session.saving(checkpoint, run):
            result = call()
        if is_outermost:
            _repeat_save(engine, checkpoint, call.arguments, session)
        return result

    _watch_steps(engine_class, patches, session)
    if session.resuming:
        _patch_load(engine_class, patches, session)
    else:

        @patches.around(engine_class, "load_checkpoint", "load_dir")
        def load_checkpoint(original: Function, engine: Any, load_dir: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(engine, load_dir, *args, **kwargs)
            if engine.global_steps:
                folder = os.path.realpath(load_dir)
                is_save = is_one_save(folder)
                loaded = folder if is_save else result[0] and os.path.dirname(result[0])
                session.note_own_resume(run_around(folder) if is_save else folder, loaded)
            return result

    if session.settings.changes_batch and session.settings.framework == "deepspeed":
        _check_micro_batch(engine_class, patches, session)


def _settings_of(config: dict[str, Any]) -> dict[str, Any]:
    settings = {"gradient_clipping": config.get("gradient_clipping")}
    for part in ("optimizer", "scheduler"):
        fields = config.get(part) or {}
        settings.update({f"{part}.{name}": value for name, value in fields.get("params", {}).items()})
        settings.update({part: fields["type"]} if "type" in fields else {})
    return settings


def _repeat_save(engine: Any, checkpoint: str, arguments: dict[str, Any], session: Session) -> None:
    """Keep the way to save as the script just did, for a notice."""
    reference, saved_step = weakref.ref(engine), session.progress.step
    options = {name: value for name, value in arguments.items() if name not in ("self", "client_state")}
    client_state = arguments.get("client_state") or {}
    if not all(type(value) is int and value == saved_step for value in client_state.values()):
        extra_save(session).learn(checkpoint, lambda _: None)  # Only the script knows what these hold by now.
        return
    counters = list(client_state)

    def plan(step: int) -> Callable[[], Any] | None:
        parent, name = os.path.split(os.path.normpath(options["save_dir"]))
        changed: dict[str, Any] = {"client_state": dict.fromkeys(counters, step)}
        if os.path.realpath(options["save_dir"]) == checkpoint:
            folder = renumbered(name, saved_step, step)
            changed["save_dir"] = folder and os.path.join(parent, folder)
        if options["tag"] is not None:
            tag = str(options["tag"])
            changed["tag"] = renumbered(tag, saved_step, step) or (tag if changed.get("save_dir") else None)
        save = getattr(reference(), "save_checkpoint", None)
        return None if save is None or None in changed.values() else functools.partial(save, **{**options, **changed})

    extra_save(session).learn(checkpoint, plan)


def _watch_steps(engine_class: Any, patches: Patches, session: Session) -> None:
    watched: list[Any] = []

    def is_watched(engine: Any) -> bool:
        if not session.in_trainer and (not watched or (watched[0]() is None and not session.has_begun)):
            watched[:] = [weakref.ref(engine)]
            session.note_start(precision_of_engine(engine))
        return not session.in_trainer and engine is watched[0]()

    @patches.around(engine_class, "backward")
    def backward(original: Function, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if is_watched(engine):
            extra_save(session).save_if_due()
            session.pulse.beat()
            session.progress.note_loss(loss)
        return original(engine, loss, *args, **kwargs)

    # Every rank comes through here, which is not so for `backward` in a pipeline or after `loss.backward()`.
    @patches.around(engine_class, "_take_model_step")
    def take_model_step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        if is_watched(engine):
            session.before_update(engine.train_micro_batch_size_per_gpu())
        with engine_without_update(engine) if session.skips_update(session.progress.step + 1) else nullcontext():
            original(engine, *args, **kwargs)
        if is_watched(engine):
            # An Accelerate loop's steps are counted from the number in its checkpoint's name, as doctor does.
            step = session.progress.step + 1 if session.settings.framework == "accelerate" else engine.global_steps
            session.progress.end_step(step, scale_of_engine(engine))
            extra_save(session).end_step([engine])


def _patch_load(engine_class: Any, patches: Patches, session: Session) -> None:
    settings = session.settings

    @patches.around(engine_class, "load_checkpoint", "load_dir", "tag", "load_optimizer_states")
    def load_checkpoint(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, engine, *args, **kwargs)
        arguments = call.arguments
        asked = arguments["load_dir"]
        if asked is None or in_new_run(os.fspath(asked), settings) is None:
            session.other_load = session.other_load if asked is None else os.fspath(asked)
            return call()
        arguments["load_dir"] = session.redirect(asked)
        if arguments.get("load_module_only") or not arguments["load_optimizer_states"]:
            session.other_load = "the weights alone"
            return call()
        is_bare_resume = settings.framework == "deepspeed" and not session.loaded
        if is_bare_resume:
            session.require_rank_count()
            folder, tag = os.path.split(str(settings.tag_folder))
            if arguments["tag"] not in (None, tag):
                session.warn(f"The script asked for the tag {arguments['tag']} and was given {tag}.")
            elif os.path.realpath(arguments["load_dir"]) != folder:
                session.warn(
                    f"The script asked for {asked} and was given {folder}. "
                    "If it takes its step from the folder's name, it is now at the wrong step."
                )
            arguments.update(load_dir=folder, tag=tag)
        try:
            with session.setting_up():
                result = load_in_any_precision(engine, call, session)
        except MisfitError as misfit:
            session.misfit("deepspeed", str(misfit))
            raise
        if result[0] is None and not session.loaded:
            message = f"DeepSpeed could not load {settings.checkpoint}."
            session.refuse("not_resumed", message, "Its reason is in the training's output above.")
        if is_bare_resume:
            session.loaded = True
            session.note_start(precision_of_engine(engine))
        return result


def _check_micro_batch(engine_class: Any, patches: Patches, session: Session) -> None:
    """A loop with a batch size of its own would train on a larger global batch without a word."""
    checked: list[bool] = []

    @patches.around(engine_class, "forward")
    def forward(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not checked and engine.module.training and sys.modules["torch"].is_grad_enabled():
            checked.append(True)
            fitted, asked = engine.train_micro_batch_size_per_gpu(), engine._config.script_micro_batch
            sizes = _leading_sizes([args, kwargs])
            if asked in sizes and fitted not in sizes:
                session.refuse(
                    "cannot_split",
                    f"The script feeds {asked} samples at a time whatever DeepSpeed's micro-batch is, now {fitted}.",
                    "Change the batch size and the accumulation with the script's own settings, "
                    "or have it ask `engine.train_micro_batch_size_per_gpu()`.",
                )
        return original(engine, *args, **kwargs)


def _leading_sizes(value: Any) -> set[int]:
    if hasattr(value, "shape"):
        return set(value.shape[:1])
    items = value.values() if hasattr(value, "values") else value if isinstance(value, (list, tuple)) else ()
    return {size for item in items for size in _leading_sizes(item)}
