"""A plain loop on several ranks, each of which has a file of its own: its whole state, or its random state alone."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--whole", action="store_true")
parser.add_argument("--nan", type=int)
parser.add_argument("--kill", type=int, help="rank 1 dies before it has written its file of this step")
options = parser.parse_args()
dist.init_process_group("gloo")
rank = dist.get_rank()
options.out.mkdir(exist_ok=True)
save, side = options.out / (f"ckpt_rank{rank}.pt" if options.whole else "ckpt.pt"), options.out / f"rng_{rank}.pt"
torch.manual_seed(rank)
model, start = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1)), 0
optimizer = torch.optim.AdamW(model.parameters(), 0.005)
if save.exists():
    saved = torch.load(save)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start, own = saved["step"], saved if options.whole else torch.load(side)
    assert (own["rank"], own["step"]) == (rank, start)
    torch.set_rng_state(own["rng"])
for step in range(start + 1, 121):
    (model(torch.randn(16, 8)).square().mean() * (torch.nan if step == options.nan and not start else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        time.sleep(0.3)
        if step == options.kill and rank and not start:
            time.sleep(1)
            os.kill(os.getpid(), 9)
        own = {"rank": rank, "step": step, "rng": torch.get_rng_state()}
        if not options.whole:
            torch.save(own, side)
        if options.whole or rank == 0:
            torch.save({**own, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, save)
        dist.barrier()
dist.destroy_process_group()
