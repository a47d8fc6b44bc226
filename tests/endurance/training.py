"""A small GPT-2 with dropout under Trainer. It knows nothing of ckpt, and logs each step to `steps` where it starts.

It hangs once it finds a file named `hang`. From `--unstable_from` on, a rate above 0.6 of its own ruins the weights.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

RATE = 0.003

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--save_steps", type=int, default=10)
parser.add_argument("--pace", type=float, default=0.02)
parser.add_argument("--unstable_from", type=int)
options = parser.parse_args()

args = transformers.TrainingArguments(
    options.output_dir,
    max_steps=options.steps,
    learning_rate=RATE,
    lr_scheduler_type="constant",
    per_device_train_batch_size=8,
    save_steps=options.save_steps,
    save_total_limit=3,
    logging_steps=5,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
transformers.set_seed(0)
rows = (torch.randint(32, (400, 1)) + torch.randint(1, 4, (400, 12)).cumsum(1)) % 32
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(vocab_size=32, n_positions=12, n_embd=32, n_layer=1, n_head=2)
)
trainer = transformers.Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])


def after_update(optimizer, *_):
    step, rate = trainer.state.global_step + 1, optimizer.param_groups[0]["lr"]
    if options.unstable_from and step >= options.unstable_from and rate > 0.6 * RATE:
        for weight in model.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.2)
    if args.process_index == 0:
        with open("steps", "a") as log:
            print(json.dumps({"step": step, "rate": rate, "pid": os.getpid()}), file=log)
        if Path("hang").exists():
            Path("hang").unlink()
            time.sleep(1e6)
    time.sleep(options.pace)


register_optimizer_step_post_hook(after_update)
trainer.train()
trainer.save_model()
