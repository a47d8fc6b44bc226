"""Time, memory and calls to storage on checkpoints of hundreds of ranks, with real tensor counts and tiny tensors.

Needs a C compiler. Making the largest input takes several GB of memory.
"""

from __future__ import annotations

import argparse
import os
import struct
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from benchmarks.harness import CKPT, remove, run_module, work_folder


@dataclass(frozen=True)
class Case:
    kind: str
    ranks: int
    command: tuple[str, ...]
    delay_ms: int = 0

    @property
    def writes(self) -> bool:
        return self.command[0] in ("zero-to-fp32", "convert")


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    processor_seconds: float
    peak_mb: float
    opens: int
    reads: int
    other_calls: int


CASES = {
    "inspect-fsdp-1024": Case("fsdp", 1024, ("inspect",)),
    "inspect-fsdp-128": Case("fsdp", 128, ("inspect",)),
    "convert-fsdp-128": Case("fsdp", 128, ("convert",)),
    "doctor-zero3-640": Case("zero3", 640, ("doctor", "--quick")),
    "inspect-zero3-64-slow": Case("zero3", 64, ("inspect",), delay_ms=20),
    "inspect-fsdp-64-slow": Case("fsdp", 64, ("inspect",), delay_ms=20),
    "convert-frozen-256": Case("zero3-frozen", 256, ("zero-to-fp32",)),
    "convert-moe-64": Case("zero3-moe", 64, ("zero-to-fp32",)),
    "convert-moe-512": Case("zero3-moe", 512, ("zero-to-fp32",)),
}


def prepared(case: Case, work: Path) -> Path:
    folder = work.absolute() / f"{case.kind}-{case.ranks}"
    if not folder.exists():
        remove(unfinished := folder.with_suffix(".unfinished"))
        run_module("benchmarks.make_many_ranks", case.kind, case.ranks, unfinished)
        unfinished.rename(folder)
    return folder


def measure(program: Sequence[str], case: Case, folder: Path, scratch: Path) -> Cost | str:
    """Return the cost of one run, or the last line that a failed one printed."""
    counts, log, output = scratch / "counts", scratch / "log", scratch / "output"
    counts.write_bytes(bytes(24))
    remove(output)
    mount = {"SLOW_FOLDER": str(folder), "SLOW_COUNTS": str(counts), "SLOW_MICROSECONDS": str(case.delay_ms * 1000)}
    environment = os.environ | mount | {"LD_PRELOAD": str(scratch / "slow_mount.so")}
    command = [*program, *case.command, str(folder), *([str(output)] if case.writes else [])]
    with open(log, "wb") as printed:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=printed, stderr=printed, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        return f"exit {process.returncode}: {' '.join(log.read_text().split())[-150:]}"
    calls = struct.unpack("3q", counts.read_bytes())
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, *calls)


def row(results: list[Cost | str]) -> str:
    """Return the cells of the run with the median time."""
    costs = sorted(result for result in results if isinstance(result, Cost))
    if len(costs) < len(results):
        return next(result for result in results if isinstance(result, str))
    return "{:.2f} | {:.2f} | {:,.0f} | {:,} | {:,} | {:,}".format(*astuple(costs[len(costs) // 2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--work", type=Path, help="keep the inputs here and reuse them; default: a temporary folder")
    parser.add_argument("--beside", metavar="CKPT", help="the `ckpt` of another install, to run in turn with this one")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepare", action="store_true", help="only make the inputs, in --work")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    programs = {"this": CKPT, **({"other": (args.beside,)} if args.beside else {})}
    with work_folder(args.work) as work, tempfile.TemporaryDirectory() as scratch:
        folders = {name: prepared(CASES[name], work) for name in args.cases or CASES}
        if args.prepare:
            return
        shim = Path(__file__).with_name("slow_mount.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", f"{scratch}/slow_mount.so", shim, "-ldl"], check=True)
        print("| Case | ckpt | s | processor s | peak MB | opens | reads | stats and listings |\n" + "|---" * 8 + "|")
        for name, folder in folders.items():
            results: dict[str, list[Cost | str]] = {label: [] for label in programs}
            for _ in range(args.rounds):
                for label, program in programs.items():
                    results[label].append(measure(program, CASES[name], folder, Path(scratch)))
            for label, runs in results.items():
                print(f"| {name} | {label} | {row(runs)} |", flush=True)


if __name__ == "__main__":
    main()
