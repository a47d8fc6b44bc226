"""The manual's Slurm recipe through a requeue, a divergence and a time limit: `python -m tests.endurance.on_slurm`.

It needs a Slurm of two nodes on this machine, and submits one job to it.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.endurance.watching import TRAINING, launches, rows, wait_until

STEPS, REQUEUE_AT, UNSTABLE_FROM, LIMIT_AT = 900, 70, 160, 420


def slurm(*words, **options):
    return subprocess.run(words, check=True, capture_output=True, text=True, **options).stdout.strip()


def batch_script():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    python = shlex.quote(sys.executable)
    return f"""#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --requeue --open-mode=append --time=30 --signal=B:TERM@60
exec {python} -m ckpttools run --auto -- srun {python} -m torch.distributed.run --nnodes 2 --nproc_per_node 1 \\
  --rdzv_backend c10d --local_addr 127.0.0.1 --rdzv_endpoint 127.0.0.1:{port} {shlex.quote(str(TRAINING))} \\
  --output_dir out --steps {STEPS} --save_steps 50 --pace 0.1 --unstable_from {UNSTABLE_FROM}
"""


def main():
    work = Path(tempfile.mkdtemp(prefix="on-slurm-"))
    os.environ |= {"XDG_STATE_HOME": str(work / "state"), "OMP_NUM_THREADS": "1"}
    job = slurm("sbatch", "--parsable", input=batch_script(), cwd=work)
    print(f"The log is {work}/slurm-{job}.out.", flush=True)

    def has_ended():
        return not slurm("squeue", "--noheader", "--job", job)

    def run_to(step):
        wait_until(lambda: (seen := rows(work)) and seen[-1]["step"] >= step)

    def requeue():
        slurm("scontrol", "requeue", job)
        wait_until(lambda: slurm("squeue", "--noheader", "--job", job, "--format", "%T") == "PENDING")
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now", "TimeLimit=30")

    try:
        run_to(REQUEUE_AT)
        requeue()
        run_to(LIMIT_AT)
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=1")
        wait_until(has_ended)
        requeue()
        wait_until(has_ended)
    finally:
        subprocess.run(["scancel", job])
    made = launches(work)
    for first, last, rate in made:
        print(f"steps {first} to {last} at rate {rate:g}")
    first, diverged, halved, final = made
    assert diverged[0] == first[1] + 1, "the requeue lost steps"
    assert halved[0] <= UNSTABLE_FROM
    assert halved[2] == final[2] == first[2] / 2
    assert (final[0], final[1]) == (halved[1] + 1, STEPS), "the time limit lost steps"
    assert re.search(r"JobState=COMPLETED\b", slurm("scontrol", "show", "job", job))
    print("No step was lost to the requeue or the time limit, and the rollback outlived both.")


if __name__ == "__main__":
    main()
