"""A plain loop with its weights, its optimizer and its best save in a file each. It crashes once."""

import glob
import os
import shutil
import sys
from pathlib import Path

import torch

out = Path(sys.argv[2])
out.mkdir(exist_ok=True)
torch.manual_seed(0)
model, inputs, start = torch.nn.Linear(8, 1), torch.randn(64, 8), 0
optimizer = torch.optim.Adam(model.parameters(), 0.005)
if (out / "model.pt").exists() and "--forget-weights" not in sys.argv:
    model.load_state_dict(torch.load(out / "model.pt"))
if (out / "state.pt").exists():
    saved = torch.load(out / "state.pt")
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
for step in range(start + 1, 101):
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 90 and not start:
        raise RuntimeError("NCCL error")
    if step % 20 == 0:
        state = {"optimizer": optimizer.state_dict(), "step": step}
        torch.save(model.state_dict(), out / "model.pt")
        torch.save(state, out / "state.pt")
        if step == 40:
            torch.save({**state, "model": model.state_dict()}, out / "best.pt")
    if step == 89:
        torch.save(model.state_dict(), f"at-89-from-{start}.pt")

assert torch.load(out / "best.pt")["step"] == 40
with os.scandir(out) as entries:
    listings = [list(entries), os.listdir(out), list(out.iterdir()), list(out.rglob("*")), glob.glob(f"{out}/*")]
assert [len(listing) for listing in listings] == [3] * 5, listings
(lock := Path("other/_ckpt/lock")).parent.mkdir(parents=True)
lock.touch()
shutil.rmtree("other")
