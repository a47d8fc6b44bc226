"""`ckpttools.load` beside `torch.load`, and `ckpt doctor` beside a plain read of the same files."""

from __future__ import annotations

import sys

from benchmarks import harness
from benchmarks.harness import CKPT, Contender
from benchmarks.zero_to_fp32 import checkpoint

_READ = "import sys\nb = bytearray(1 << 22)\nfor p in sys.argv[1:]:\n f = open(p, 'rb', 0)\n while f.readinto(b): pass"


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    with harness.work_folder(args.work) as work:
        source = checkpoint(work, "1.1b", 3, 8)
        if args.prepare:
            return
        shard = next(source.glob("*/*rank_0_*optim_states.pt"))
        # A DeepSpeed class in the file would make torch.load import DeepSpeed, which is not the comparison wanted.
        plain = work / "plain.pt"
        harness.run_module("ckpttools", "convert", shard, plain, "--overwrite", "--quiet")
        loaders = [
            Contender(
                name, [sys.executable, "-c", f"import sys, torch, ckpttools; {name}(sys.argv[1])", plain], plain, None
            )
            for name in ("ckpttools.load", "torch.load")
        ]
        results = harness.compare(loaders, args.rounds, warm=args.warm)
        harness.print_table(f"Loading {plain.stat().st_size / 1e9:.1f} GB, imports included", results, "torch.load")
        files = harness.files_under(source)
        readers = [
            Contender("ckpt doctor", [*CKPT, "doctor", source], source, None),
            Contender("ckpt doctor --quick", [*CKPT, "doctor", source, "--quick"], source, None),
            Contender("plain read", [sys.executable, "-c", _READ, *files], source, None),
        ]
        results = harness.compare(readers, args.rounds, warm=args.warm)
        harness.print_table(f"Checking {sum(f.stat().st_size for f in files) / 1e9:.1f} GB", results, "plain read")
        harness.remove(plain)


if __name__ == "__main__":
    main()
