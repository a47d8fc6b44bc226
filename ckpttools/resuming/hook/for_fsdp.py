"""FSDP: a script's own precision policy, sharded moments, and the batch and the schedule on another number of ranks."""

from __future__ import annotations

import glob
import importlib
import json
import math
import os
import sys
from contextlib import suppress
from typing import Any

from .patching import Call, Function, Patches
from .session import Session, rank_and_world_size

_POLICIES = ("MixedPrecision", "MixedPrecisionPolicy")
_DTYPES = ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype")


def patch_policy(module: Any, patches: Patches, session: Session) -> None:
    """A policy casts the weights without any autocast."""
    precision = session.settings.precision
    if not precision:
        return

    def init(original: Function, policy: Any, *args: Any, **kwargs: Any) -> None:
        original(policy, *args, **kwargs)
        torch = sys.modules["torch"]
        for field in _DTYPES:
            if getattr(policy, field, None) in (torch.float16, torch.bfloat16):
                # Through the dict, since FSDP2's policy is frozen.
                vars(policy)[field] = torch.bfloat16 if precision == "bf16" else torch.float32

    for name in _POLICIES:
        if hasattr(module, name):
            patches.around(getattr(module, name), "__init__")(init)


def patch_optimizer_loading(module: Any, patches: Patches, session: Session) -> None:
    """From FSDP1's sharded saves, Accelerate reads only the state that the optimizer has, and a new one has none."""
    if not session.resuming:
        return

    @patches.around(module, "load_fsdp_optimizer", "fsdp_plugin", "optimizer", "model", "input_dir", "optimizer_index")
    def load(original: Function, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, *args, **kwargs)
        result, given = call(), call.arguments
        plugin, optimizer = given["fsdp_plugin"], given["optimizer"]
        folder = os.path.join(given["input_dir"], f"optimizer_{given['optimizer_index']}")
        if getattr(plugin, "fsdp_version", 1) == 1 and os.path.isdir(folder) and not _any_rank_has_state(optimizer):
            _load_sharded_state(plugin, given["model"], optimizer, folder)
        return result


def _any_rank_has_state(optimizer: Any) -> bool:
    answers = [False] * rank_and_world_size()[1]
    sys.modules["torch"].distributed.all_gather_object(answers, bool(optimizer.state))
    return any(answers)


def _load_sharded_state(plugin: Any, model: Any, optimizer: Any, folder: str) -> None:
    fsdp = importlib.import_module("torch.distributed.fsdp").FullyShardedDataParallel
    reader = importlib.import_module("torch.distributed.checkpoint").FileSystemReader(folder)
    read = importlib.import_module("torch.distributed.checkpoint.optimizer").load_sharded_optimizer_state_dict
    with fsdp.state_dict_type(model, plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config):
        saved = {"state": {}, **read(model.state_dict(), "optimizer", reader)["optimizer"]}  # Plain SGD has no state.
        optimizer.load_state_dict(fsdp.optim_state_dict_to_load(model=model, optim=optimizer, optim_state_dict=saved))


def report_global_batch(trainer: Any, session: Session) -> None:
    """On other ranks, end the launch with the batch to keep. Trainer saves no arguments beside sharded state."""
    args, now = trainer.args, rank_and_world_size()[1]
    before = _count_files(session, "rng_state_*.pth") or 1
    if before == now or session.settings.batch_per_rank or not _count_files(session, "pytorch_model_fsdp*"):
        return
    message = f"The launch has {now} rank{'s' * (now != 1)}, and the checkpoint is for {before}."
    shares_batches = getattr(getattr(args, "accelerator_config", None), "split_batches", False)
    if shares_batches or getattr(args, "parallelism_config", None) is not None:
        session.refuse("rank_count", f"{message} Its ranks do not each read a batch of their own.", f"Launch {before}.")
    with open(os.path.join(str(session.settings.checkpoint), "trainer_state.json"), encoding="utf-8") as file:
        state = json.load(file)
    per_part = (state.get("train_batch_size") or args.per_device_train_batch_size) * before
    parts = session.script_accumulation or args.gradient_accumulation_steps
    # The script's accumulation may have been adapted to the new ranks already. A stream has no length to tell by.
    with suppress(TypeError, NotImplementedError, ZeroDivisionError):
        batches = math.ceil(len(trainer.train_dataset) / per_part)
        steps_per_epoch = state["global_step"] / state["epoch"]
        if abs(batches / parts - steps_per_epoch) >= 1:
            parts = max(round(batches / steps_per_epoch), 1)
    session.refuse("rank_count", message, f"Launch {before}.", world_size=now, global_batch=per_part * parts)


def _count_files(session: Session, pattern: str) -> int:
    return len(glob.glob(os.path.join(glob.escape(str(session.settings.checkpoint)), pattern)))


def follow_rank_count(accelerator: Any, session: Session) -> None:
    """Call once an Accelerate loop has loaded its state, which FSDP has spread over however many ranks there are."""
    if accelerator.distributed_type != "FSDP":
        return
    before, now = _count_files(session, "random_states_*.pkl"), rank_and_world_size()[1]
    if before == now:
        return
    accelerator.step = 0  # A rank that is new has loaded no count of micro-batches, and all must agree.
    for wrapper in accelerator._schedulers:
        if wrapper.step_with_optimizer and not wrapper.split_batches:
            _recount(wrapper.scheduler, before, now, session)
    session.warn(
        f"The checkpoint is for {before} ranks and the launch has {now}. The script's loop sets its own batch, so "
        f"the global batch and the data position hold only if its batch per rank is now {before}/{now} of what it was."
    )


def _recount(scheduler: Any, before: int, now: int, session: Session) -> None:
    """Accelerate steps a scheduler once for each rank. The count that gives the saved rate is the right one."""
    rules = list(zip(scheduler.base_lrs, scheduler.lr_lambdas)) if hasattr(scheduler, "lr_lambdas") else []
    for count in (scheduler.last_epoch * now // before, scheduler.last_epoch) if rules else ():
        rates = (base * rule(count) for base, rule in rules)
        if all(math.isclose(rate, saved, rel_tol=1e-3) for rate, saved in zip(rates, scheduler.get_last_lr())):
            scheduler.last_epoch = count
            return
    session.refuse(
        "rank_count_schedule",
        f"The script's {type(scheduler).__name__} counts each step once per rank, and cannot go on from the saved rate "
        f"on {now} in place of {before}.",
        f"Launch {before}.",
    )
