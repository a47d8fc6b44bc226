"""A plain SGD loop whose saves tell an epoch and no step, with a best copy and averaged weights beside them."""

import argparse
import os
import shutil
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--link", action="store_true", help="number the saves, and point checkpoint.pt at the newest")
for name in ("crash", "nan", "best", "kill", "cut"):
    parser.add_argument(f"--{name}", type=int)
options = parser.parse_args()
options.out.mkdir(exist_ok=True)
newest, averages = options.out / "checkpoint.pt", [options.out / f"ema_{decay}.pt" for decay in (0.9, 0.99)]
torch.manual_seed(0)
model, inputs, start = torch.nn.Linear(8, 1), torch.randn(64, 8), 0
optimizer = torch.optim.SGD(model.parameters(), 0.005, momentum=0.9)
if newest.exists():
    saved = torch.load(newest)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["epoch"]
    assert [torch.load(path)["epoch"] for path in averages] == [start, start]
for epoch in range(start + 1, 7):
    for step in range(epoch * 20 - 19, epoch * 20 + 1):
        if step == options.crash and not start:
            raise RuntimeError("NCCL error")
        (model(inputs).square().mean() * (torch.nan if step == options.nan and not start else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    time.sleep(0.3)
    state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    for path in averages:
        torch.save({"epoch": epoch, **model.state_dict()}, path)
    if epoch in (options.kill, options.cut) and not start:
        if options.cut:
            os.truncate(averages[-1], 100)
        os.kill(os.getpid(), 9)
    if options.link:
        torch.save(state, options.out / f"after{epoch}.pt")
        if newest.is_symlink():
            newest.unlink()
        os.symlink(f"after{epoch}.pt", newest)
    else:
        torch.save(state, newest)
    if epoch == options.best:
        shutil.copyfile(newest, options.out / "model_best.pt")
