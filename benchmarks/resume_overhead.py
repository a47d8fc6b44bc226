"""What `ckpt run --auto` costs a healthy training: `python -m benchmarks.resume_overhead`. Linux only.

The same Trainer run is started directly and under ckpt. One after the other, their times differ more than the cost
being measured, so they train at the same moment on the same core and their processor times are compared. The
supervisor's time is added to its training's. Short steps are the hard case: the cost does not grow with the model.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import CKPT

PREFIXES = {"direct": (), "watched": (*CKPT, "run", "--auto", "--")}


def parent_seconds() -> float:
    return int(Path(f"/proc/{os.getppid()}/schedstat").read_text().split()[0]) / 1e9


def train(folder: Path, steps: int) -> None:
    """A GPT-2 of 0.5M parameters, which saves twice."""
    import torch
    import transformers

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=512, n_positions=32, n_embd=128, n_layer=2, n_head=4)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (512, 32))]
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == steps // 10:
                (folder / "warm").touch()
                while not all((folder.parent / name / "warm").exists() for name in PREFIXES):
                    time.sleep(0.01)
                os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            if state.global_step in (steps // 10, steps):
                marks.append((time.process_time(), parent_seconds()))

    args = transformers.TrainingArguments(
        str(folder / "run"), max_steps=steps, save_steps=steps // 2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=data, callbacks=[Clock()]).train()
    per_step = [1000 * (end - start) / (steps - steps // 10) for start, end in zip(*marks, strict=True)]
    (folder / "ms").write_text(json.dumps(per_step))


def measure(steps: int) -> tuple[float, float, float]:
    """Milliseconds per step: of the direct training, the watched one, and the supervisor."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as work:
        processes = []
        for name, prefix in PREFIXES.items():
            folder = Path(work, name)
            folder.mkdir()
            command = [*prefix, sys.executable, "-m", __spec__.name, "--train-in", folder, "--steps", str(steps)]
            with open(folder / "log", "w") as log:
                processes.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
        for name, process in zip(PREFIXES, processes, strict=True):
            if process.wait():
                raise SystemExit(Path(work, name, "log").read_text())
        direct, watched = (json.loads(Path(work, name, "ms").read_text()) for name in PREFIXES)
    return direct[0], watched[0], watched[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--train-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train_in:
        train(options.train_in, options.steps)
        return
    print("| direct, ms per step | watched | supervisor | overhead |\n|---|---|---|---|")
    overheads = []
    for _ in range(options.rounds):
        direct, watched, supervisor = measure(options.steps)
        overheads.append((watched + supervisor) / direct - 1)
        print(f"| {direct:.2f} | {watched:.2f} | {supervisor:.2f} | {overheads[-1]:+.1%} |", flush=True)
    print(f"\nMedian overhead: {statistics.median(overheads):+.1%}")


if __name__ == "__main__":
    main()
