"""`ckpttools.load` beside safetensors' `load_file`: `python -m benchmarks.load_to_device FILE DEVICE`. Linux only.

One process times the calls alone, with the device started. Host memory is the rise of its peak during a call.
"""

from __future__ import annotations

import re
import statistics
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import ckpttools

LOADERS = {"ckpttools.load": ckpttools.load, "load_file": load_file}
ROUNDS = 5


def peak_mb() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(loader, path: str, device: str) -> tuple[float, float]:
    is_gpu = device.startswith("cuda")
    if is_gpu:
        torch.cuda.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")
    before, started = peak_mb(), time.perf_counter()
    tensors = loader(path, device)
    if is_gpu:
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - started
    assert all(tensor.device.type == torch.device(device).type for tensor in tensors.values())
    return seconds, peak_mb() - before


def main(path: str, device: str) -> None:
    torch.ones(1).to(device)
    runs = {name: [] for name in LOADERS}
    for _ in range(ROUNDS):
        for name, loader in LOADERS.items():
            runs[name].append(measure(loader, path, device))
    medians = {name: statistics.median(seconds for seconds, _ in samples) for name, samples in runs.items()}
    print(f"\nLoading {Path(path).stat().st_size / 1e9:.1f} GB to {device}\n")
    print("| | first call s | median s | time / load_file | host MB |\n|---|---|---|---|---|")
    for name, samples in runs.items():
        ratio, host = medians[name] / medians["load_file"], max(mb for _, mb in samples)
        print(f"| {name} | {samples[0][0]:.2f} | {medians[name]:.2f} | {ratio:.2f} | {host:,.0f} |")
    ours, theirs = (loader(path, device) for loader in LOADERS.values())
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    print(f"\nThe results are equal in all {len(ours)} tensors.")


if __name__ == "__main__":
    main(*sys.argv[1:])
