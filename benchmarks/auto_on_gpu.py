"""`ckpt run --auto` on a GPU: its cost, a noisy healthy run, an fp16 overflow and a bf16 divergence.

Each training runs alone and under ckpt. Further arguments go to gpu_training.py.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness import CKPT

TIMED = ("--steps", "250", "--batch", "32", "--length", "1024", "--saves_every", "1000")
CASES = {
    "healthy, one short sequence a step": ("--precision", "fp16", "--batch", "1", "--length", "128"),
    "fp16 overflow": ("--precision", "fp16", "--trouble", "overflow"),
    "bf16 divergence": ("--trouble", "restart"),
}


def train(flags: tuple[str, ...], *, is_watched: bool) -> dict[str, Any]:
    """Return the training's summary, with ckpt's attempts if it was watched."""
    script = [sys.executable, Path(__file__).with_name("gpu_training.py"), "--output_dir", "out", *flags]
    with tempfile.TemporaryDirectory() as work:
        command = [*CKPT, "run", "--auto", "--json", "--", *script] if is_watched else script
        done = subprocess.run(command, cwd=work, capture_output=True, text=True)
        if done.returncode:
            print(f"{flags} failed:\n{done.stderr[-1500:]}", flush=True)
        summary = json.loads(path.read_text()) if (path := Path(work, "summary.json")).exists() else {}
    return summary | ({"attempts": json.loads(done.stdout).get("attempts", [])} if is_watched else {})


def cost(rounds: int, more: list[str]) -> None:
    print("| alone, ms per step | watched | cost |\n|---|---|---|")
    costs = []
    for number in range(rounds):
        order = (False, True) if number % 2 else (True, False)
        ms = {is_watched: train((*TIMED, *more), is_watched=is_watched)["ms"] for is_watched in order}
        costs.append(ms[True] / ms[False] - 1)
        print(f"| {ms[False]:.2f} | {ms[True]:.2f} | {costs[-1]:+.2%} |", flush=True)
    print(f"\nMedian cost: {statistics.median(costs):+.2%}\n")


def rescues(more: list[str]) -> None:
    with ThreadPoolExecutor(2 * len(CASES)) as pool:
        runs = {
            name: [pool.submit(train, (*flags, *more), is_watched=w) for w in (False, True)]
            for name, flags in CASES.items()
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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--part", choices=("cost", "rescues"), help="default: both")
    args, more = parser.parse_known_args()
    if args.part != "rescues":
        cost(args.rounds, more)
    if args.part != "cost":
        rescues(more)


if __name__ == "__main__":
    main()
