"""Times whole commands until their output is on disk, and prints them side by side.

Keep torch out of the process that imports this: a child's peak memory starts at its parent's.
"""

from __future__ import annotations

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

CKPT = (sys.executable, "-m", "ckpttools")


@dataclass(frozen=True)
class Contender:
    name: str
    command: Sequence[object]
    inputs: Path | None
    """To put into the page cache, or to drop from it, before each run."""
    output: Path | None
    environment: Mapping[str, str] = field(default_factory=dict)
    most_rounds: int | None = None


Hook = Callable[[Contender], None]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    fastest: float
    slowest: float
    peak_mb: float
    processor_seconds: float
    weight_files: int


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--work", type=Path, help="keep the inputs here and reuse them; default: a temporary folder")
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--warm", action="store_true", help="start with the inputs in the page cache, not on disk")
    arguments.add_argument("--prepare", action="store_true", help="only make the inputs, in --work")
    return arguments


@contextmanager
def work_folder(chosen: Path | None, parent: str | None = None) -> Iterator[Path]:
    if chosen is not None:
        chosen.mkdir(parents=True, exist_ok=True)
        yield chosen
    else:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            yield Path(folder)


def run_module(module: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True, env=_environment())


def files_under(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(child for child in path.rglob("*") if child.is_file())


def remove(path: Path | None) -> None:
    if path is not None and path.is_dir():
        shutil.rmtree(path)
    elif path is not None:
        path.unlink(missing_ok=True)


def compare(
    contenders: Sequence[Contender],
    rounds: int,
    *,
    warm: bool,
    before: Hook = lambda _: None,
    after: Hook = lambda _: None,
) -> dict[str, Measurement]:
    """The contenders take turns in each round. The last round's outputs are left for checking."""
    # As pip does when it installs a wheel, and has done for the peers.
    compileall.compile_dir(Path(__file__).parents[1] / "ckpttools", quiet=1)
    runs: dict[str, list[tuple[float, float, float, int]]] = {contender.name: [] for contender in contenders}
    for number in range(rounds):
        for contender in contenders:
            if number < (contender.most_rounds or rounds):
                before(contender)
                runs[contender.name].append(_run_once(contender, warm))
                after(contender)
    results = {}
    for name, samples in runs.items():
        seconds, peaks, processor, files = zip(*samples, strict=True)
        times = statistics.median(seconds), min(seconds), max(seconds)
        results[name] = Measurement(*times, max(peaks), statistics.median(processor), files[0])
    return results


def print_table(title: str, results: dict[str, Measurement], baseline: str) -> None:
    print(f"\n{title}\n\n| | median s | range s | time / {baseline} | processor s | peak MB | files |\n{'|---' * 7}|")
    for name, result in results.items():
        ratio = result.seconds / results[baseline].seconds
        times = f"{result.seconds:.2f} | {result.fastest:.2f}-{result.slowest:.2f} | {ratio:.2f}"
        costs = f"{result.processor_seconds:.2f} | {result.peak_mb:,.0f} | {result.weight_files}"
        print(f"| {name} | {times} | {costs} |", flush=True)


def _environment() -> dict[str, str]:
    return {"DS_ACCELERATOR": "cpu", **os.environ}


def _run_once(contender: Contender, warm: bool) -> tuple[float, float, float, int]:
    remove(contender.output)
    if contender.inputs is not None:
        for path in files_under(contender.inputs):
            _set_cached(path, warm)
        os.sync()
    environment = {**_environment(), **contender.environment}
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, contender.command)), stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{contender.name} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    outputs = files_under(contender.output) if contender.output else []
    for path in outputs:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    seconds, weight_files = time.perf_counter() - started, sum(path.suffix != ".json" for path in outputs)
    return seconds, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime, weight_files


def _set_cached(path: Path, cached: bool) -> None:
    with open(path, "rb", buffering=0) as file:
        if cached:
            buffer = bytearray(1 << 22)
            while file.readinto(buffer):
                pass
        else:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
