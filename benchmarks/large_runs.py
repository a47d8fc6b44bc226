"""FSDP conversion beside `dcp_to_torch_save`, `ckpt reshard` beside `ds_to_universal`, and the I/O of each rank."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT, Contender
from benchmarks.zero_to_fp32 import checkpoint

_TORCHRUN = ("torch.distributed.run", "--standalone")
# The kernel's count of the bytes that this process passed through read and write calls, imports aside.
_COUNTED_RANK = """
import os, sys, torch.distributed, ckpttools.jobs.zero_to_fp32, ckpttools
def counters():
    return [int(line.split()[1]) for line in open("/proc/self/io").readlines()[:2]]
before = counters()
ckpttools.zero_to_fp32(sys.argv[1], sys.argv[2], dtype="bf16", max_shard_size="100MB", distributed=True)
read, written = ((after - start) / 1e6 for after, start in zip(counters(), before))
sys.stdout.write(f"| {os.environ['WORLD_SIZE']} | {os.environ['RANK']} | {read:,.0f} | {written:,.0f} |\\n")
"""


def saved_by(work: Path, kind: str, model: str, marker: str) -> Path:
    folder = work / f"{kind}-{model}"
    if not (folder / marker).exists():
        harness.run_module(*_TORCHRUN, "--nproc-per-node=4", "-m", "benchmarks.make_large_runs", kind, folder, model)
    return folder


def fsdp(work: Path, args: argparse.Namespace) -> None:
    source = saved_by(work, "fsdp", "1.1b", ".metadata")
    ours, theirs = work / "ours.pt", work / "theirs.pt"
    converter = [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", source, theirs]
    contenders = [
        Contender("ckpt convert", [*CKPT, "convert", source, ours], source, ours),
        Contender("dcp_to_torch_save", converter, source, theirs),
    ]
    if not args.prepare:
        results = harness.compare(contenders, args.rounds, warm=args.warm)
        harness.print_table("FSDP, 1.1B parameters in fp32, 4 ranks", results, "ckpt convert")
        harness.run_module("ckpttools", "convert", theirs, work / "flat.pt", "--key", "model")
        harness.run_module("ckpttools", "diff", ours, work / "flat.pt")
        for path in (ours, theirs, work / "flat.pt"):
            harness.remove(path)


def reshard(work: Path, args: argparse.Namespace) -> None:
    source = saved_by(work, "zero2", "110m", "latest")
    ours, theirs = work / "ours", work / "theirs"
    universal = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    universal += ["--input_folder", str(source / "global_step1"), "--output_folder", str(theirs / "universal")]
    contenders = [
        Contender("ckpt reshard", [*CKPT, "reshard", source, ours, "--world-size", 3], source, ours),
        Contender("ds_to_universal", universal, source, theirs),
    ]
    if not args.prepare:
        results = harness.compare(contenders, args.rounds, warm=args.warm)
        harness.print_table("ZeRO-2, 110M parameters with Adam's moments, from 4 ranks", results, "ckpt reshard")
        harness.remove(ours)
        harness.remove(theirs)


def rank_io(work: Path, args: argparse.Namespace) -> None:
    source, output = checkpoint(work, "1.1b", 3, 8), work / "ours"
    print(
        "\nZeRO-3, 1.1B parameters, to bf16\n\n| ranks | rank | MB read | MB written |\n|---|---|---|---|", flush=True
    )
    for ranks in () if args.prepare else (1, 2, 4):
        launcher = [sys.executable, "-m", *_TORCHRUN, f"--nproc-per-node={ranks}", "--no-python"]
        rank = [sys.executable, "-c", _COUNTED_RANK, str(source), str(output)]
        print(*sorted(subprocess.check_output([*launcher, *rank], text=True).splitlines()), sep="\n", flush=True)
        harness.remove(output)


def main() -> None:
    parts = {"fsdp": fsdp, "reshard": reshard, "rank-io": rank_io}
    parser = harness.parser(__doc__)
    parser.add_argument("--part", choices=parts, help="default: all")
    args = parser.parse_args()
    for name in [args.part] if args.part else parts:
        with harness.work_folder(args.work) as work:
            parts[name](work, args)


if __name__ == "__main__":
    main()
