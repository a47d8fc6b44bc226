"""A loop that saves into `epoch_N`, and whose flag for resuming cannot be given until there is such a folder.

Each launch appends the steps that moved the weights to moved.txt in the working directory.
"""

import argparse
import os
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path)
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--start_at")
parser.add_argument("--accelerate", action="store_true")
parser.add_argument("--bad_batch", type=int)
parser.add_argument("--crash", type=int, nargs="*", default=[], help="once at each of these steps")
options = parser.parse_args()
torch.manual_seed(0)
model, inputs, start = torch.nn.Linear(8, 1), torch.randn(64, 8), 0
optimizer, backward = torch.optim.AdamW(model.parameters(), 0.005), torch.Tensor.backward
if options.accelerate:
    from accelerate import Accelerator

    accelerator = Accelerator()
    (model, optimizer), backward = accelerator.prepare(model, optimizer), accelerator.backward
assert not (options.resume_from_checkpoint and options.start_at)
if folder := options.resume_from_checkpoint or options.start_at:
    start = int(folder.rpartition("_")[2]) + 1
    if options.accelerate:
        accelerator.load_state(folder)
    else:
        saved = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
for epoch in range(start, 6):
    for step in range(epoch * 20 + 1, epoch * 20 + 21):
        if step in options.crash and model.weight.isfinite().all() and not os.path.exists(f"crashed-{step}"):
            Path(f"crashed-{step}").touch()
            raise RuntimeError("NCCL error")
        before = model.weight.clone()
        backward(model(inputs).square().mean() * (torch.nan if step == options.bad_batch else 1))
        optimizer.step()
        optimizer.zero_grad()
        with open("moved.txt", "a") as file:
            print(step, not torch.equal(before, model.weight), file=file)
    time.sleep(0.3)
    folder = options.output_dir / f"epoch_{epoch}"
    if options.accelerate:
        accelerator.save_state(folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "state.pt")
