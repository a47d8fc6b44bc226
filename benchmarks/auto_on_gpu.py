"""`ckpt run --auto` on a GPU: its cost, a noisy healthy run, an fp16 overflow and a bf16 divergence.

Each training runs alone and under ckpt. Further arguments go to gpu_training.py.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.harness import CKPT

WARM_UP_TURNS = 2
TIMED = ("--batch", "32", "--length", "1024", "--saves_every", "1000")
CASES = {
    "healthy, one short sequence a step": ("--precision", "fp16", "--batch", "1", "--length", "128"),
    "fp16 overflow": ("--precision", "fp16", "--trouble", "overflow"),
    "bf16, healthy": (),
    "bf16 divergence, 20 times the rate": ("--trouble", "restart", "--peak", "20"),
    "bf16 divergence, 40 times the rate": ("--trouble", "restart", "--peak", "40"),
}


def train(flags: tuple[str, ...], *, is_watched: bool, budget: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the training's summary, with ckpt's attempts if it was watched."""
    script = [sys.executable, Path(__file__).with_name("gpu_training.py"), "--output_dir", "out", *flags]
    with tempfile.TemporaryDirectory() as work:
        command = [*CKPT, "run", "--auto", "--json", *budget, "--", *script] if is_watched else script
        done = subprocess.run(command, cwd=work, capture_output=True, text=True)
        if done.returncode:
            print(f"{flags} failed:\n{done.stderr[-1500:]}", flush=True)
        summary = json.loads(path.read_text()) if (path := Path(work, "summary.json")).exists() else {}
    return summary | ({"attempts": json.loads(done.stdout).get("attempts", [])} if is_watched else {})


def cost(rounds: int, more: list[str]) -> None:
    """Four trainings take turns, so that a drift of the machine reaches all. Two alike show what chance does."""
    watched = (False, True, True, False)
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(len(watched)) as pool, ExitStack() as stack:
        fifos = [f"{work}/{seat}" for seat in range(len(watched))]
        for fifo in reversed(fifos):
            os.mkfifo(fifo)
            first = stack.enter_context(open(fifo, "r+b", buffering=0))
        first.write(b".")
        flags = (*TIMED, "--steps", str(10 * (rounds + WARM_UP_TURNS + 1)), *more)
        runs = [
            pool.submit(train, (*flags, "--turns", own, following), is_watched=is_watched)
            for own, following, is_watched in zip(fifos, [*fifos[1:], fifos[0]], watched, strict=True)
        ]
        # The last turn shares the device with the endings of the others.
        turns = [run.result()["ms"][WARM_UP_TURNS:-1] for run in runs]
    print("| | mean ms per step | median | range |\n|---|---|---|---|")
    for is_watched, ms in zip(watched, turns, strict=True):
        figures = f"{statistics.fmean(ms):.2f} | {statistics.median(ms):.2f} | {min(ms):.2f}-{max(ms):.2f}"
        print(f"| {'watched' if is_watched else 'alone'} | {figures} |")
    totals = [sum(sum(ms) for ms, w in zip(turns, watched, strict=True) if w == kind) for kind in (False, True)]
    print(f"\nCost: {totals[1] / totals[0] - 1:+.2%}\n", flush=True)


def rescues(case: str, budget: tuple[str, ...], more: list[str]) -> None:
    with ThreadPoolExecutor(2 * len(CASES)) as pool:
        runs = {
            name: [pool.submit(train, (*flags, *more), is_watched=w, budget=budget) for w in (False, True)]
            for name, flags in CASES.items()
            if case in name
        }
        for name, futures in runs.items():
            print(name)
            for label, run in zip(("alone", "watched"), (future.result() for future in futures), strict=True):
                curve = " ".join(f"{loss:.2f}" for loss in run.get("losses", [])[::3])
                print(f"  {label}: final loss {run.get('loss')}; logged {curve}")
                for attempt in run.get("attempts", ()):
                    changes = {name: attempt["changes"][name] for name in ("lr_scale", "precision")}
                    print(f"    from step {attempt['step'] or 0}, {changes}: {attempt['detail']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="timed turns of ten steps")
    parser.add_argument("--part", choices=("cost", "rescues"), help="default: both")
    parser.add_argument("--case", default="", help="only the rescues whose name has this in it")
    parser.add_argument("--max-attempts", help="for the rescues; default: ckpt's own")
    args, more = parser.parse_known_args()
    if args.part != "rescues":
        cost(args.rounds, more)
    if args.part != "cost":
        rescues(args.case, ("--max-attempts", args.max_attempts) if args.max_attempts else (), more)


if __name__ == "__main__":
    main()
