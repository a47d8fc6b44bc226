"""Run under torchrun: trains every case, and saves beside each checkpoint what the live engine held."""

import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

from tests.training import toy


def live_weights(engine):
    """Master weights where there are any, else the module's. Floats as fp32."""
    masters = {
        parameter: safe_get_full_fp32_param(parameter)
        for parameter in engine.module.parameters()
        if parameter.requires_grad
    }
    if hasattr(engine.optimizer, "fp32_groups"):
        groups = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True)
        masters = {half: master for pair in groups for half, master in zip(*pair, strict=True)}
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        state = engine.module.state_dict(keep_vars=True)
        best = {name: value if masters.get(value) is None else masters[value] for name, value in state.items()}
        return {name: (t.float() if t.is_floating_point() else t).detach().clone() for name, t in best.items()}


def link_in_stored_order(optimizer):
    """DeepSpeed's `safe_get_*` assume module order, and so return wrong values under round robin."""
    in_module_order, optimizer.bit16_groups = optimizer.bit16_groups, optimizer.round_robin_bit16_groups
    optimizer._link_all_hp_params()
    optimizer._relink_hp_params_optimizer_state()
    optimizer.bit16_groups = in_module_order


def live_state(engine):
    if getattr(engine.optimizer, "round_robin_gradients", False):
        link_in_stored_order(engine.optimizer)
    # BF16_Optimizer does not link its parameters to their moments by itself.
    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
    trained = [(name, parameter) for name, parameter in engine.module.named_parameters() if parameter.requires_grad]
    moments = {
        f"{name}.{moment}": safe_get_full_optimizer_state(parameter, moment)
        for name, parameter in (trained if engine.zero_optimization_stage() else [])
        for moment in ("exp_avg", "exp_avg_sq")
    }
    return {
        "weights": live_weights(engine),
        "moments": {name: tensor.clone() for name, tensor in moments.items()},
        "loss_scale": getattr(engine.optimizer, "cur_scale", None),
        "step": engine.global_steps,
    }


def train(folder):
    for case in toy.CASES:
        engine = toy.start(case)
        for _ in range(2):
            toy.step(engine)
        engine.save_checkpoint(folder / case / "earlier")
        toy.step(engine)
        engine.save_checkpoint(folder / case / "checkpoint")
        record(engine, folder / case / "truth.pt")


def resume(folder, state=live_state):
    """Each checkpoint in `folder` is named after its case. A different seed shows that the load did the work."""
    for checkpoint in sorted(path for path in folder.iterdir() if path.is_dir()):
        engine = toy.start(checkpoint.name, seed=1)
        engine.load_checkpoint(checkpoint)
        if "elastic" in checkpoint.name:  # That layout does not save the learning rate.
            engine.lr_scheduler.step(engine.lr_scheduler.last_batch_iteration)
        record(engine, folder / f"{checkpoint.name}.pt", state)


def resume_weights(folder):
    """For checkpoints in which some ranks have no moments."""

    def weights_alone(engine):
        if getattr(engine.optimizer, "round_robin_gradients", False):
            link_in_stored_order(engine.optimizer)
        return {"weights": live_weights(engine)}

    resume(folder, weights_alone)


def record(engine, path, state=live_state):
    truth = state(engine) | {"next_losses": [toy.step(engine) for _ in range(4)]}
    if engine.global_rank == 0:
        torch.save(truth, path)


if __name__ == "__main__":
    toy.prepare_cpu_ranks()
    {"train": train, "resume": resume, "resume-weights": resume_weights}[sys.argv[1]](Path(sys.argv[2]))
