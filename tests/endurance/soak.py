"""Kills, hangs, preemptions and full disks at random in one training, which must end on the undisturbed weights.

This plays the scheduler too: whenever the command ends without success, it is run again unchanged. The run folder is a
small tmpfs, so start it in a mount namespace: `unshare --map-root-user --mount python -m tests.endurance.soak`.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.endurance.watching import TRAINING, launches, rows, wait_until

FAULTS = ("kill the training", "kill ckpt", "kill both", "hang", "preempt", "notice", "full disk")
STEPS_APART = 30


class Job:
    def __init__(self, work, command):
        self.work, self.command, self.submissions = work, command, 0
        self.submit()

    def submit(self):
        self.submissions += 1
        with open(self.work / "result", "w") as result, open(self.work / "log", "a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.work, stdout=result, stderr=log)

    def is_finished(self):
        """Submit the job again if it has ended otherwise."""
        if self.process.poll() is None:
            return False
        if self.process.returncode == 0 and self.result()["outcome"] == "finished":
            return True
        time.sleep(1)
        self.submit()
        return False

    def result(self):
        return json.loads((self.work / "result").read_text())

    def run_to(self, step, not_in):
        """Return the training's process id once another process than `not_in` has made that step."""

        def is_there():
            if self.is_finished():
                raise SystemExit(f"The job finished before step {step}.")
            return (seen := rows(self.work)) and seen[-1]["step"] >= step and seen[-1]["pid"] != not_in

        wait_until(is_there)
        return rows(self.work)[-1]["pid"]


def inflict(fault, job, pid):
    if fault in ("kill ckpt", "kill both"):
        job.process.kill()
    if fault in ("kill the training", "kill both"):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    elif fault == "hang":
        (job.work / "hang").touch()
    elif fault == "preempt":
        job.process.terminate()
    elif fault == "notice":  # As Slurm does before a time limit.
        job.process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        job.process.terminate()
    elif fault == "full disk":
        filler = job.work / "disk/filler"
        with suppress(OSError), open(filler, "wb", buffering=0) as file:
            while file.write(bytes(4096)):
                pass
        wait_until(lambda: not Path(f"/proc/{pid}").exists())
        time.sleep(3)
        filler.unlink()


def soak(work, count, seed, flags):
    draw = random.Random(seed)
    faults = draw.sample(FAULTS * -(-count // len(FAULTS)), count)
    training = [sys.executable, TRAINING, "--steps", str(STEPS_APART * (count + 5))]
    (work / "alone").mkdir()
    subprocess.run(
        [*training, "--output_dir", "out", "--pace", "0"], cwd=work / "alone", check=True, capture_output=True
    )
    ckpt = [sys.executable, "-m", "ckpttools", "run", "--auto", "--json", "--grace", "10", *flags, "--"]
    job, pid = Job(work, [*ckpt, *training, "--output_dir", "disk/out"]), None
    try:
        for number, fault in enumerate(faults):
            pid = job.run_to(step := STEPS_APART * (number + 1) + draw.randrange(STEPS_APART // 2), pid)
            time.sleep(draw.uniform(0, 0.2))
            print(f"Step {step}: {fault}", flush=True)
            inflict(fault, job, pid)
        wait_until(job.is_finished)
    finally:
        job.process.kill()
    print(f"{dict(Counter(faults))}; {job.submissions} submissions, {len(launches(work))} launches.")
    weights = [
        Path(folder, "model.safetensors").read_bytes() for folder in (work / "alone/out", job.result()["output"])
    ]
    print("The weights are the undisturbed run's." if weights[0] == weights[1] else "The weights differ.")
    return weights[0] == weights[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=35)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--in-place", action="store_true")
    args = parser.parse_args()
    work = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The log is {work}/log.", flush=True)
    (work / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", work / "disk"], check=True)
    os.environ |= {"XDG_STATE_HOME": str(work / "state"), "OMP_NUM_THREADS": "1"}
    sys.exit(not soak(work, args.faults, args.seed, ["--in-place"] * args.in_place))


if __name__ == "__main__":
    main()
