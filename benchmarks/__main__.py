"""Run benchmarks, each of which prints its figures as ratios beside a peer measured in the same run.

`python -m benchmarks` runs them all. `python -m benchmarks NAME [OPTIONS]` runs one; try `NAME --help`.
"""

from __future__ import annotations

import subprocess
import sys

NAMES = (
    "cores",
    "zero_to_fp32",
    "merge_lora",
    "merge_quantised",
    "merge_experts",
    "load_and_doctor",
    "large_runs",
    "buckets",
    "trainers",
    "many_ranks",
    "resume_overhead",
)

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] not in NAMES:
        sys.exit(f"{__doc__}\nThe names are {', '.join(NAMES)}.")
    commands = [[sys.executable, "-m", f"benchmarks.{name}", *sys.argv[2:]] for name in sys.argv[1:2] or NAMES]
    failures = sum(subprocess.run(command).returncode != 0 for command in commands)
    sys.exit(failures > 0)
