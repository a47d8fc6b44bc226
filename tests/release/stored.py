"""Make a release write one small example of each format that ckpt stores."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support import SAMPLES

# A launch record signs its absolute paths, so it is written in a folder whose name says nothing of the machine.
LAUNCH_FOLDER = Path("/tmp/ckpt-example")
SIGNING_KEY = b"a key that only these tests use"
RESUME = ["resume", "run", "--fp32-steps", "7", "--lr-scale", "0.25", "--split-batch", "2", "--gradient-checkpointing"]
TRAINING = ["sh", "train.sh", "--output_dir", "run"]
# A launch that never trains is taken back, so this one copies what it finds while it runs.
COPYING_SCRIPT = """
cp -r "${PYTHONPATH%%:*}" hook
cp run-resume-1/_ckpt/run.json run.json
cp .ckpt-last-run.json last-run.json
"""

OLD_WEIGHTS = {"a": torch.arange(4.0), "b": torch.arange(6.0)}
NEW_WEIGHTS = {name: tensor + 10 for name, tensor in OLD_WEIGHTS.items()}
_SHARED = torch.arange(12.0).reshape(3, 4)
TORCH_TENSORS = {
    "embed.weight": _SHARED,
    "head.weight": _SHARED,
    "half": torch.tensor([0.5, -3.0], dtype=torch.bfloat16),
    "count": torch.tensor(7),
    "mask": torch.tensor([True, False]),
    "empty": torch.zeros(0, 3),
}

# The audit event at which the commit is killed, and a pattern for its paths.
KILL_POINTS = {
    "new": ("os.mkdir", "/replaced'"),
    "replaced": ("os.rename", "/incoming'"),
    "incoming": ("os.rename", "/incoming/model-00002"),
}
KILLED_COMMIT = """
import os, signal, sys, ckpttools
def kill(event, arguments):
    if event == sys.argv[1] and sys.argv[2] in repr(arguments):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
ckpttools.convert("../new.safetensors", "out", max_shard_size=24, overwrite=True)
"""


def write_all(python, target, scratch):
    target.mkdir()
    _write_staging_folders(python, target, scratch)
    _write_repair_records(python, target, scratch)
    _write_launch_records(python, target)
    torch.save(TORCH_TENSORS, scratch / "tensors.pt")
    _ckpt(python, scratch, "convert", "tensors.pt", target / "weights.pt").check_returncode()


def prepare_launch(folder):
    """Put a run, a script and the signing key into `folder`, and return the environment that finds the key."""
    shutil.copytree(SAMPLES / "trainer-zero2", folder / "run" / "checkpoint-20")
    (folder / "train.sh").write_text(COPYING_SCRIPT)
    (folder / "state" / "ckpttools").mkdir(parents=True)
    (folder / "state" / "ckpttools" / "record.key").write_bytes(SIGNING_KEY)
    return os.environ | {"XDG_STATE_HOME": str(folder / "state")}


def _ckpt(python, folder, *arguments, env=None):
    return subprocess.run([python, "-m", "ckpttools", *arguments], cwd=folder, env=env, capture_output=True)


def _write_staging_folders(python, target, scratch):
    save_file(OLD_WEIGHTS, scratch / "old.safetensors")
    save_file(NEW_WEIGHTS, scratch / "new.safetensors")
    for state, point in KILL_POINTS.items():
        _ckpt(python, scratch, "convert", "old.safetensors", f"{state}/out").check_returncode()
        killed = subprocess.run([python, "-c", KILLED_COMMIT, *point], cwd=scratch / state)
        assert killed.returncode == -signal.SIGKILL
        shutil.copytree(scratch / state, target / f"staging-{state}")


def _write_repair_records(python, target, scratch):
    lost = shutil.copytree(SAMPLES / "lora-added-tokens" / "base", scratch / "lost")
    os.truncate(lost / "model.safetensors", (lost / "model.safetensors").stat().st_size - 40)
    restarted = shutil.copytree(SAMPLES / "trainer-zero2", scratch / "restarted")
    os.truncate(restarted / "rng_state_1.pth", 0)
    for name, source in {"lost": lost, "restarted": restarted, "reduced_precision": SAMPLES / "damaged"}.items():
        _ckpt(python, scratch, "repair", source, "--output", f"repaired-{name}")
        shutil.copyfile(scratch / f"repaired-{name}" / "ckpt-repair.json", target / f"repair-{name}.json")


def _write_launch_records(python, target):
    LAUNCH_FOLDER.mkdir()
    try:
        _ckpt(python, LAUNCH_FOLDER, *RESUME, "--", *TRAINING, env=prepare_launch(LAUNCH_FOLDER))
        for name in ("run.json", "last-run.json", "hook/settings.json"):
            shutil.copyfile(LAUNCH_FOLDER / name, target / Path(name).name)
    finally:
        shutil.rmtree(LAUNCH_FOLDER)
