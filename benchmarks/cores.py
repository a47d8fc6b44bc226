"""`ckpt` beside the bare probe and its peers, and by thread count, kernel and tuning constant.

Except in the part `disk`, inputs and outputs lie in --work, by default on tmpfs, and take 15 bytes for each parameter.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import harness, merge_lora, zero_to_fp32
from benchmarks.harness import CKPT, Contender

_QUEUE, _WINDOW = "storage.memory_file._LONGEST_QUEUE", "tensors.stream.BLOCK_BYTES"
_CROWD = "tensors.lazy._CROWD"
WAYS_OF_WRITING = {"write() alone": f"{_QUEUE}=999", "mapping alone": f"{_QUEUE}=0", "a queue of 1": f"{_QUEUE}=1"}
SIZES = {
    "2 MB windows": f"{_WINDOW}={1 << 21}",
    "8 MB windows": f"{_WINDOW}={1 << 23}",
    "short steps": f"{_CROWD}=999",
    "long steps": f"{_CROWD}=1",
}


@dataclass(frozen=True)
class Bench:
    work: Path
    zero: Path
    lora: Path
    args: argparse.Namespace

    def ckpt(self, job: str, files: int | None, name: str = "ckpt", constants: str = "") -> Contender:
        """`job` is merge, cast or fp32. Without `files`, the output has the default shards."""
        output = self.work / "output"
        arguments = {
            "merge": ["merge-lora", "--base", self.lora / "base", "--adapter", self.lora / "adapter", "-o", output],
            "cast": ["zero-to-fp32", self.zero, output, "--dtype", "bf16"],
            "fp32": ["zero-to-fp32", self.zero, output],
        }[job]
        if files is not None:
            # Shards end between tensors, so each needs some slack.
            nbytes = sum(path.stat().st_size for path in (self.lora / "base").glob("*.safetensors"))
            arguments += ["--max-shard-size", int(nbytes * 1.1 / files)]
        start = [sys.executable, "-m", "benchmarks.with_constants", *constants.split(), "--"] if constants else CKPT
        return Contender(name, [*start, *arguments], None, output)

    def probe(self, job: str, files: int) -> Contender:
        library, output = self.work / "probe.so", self.work / "output"
        source = self.lora if job == "merge" else self.zero
        return Contender(
            "probe", [sys.executable, "-m", "benchmarks.probe", job, source, output, files, library], None, output
        )

    def compare(self, title: str, contenders: list[Contender], rounds: int) -> None:
        """Print the times as ratios to the first contender's."""
        harness.print_table(title, harness.compare(contenders, rounds, warm=True), contenders[0].name)
        harness.remove(self.work / "output")


def label(job: str, files: int | None) -> str:
    name = {"merge": "merge-lora", "cast": "ZeRO-3 to bf16", "fp32": "ZeRO-3 to fp32"}[job]
    return f"{name}, {'default shards' if files is None else f'{files} file' + 's' * (files > 1)}"


def beside_probe(bench: Bench) -> None:
    source = Path(__file__).with_name("probe.c")
    subprocess.run(
        ["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", bench.work / "probe.so"], check=True
    )
    for job in ("merge", "cast"):
        for files in (1, 8):
            bench.compare(label(job, files), [bench.probe(job, files), bench.ckpt(job, files)], bench.args.rounds)


def beside_peers(bench: Bench, *, on_disk: bool = False) -> None:
    ours, theirs = bench.work / "output", bench.work / "theirs"
    peers = {
        "merge": (merge_lora.with_peft(bench.lora, theirs), ["benchmarks.merge_lora", "check"]),
        "fp32": (zero_to_fp32.deepspeed_script(bench.work, bench.zero, theirs), ["benchmarks.same_weights"]),
    }
    for job, (peer, check) in peers.items():
        inputs = peer.inputs if on_disk else None
        # The peer goes first, while no output of ours takes memory from it.
        contenders = [replace(peer, inputs=inputs, most_rounds=bench.args.peer_rounds)]
        contenders.append(replace(bench.ckpt(job, None), inputs=inputs))
        results = harness.compare(contenders, bench.args.rounds, warm=False)
        harness.print_table(label(job, None) + ", on disk from a cold cache" * on_disk, results, "ckpt")
        harness.run_module(*check, ours, theirs)
        harness.remove(ours)
        harness.remove(theirs)


def beside_peers_on_disk(bench: Bench) -> None:
    with harness.work_folder(None, parent=bench.args.disk) as work:
        zero, lora = (shutil.copytree(folder, work / folder.name) for folder in (bench.zero, bench.lora))
        beside_peers(Bench(work, zero, lora, bench.args), on_disk=True)


def by_threads(bench: Bench) -> None:
    cores = len(os.sched_getaffinity(0))
    counts = sorted({max(1, cores // 4), max(1, cores // 2), cores, 2 * cores, 4 * cores})
    for job in ("merge", "cast"):
        default = bench.ckpt(job, 1, "default")
        others = [replace(default, name=f"{n} threads", environment={"CKPT_THREADS": str(n)}) for n in counts]
        bench.compare(f"{label(job, 1)}, by CKPT_THREADS", [default, *others], bench.args.sweep_rounds)


def by_kernel(bench: Bench) -> None:
    from ckpttools.tensors.kernel import PATHS

    for job in ("merge", "cast"):
        one = bench.ckpt(job, 1)
        paths = [replace(one, name=name, environment={"CKPT_KERNEL": name}) for name in (*PATHS[::-1], "numpy")]
        bench.compare(f"{label(job, 1)}, by CKPT_KERNEL", paths, bench.args.sweep_rounds)


def by_constants(bench: Bench) -> None:
    cases = [("fp32", None, WAYS_OF_WRITING), ("merge", 1, WAYS_OF_WRITING), ("cast", 8, SIZES), ("merge", 8, SIZES)]
    for job, files, candidates in cases:
        chosen = {constants: constants for constants in bench.args.constants} or candidates
        others = [bench.ckpt(job, files, name, constants) for name, constants in chosen.items()]
        contenders = [bench.ckpt(job, files, "default"), *others]
        bench.compare(f"{label(job, files)}, by constants", contenders, bench.args.sweep_rounds)


def to_gpu(bench: Bench) -> None:
    harness.run_module("benchmarks.load_to_device", bench.lora / "base/model.safetensors", bench.args.device)


PARTS = {
    "probe": beside_probe,
    "peers": beside_peers,
    "threads": by_threads,
    "kernels": by_kernel,
    "constants": by_constants,
    "gpu": to_gpu,
    "disk": beside_peers_on_disk,
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=["probe", "peers", "threads", "disk"])
    parser.add_argument("--model", choices=("110m", "1.1b", "2b"), default="1.1b")
    parser.add_argument("--peer-rounds", type=int, default=1)
    parser.add_argument("--sweep-rounds", type=int, default=1, help="for the parts threads, kernels and constants")
    parser.add_argument("--disk", default="/var/tmp", help="for the part disk, a folder on a real disk")
    parser.add_argument("--device", default="cuda", help="for the part gpu")
    parser.add_argument(
        "--constants", nargs="+", default=[], help=f"for the part constants, your own candidates, as in {_QUEUE}=2"
    )
    args = parser.parse_args()
    with harness.work_folder(args.work, parent="/dev/shm") as work:
        with ThreadPoolExecutor() as makers:
            zero = makers.submit(zero_to_fp32.checkpoint, work, args.model, 3, 8, moments=False)
            lora = makers.submit(merge_lora.inputs, work, args.model)
        bench = Bench(work, zero.result(), lora.result(), args)
        version = subprocess.check_output([*CKPT, "--version"], text=True).replace("\n", ", ")
        print(f"\n{version}{len(os.sched_getaffinity(0))} cores, model {args.model}", flush=True)
        for part in () if args.prepare else args.part:
            PARTS[part](bench)


if __name__ == "__main__":
    main()
