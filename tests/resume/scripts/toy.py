"""What the training scripts share. They know nothing of ckpt, and run on Python 3.8 with torch 1.13 too.

The model has one parameter, `drift`, whose gradient is constant, so Adam moves it by exactly the learning rate at each
step. It sets the size of an activation, which in time overflows fp16, and it shows what rate was really applied.
"""

import argparse
import json
import os
import signal
import time

import torch
from torch import nn

STEPS, WARMUP, SAVE_EVERY, RATE, BATCH = 80, 5, 10, 0.02, 16


def arguments(*extra_flags):
    parser = argparse.ArgumentParser()
    parser.add_argument("--output_dir", default="fixed-in-script")
    parser.add_argument("--precision", default=os.environ.get("TOY_PRECISION", "fp16"))
    parser.add_argument("--growth", type=float, default=18.0)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--stop", type=int, default=STEPS)
    parser.add_argument("--fault", choices=["memory", "kill", "raise", "wait"])
    parser.add_argument("--local_rank")
    for flag in extra_flags:
        parser.add_argument(flag)
    return parser.parse_args()


def samples():
    generator = torch.Generator().manual_seed(1)
    pairs = torch.randint(8, (384, 2), generator=generator)
    return [{"input_ids": pair, "labels": pair.max()} for pair in pairs]


def rank():
    return int(os.environ.get("RANK", "0"))


class Larger(nn.Module):
    """Names the larger of two digits."""

    def __init__(self, options):
        super().__init__()
        torch.manual_seed(0)
        self.options = options
        self.digits = nn.Embedding(8, 8)
        self.mix = nn.Linear(16, 24)
        self.answer = nn.Linear(24, 8)
        self.drift = nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, labels):
        hidden = torch.tanh(self.mix(self.digits(input_ids).flatten(1)))
        drift = self.drift.float()
        grown = hidden * 4 * (self.options.growth * drift.detach()).exp().to(hidden.dtype)
        normal = nn.functional.layer_norm(grown.float(), (24,)).to(hidden.dtype)
        logits = self.answer(nn.functional.dropout(normal, self.options.dropout, self.training))
        loss = nn.functional.cross_entropy(logits.float(), labels) - 0.01 * (drift - drift.detach()).sum()
        LOG.forward(loss, logits, input_ids, self)
        return {"loss": loss}


class Log:
    """One line per step in steps.jsonl, with what the optimizer saw from the inside."""

    def __init__(self):
        self.row = {}
        self.step = 0

    def forward(self, loss, logits, inputs, model):
        self.row.setdefault("losses", []).append(loss.item())
        self.row["data"] = self.row.get("data", 0) + int(
            (inputs.reshape(-1, 2) * torch.tensor([1, 9]).to(inputs)).sum()
        )
        self.row.update(dtype=str(logits.dtype)[6:], batch=len(inputs))
        if hasattr(model, "drift"):
            self.row["drift"] = model.drift.item()
            if not hasattr(model.drift, "ds_id"):  # ZeRO-3 holds only some of the weights at a time.
                self.row["weights"] = total(model.parameters())
        misbehave(model.options, len(inputs), self.step)

    def update(self, optimizer):
        for group in optimizer.param_groups:
            if group["params"]:
                states = [optimizer.state.get(parameter, {}) for parameter in group["params"]]
                self.row.setdefault("rates", []).append(float(group["lr"]))
                self.row["masters"] = self.row.get("masters", 0) + total(group["params"])
                for name in ("exp_avg", "exp_avg_sq"):
                    self.row[name] = self.row.get(name, 0) + total(state[name] for state in states if name in state)

    def write(self, folder, step, *, partitioned=False, **more):
        row, self.row, self.step = self.row, {}, step
        losses = row.pop("losses")
        row.update(more, step=step, loss=sum(losses) / len(losses), parts=len(losses))
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            rows = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(rows, row)
            summed = ["loss", "data", *(["masters", "exp_avg", "exp_avg_sq"] if partitioned else [])]
            row.update({key: sum(other[key] for other in rows) for key in summed if key in row})
            row["loss"] /= len(rows)
            row["rates"] = [rate for other in rows for rate in other.get("rates", [])]
        if rank() == 0:
            os.makedirs(folder, exist_ok=True)
            with open(os.path.join(folder, "steps.jsonl"), "a") as file:
                file.write(json.dumps(row) + "\n")


def total(tensors):
    return sum(tensor.detach().double().abs().sum().item() for tensor in tensors)


def misbehave(options, batch, step):
    if options.fault == "memory" and batch > 4 and step >= 12:
        torch.empty(1 << 60, dtype=torch.uint8)
    is_last_rank = rank() == int(os.environ.get("WORLD_SIZE", "1")) - 1
    if options.fault == "kill" and step == 25 and is_last_rank and not os.path.exists("killed-once"):
        open("killed-once", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if options.fault == "raise" and step == 25:
        raise KeyError("a bug in the script")
    if options.fault == "wait" and step == 12:
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda arrived, _: open(f"got-{arrived}-{rank()}", "w").close())
        with open(f"pid-{rank()}", "w") as file:
            file.write(str(os.getpid()))
        time.sleep(300)


def watch_updates(optimizer_class):
    update = optimizer_class.step

    def step(self, *args, **kwargs):
        LOG.update(self)
        return update(self, *args, **kwargs)

    optimizer_class.step = step


def groups(model):
    parameters = list(model.parameters())
    return [{"params": [p for p in parameters if (p.dim() > 1) == is_matrix]} for is_matrix in (True, False)]


def deepspeed_config(options):
    """`--zero` is a stage, with `+offload` or `+native` (DeepSpeed's own Adam) after it."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.ops import __compatible_ops__, adam

    get_accelerator().is_fp16_supported = lambda: True  # It is, slowly, on any CPU.
    __compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    zero = {"stage": int(options.zero[0]), "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    if "offload" in options.zero:
        zero["offload_optimizer"] = {"device": "cpu"}
    if "native" in options.zero:
        watch_updates(adam.DeepSpeedCPUAdam if "offload" in options.zero else adam.FusedAdam)
    return {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": BATCH // int(os.environ.get("WORLD_SIZE", "1")),
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": options.precision == "fp16", "initial_scale_power": 12, "hysteresis": 1},
        "bf16": {"enabled": options.precision == "bf16"},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }


def use_fp16_on_cpu(accelerator):
    """Accelerate leaves out autocast and the scaler on a CPU."""
    if accelerator.mixed_precision == "fp16" and accelerator.scaler is None:
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=4096), True


LOG = Log()
watch_updates(torch.optim.AdamW)
