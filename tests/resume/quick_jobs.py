"""Jobs around scripts/without_torch.py, for tests of what is launched rather than of how a framework trains."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.resume.launching import SCRIPTS
from tests.support import CKPT

SCRIPT = [sys.executable, str(SCRIPTS / "without_torch.py")]
TRAIN = [*SCRIPT, "--output_dir", "out"]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")
    torch.save({"torch_manual_seed": torch.get_rng_state()}, folder / "random_states_0.pkl")
    return folder


@pytest.fixture
def job(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAVE_TEMPLATE", str(template))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    job = Job()
    yield job
    for process in job.processes:
        with process:
            process.kill()


class Job:
    def __init__(self):
        self.processes = []
        self.suffers()

    def suffers(self, **faults):
        Path("faults.json").write_text(json.dumps(faults))

    def submit(self, *arguments, program=CKPT):
        process = subprocess.Popen([*program, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
        self.processes.append(process)
        return process

    def stop_at(self, step, *arguments, number=9):
        """Run ckpt until the training waits at that step, and signal it."""
        process = self.submit(*arguments)
        self.wait_at(step)
        process.send_signal(number)
        return process.wait()

    def wait_at(self, step):
        deadline = time.monotonic() + 120
        while not Path(f"struck-wait-{step}").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def launches(self, node=0):
        """Return the folder, the first step and the rate of each process that has trained."""
        first = {}
        for row in map(json.loads, Path("trace").read_text().splitlines()):
            if row["node"] == node:
                first.setdefault(row["pid"], (row["run"], row["step"], row["rate"]))
        return list(first.values())
