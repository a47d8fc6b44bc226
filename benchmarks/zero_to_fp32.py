"""`ckpt zero-to-fp32` beside DeepSpeed's script and `cp`, and how it scales. Each part needs up to 30 GB of disk."""

from __future__ import annotations

import argparse
import importlib.util
import shutil
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT, Contender

SCALING_CASES = (
    ("110m", 8),
    ("1.1b", 8),
    ("1.1b", 512),
    ("one-2gb-tensor", 8),
    ("5000-tensors", 8),
    ("50000-tensors", 8),
)


def checkpoint(work: Path, model: str, stage: int, ranks: int, *, moments: bool = True) -> Path:
    folder = work / f"{model}-z{stage}-w{ranks}{'' if moments else '-no-moments'}"
    if not (folder / "latest").exists():
        harness.run_module("benchmarks.make_zero", folder, model, stage, ranks, *([] if moments else ["--no-moments"]))
    return folder


def deepspeed_script(work: Path, source: Path, output: Path) -> Contender:
    deepspeed = importlib.util.find_spec("deepspeed")
    if deepspeed is None or deepspeed.origin is None:
        raise SystemExit("DeepSpeed is not installed.")
    # DeepSpeed copies it beside every checkpoint; it cannot run from inside the package.
    script = shutil.copy(Path(deepspeed.origin).parent / "utils" / "zero_to_fp32.py", work)
    return Contender("DeepSpeed", [sys.executable, script, source, output, "--safe_serialization"], source, output)


def beside_peers(work: Path, stage: int, args: argparse.Namespace) -> None:
    source = checkpoint(work, "1.1b", stage, 8)
    if args.prepare:
        return
    ours, theirs, copy, half = (work / name for name in ("ours", "theirs", "copy", "half"))
    contenders = [
        Contender("ckpt", [*CKPT, "zero-to-fp32", source, ours], source, ours),
        Contender("cp of the output", ["cp", "-r", "--reflink=never", ours, copy], ours, copy),
        deepspeed_script(work, source, theirs),
        Contender("ckpt --dtype bf16", [*CKPT, "zero-to-fp32", source, half, "--dtype", "bf16"], source, half),
    ]
    results = harness.compare(contenders, args.rounds, warm=args.warm)
    harness.print_table(f"ZeRO-{stage}, 1.1B parameters, 8 ranks", results, "ckpt")
    harness.run_module("benchmarks.same_weights", ours, theirs)
    for contender in contenders:
        harness.remove(contender.output)


def scaling(work: Path, args: argparse.Namespace) -> None:
    output = work / "ours"
    contenders = [Contender("--help", [*CKPT, "--help"], Path(__file__), None)]
    for model, ranks in SCALING_CASES:
        source = checkpoint(work, model, 3, ranks, moments=False)
        command = ["prlimit", "--nofile=256", *CKPT, "zero-to-fp32", source, output]
        contenders.append(Contender(f"{model}, {ranks} ranks", command, source, output))
    if not args.prepare:
        results = harness.compare(contenders, args.rounds, warm=args.warm)
        harness.print_table("Scaling: ZeRO-3 with at most 256 open files", results, "1.1b, 8 ranks")
        harness.remove(output)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--part", choices=("zero3", "zero2", "scaling"), help="default: all")
    args = parser.parse_args()
    for part in [args.part] if args.part else ["zero3", "zero2", "scaling"]:
        with harness.work_folder(args.work) as work:
            if part == "scaling":
                scaling(work, args)
            else:
                beside_peers(work, int(part[-1]), args)


if __name__ == "__main__":
    main()
