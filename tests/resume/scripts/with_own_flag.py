"""A plain loop that loads only what `--resume` names. Its best weights are those of epoch 3, saved before the rest."""

import argparse
import copy
import os
import shutil
import subprocess
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--out_dir", default=os.environ.get("OUT"))
parser.add_argument("--resume", default="")
parser.add_argument("--folds", type=int, default=1)
parser.add_argument("--crash", type=int, help="once, in this epoch")
parser.add_argument("--style", nargs="*", default=[])
options = parser.parse_args()


def train(options, out):
    if "wipes" in options.style and not options.resume:
        shutil.rmtree(out, ignore_errors=True)
    if "runs_rm" in options.style and not options.resume:
        subprocess.run(["rm", "-rf", out], check=True)
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model, inputs, start, last = torch.nn.Linear(8, 1), torch.randn(64, 8), 0, out / "last.pt"
    optimizer = torch.optim.AdamW(model.parameters(), 0.005)
    had_the_flag = bool(options.resume)
    if "loads_by_itself" in options.style:
        assert not options.resume, "the flag is for a warm start"
        path = last if last.exists() else None
    else:
        path = options.resume and Path(options.resume, "last.pt" if "takes_a_folder" in options.style else "")
    if path:
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["epoch"]
    (out / "log.csv").open("a" if start else "w").close()
    with open("began.txt", "a") as file:
        print(start, file=file)
    for epoch in range(start + 1, 6):
        if epoch == options.crash and not os.path.exists("crashed"):
            Path("crashed").touch()
            raise RuntimeError("NCCL error")
        for _ in range(20):
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert bool(options.resume) == had_the_flag
        with (out / "log.csv").open("a") as log:
            print(epoch, file=log)
        if "clears" in options.style:
            shutil.rmtree(out)
            out.mkdir(exist_ok=True)
        if epoch <= 3 and "copies_best" not in options.style:
            torch.save({"epoch": epoch, **model.state_dict()}, out / "best.pt")
        torch.save({"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, last)
        if epoch <= 3 and "copies_best" in options.style:
            shutil.copy(last, out / "best.pt")


own = copy.copy(options) if "copies_its_options" in options.style else options
for fold in range(options.folds):
    train(own, Path(options.out_dir + "-fold" * fold))
