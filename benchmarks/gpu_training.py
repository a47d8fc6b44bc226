"""Trains a Llama of 27M parameters on the bytes of Python's own library, under Trainer. It knows nothing of ckpt."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sysconfig
import time
from pathlib import Path

import torch
import transformers

TROUBLE_STEP = 250


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--precision", choices=("fp16", "bf16"), default="bf16")
    parser.add_argument("--trouble", choices=("overflow", "restart"))
    for name, default in {"steps": 600, "batch": 16, "length": 256, "layers": 8, "saves_every": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def rate_factor(step: int, options: argparse.Namespace) -> float:
    """A warm-up and a cosine. `restart` adds a warm restart whose peak is far too high."""
    factor = min(1, (step + 1) / 50) * (0.55 + 0.45 * math.cos(math.pi * step / options.steps))
    return factor * (40 if options.trouble == "restart" and step >= TROUBLE_STEP else 1)


def make_activations_creep(mlp: torch.nn.Module, trainer: transformers.Trainer) -> None:
    """Scale a hidden layer up and its result down, ever more. That changes nothing, until fp16 overflows."""

    def gain() -> float:
        return 2.0 ** min(24, max(0, trainer.state.global_step - TROUBLE_STEP) // 2)

    mlp.up_proj.register_forward_hook(lambda _, __, output: output * gain())
    mlp.down_proj.register_forward_hook(lambda _, __, output: output / gain())


def main() -> None:
    options = arguments()
    transformers.set_seed(0)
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
        logging_steps=10,
        report_to=[],
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        **{options.precision: True},
    )
    optimizer = torch.optim.AdamW(model.to(args.device).parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, options))
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, **__):  # Logging has waited for the device.
            marks.append(time.perf_counter())

    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(
        model, args, train_dataset=data, optimizers=(optimizer, schedule), callbacks=[Clock()]
    )
    if options.trouble == "overflow":
        make_activations_creep(model.model.layers[-1].mlp, trainer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    timed = marks[len(marks) // 5 : -1]
    with torch.no_grad():
        model.eval()
        final = statistics.fmean(
            model(batch, labels=batch).loss.item() for batch in rows[:256].to(args.device).split(16)
        )
    summary = {"ms": 100 * (timed[-1] - timed[0]) / (len(timed) - 1), "loss": final, "losses": losses}
    Path("summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
