"""What `ckpt run --auto` costs a healthy training: `python -m benchmarks.resume_overhead`.

The same Trainer run is started directly and under ckpt, taking turns. Short steps are the hard case, as the hook's
cost per step does not depend on the model.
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


def train(folder: Path, steps: int) -> None:
    """A GPT-2 of 0.5M parameters on a CPU; one of 19M, in fp16, on a GPU."""
    import torch
    import transformers

    on_gpu = torch.cuda.is_available()
    width, layers, length = (512, 6, 256) if on_gpu else (128, 2, 32)
    torch.set_num_threads(1)
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=512, n_positions=length, n_embd=width, n_layer=layers, n_head=4)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (512, length))]
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    args = transformers.TrainingArguments(
        str(folder / "run"), max_steps=steps, save_steps=steps // 2, fp16=on_gpu, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=data, callbacks=[Clock()]).train()
    warm = ends[steps // 10 :]
    (folder / "step_seconds").write_text(json.dumps((warm[-1] - warm[0]) / (len(warm) - 1)))


def measure(prefix: tuple[str, ...], steps: int) -> tuple[float, float]:
    """Mean seconds per step, a save included, and seconds for the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, "--train-in", folder, "--steps", str(steps)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        }
        started = time.perf_counter()
        subprocess.run([*prefix, *command], cwd=folder, env=environment, check=True, capture_output=True)
        return json.loads(Path(folder, "step_seconds").read_text()), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--train-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train_in:
        train(options.train_in, options.steps)
        return
    prefixes = {"directly": (), "ckpt run --auto": (*CKPT, "run", "--auto", "--")}
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in prefixes}
    for round_number in range(options.rounds):
        for name in sorted(prefixes, reverse=bool(round_number % 2)):
            runs[name].append(measure(prefixes[name], options.steps))
    print("| | median ms per step | range | whole command, s |\n|---|---|---|---|")
    medians = []
    for name, samples in runs.items():
        per_step = [1000 * seconds for seconds, _ in samples]
        medians.append(statistics.median(per_step))
        whole = statistics.median(seconds for _, seconds in samples)
        print(f"| {name} | {medians[-1]:.2f} | {min(per_step):.2f}-{max(per_step):.2f} | {whole:.1f} |")
    print(f"\nOverhead per step: {medians[1] / medians[0] - 1:+.1%}")


if __name__ == "__main__":
    main()
