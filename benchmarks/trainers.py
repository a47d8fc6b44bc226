"""`ckpt convert` on a Megatron-Core and a verl checkpoint of 1.1B parameters. Needs up to 12 GB of disk.

verl's peer is its own merger, which is installed into the work folder. Megatron-LM has no converter to transformers, so
its peer loads with torch and saves with transformers.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Contender

# What `import verl` needs beyond the tests' packages. Its own requirements would replace torch and transformers.
VERL = ["verl==0.9.1", "ray", "tensordict==0.10.0", "pyvers", "orjson", "cloudpickle", "importlib_metadata", "zipp"]
VERL += ["omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3"]
MEGATRON = Path(sys.prefix, "downstream", "trainers")


def make(kind: str, folder: Path, ranks: int) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", "PYTHONPATH": str(MEGATRON)}
    if not folder.exists():
        subprocess.run([*launcher, "-m", "benchmarks.make_trainers", kind, folder], check=True, env=environment)


def megatron(work: Path) -> list[Contender]:
    make("megatron", source := work / "megatron", 2)
    save, config, ours, theirs = source / "iter_0000010", source / "config", work / "ours", work / "theirs"
    peer = [sys.executable, "-m", "benchmarks.megatron_with_torch", save, config, theirs]
    return [
        Contender("ckpt", [*harness.CKPT, "convert", save, ours, "--config-from", config], source, ours),
        Contender("torch and transformers", peer, source, theirs),
    ]


def verl(work: Path) -> list[Contender]:
    make("verl", source := work / "actor", 4)
    ours, theirs, packages = work / "ours", work / "theirs", work / "verl-packages"
    if not packages.exists():
        harness.run_module("pip", "install", "--quiet", "--no-deps", "--target", packages, *VERL)
    folders = ["--local_dir", source, "--target_dir", theirs]
    peer = [sys.executable, "-m", "verl.model_merger", "merge", "--backend", "fsdp", *folders]
    return [
        Contender("ckpt", [*harness.CKPT, "convert", source, ours, "--dtype", "bf16"], source, ours),
        Contender("verl.model_merger", peer, source, theirs, {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"}),
    ]


PARTS = {"megatron": megatron, "verl": verl}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    with harness.work_folder(args.work) as work:
        for part in args.part:
            contenders = PARTS[part](work)
            if args.prepare:
                continue
            harness.print_table(part, harness.compare(contenders, args.rounds, warm=args.warm), "ckpt")
            harness.run_module("benchmarks.same_weights", *(contender.output for contender in contenders))
            for contender in contenders:
                harness.remove(contender.output)


if __name__ == "__main__":
    main()
