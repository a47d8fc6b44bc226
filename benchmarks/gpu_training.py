"""Trains a Llama of 27M parameters on the bytes of Python's own library, under Trainer. It knows nothing of ckpt."""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import sysconfig
import time
from pathlib import Path

import torch
import transformers

TROUBLE_STEP = 250
STEPS_PER_LOG = 10
DEFAULTS = {"steps": 600, "batch": 16, "length": 256, "layers": 8, "saves_every": 100, "seed": 0, "peak": 40}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--precision", choices=("fp16", "bf16"), default="bf16")
    parser.add_argument("--trouble", choices=("overflow", "restart"))
    parser.add_argument("--turns", nargs=2, metavar="FIFO", help="train ten steps for each byte, and pass it on")
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def rate_factor(step: int, options: argparse.Namespace) -> float:
    """A warm-up and a cosine. `restart` adds a warm restart at `peak` times the rate."""
    factor = min(1, (step + 1) / 50) * (0.55 + 0.45 * math.cos(math.pi * step / options.steps))
    return factor * (options.peak if options.trouble == "restart" and step >= TROUBLE_STEP else 1)


def make_activations_creep(mlp: torch.nn.Module, trainer: transformers.Trainer) -> None:
    """Scale a hidden layer up and its result down, ever more. That changes nothing, until fp16 overflows."""

    def gain() -> float:
        return 2.0 ** min(24, max(0, trainer.state.global_step - TROUBLE_STEP) // 2)

    mlp.up_proj.register_forward_hook(lambda _, __, output: output * gain())
    mlp.down_proj.register_forward_hook(lambda _, __, output: output / gain())


class Turns(transformers.TrainerCallback):
    """Shares the device with other trainings, and times the turns. Logging has waited for the device."""

    def __init__(self, own: str, following: str) -> None:
        self._own, self._following = os.open(own, os.O_RDWR), os.open(following, os.O_RDWR)
        self._began = 0.0
        self.ms_per_step: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        os.read(self._own, 1)
        self._began = time.perf_counter()

    def on_log(self, _: object, state: transformers.TrainerState, *__: object, logs: dict, **___: object) -> None:
        if "loss" in logs:
            self.ms_per_step.append(1000 * (time.perf_counter() - self._began) / STEPS_PER_LOG)
            os.write(self._following, b".")
            if state.global_step < state.max_steps:
                self.on_train_begin()


def main() -> None:
    options = arguments()
    transformers.set_seed(options.seed)
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().unfold(0, options.length, options.length)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=256, num_hidden_layers=options.layers, use_cache=False, **sizes)
    )
    args = transformers.TrainingArguments(
        options.output_dir,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        max_grad_norm=0 if options.trouble == "restart" else 1,
        save_steps=options.saves_every,
        save_total_limit=2,
        logging_steps=STEPS_PER_LOG,
        report_to=[],
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        **{options.precision: True},
    )
    optimizer = torch.optim.AdamW(model.to(args.device).parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, options))
    turns = Turns(*options.turns) if options.turns else None
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(
        model, args, train_dataset=data, optimizers=(optimizer, schedule), callbacks=[turns] if turns else []
    )
    if options.trouble == "overflow":
        make_activations_creep(model.model.layers[-1].mlp, trainer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    with torch.no_grad():
        model.eval()
        final = statistics.fmean(
            model(batch, labels=batch).loss.item() for batch in rows[:256].to(args.device).split(16)
        )
    summary = {"ms": turns.ms_per_step if turns else [], "loss": final, "losses": losses}
    Path("summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
