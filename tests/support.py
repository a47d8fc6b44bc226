"""Running `ckpt` as a user does, reading its output with the real loaders, and damaging files."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from ckpttools.log import Log
from ckpttools.storage.stores import disk_catalog

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / "sample_checkpoints"
CKPT = [sys.executable, "-m", "ckpttools"]


def ckpt(*arguments, **options):
    run = subprocess.run([*CKPT, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert "Traceback" not in run.stderr, run.stderr
    assert "ckpt has a bug" not in run.stderr, run.stderr
    return run


def opened(path):
    """The file or folder as ckpttools' own readers take it."""
    return disk_catalog(Log()).open(Path(path))


def ckpt_json(*arguments, **options):
    run = ckpt(*arguments, "--json", **options)
    return run.returncode, json.loads(run.stdout)


def torchrun(ranks, module, *arguments, check=True, env=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    wrapper = ["tests.training.without_teardown"] if module.startswith("tests.") else []
    command = [*launcher, "-m", *wrapper, module, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=ROOT, env=env)
    assert run.returncode == 0 or not check, run.stderr[-6000:]
    return run


def load_weights(path):
    """A file or a folder of shards, through safetensors or torch."""
    files = [path] if path.is_file() else [*path.glob("*model*.safetensors"), *path.glob("*model*.bin")]
    assert files, f"no weights in {path}"
    shards = (load_file(f) if f.suffix == ".safetensors" else torch.load(f, weights_only=True) for f in files)
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same_tensors(got, want):
    assert sorted(got) == sorted(want)
    assert [name for name in want if bits(got[name]) != bits(want[name])] == []


def fingerprint(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def flip_bit(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def offset_of(path, tensor):
    """Where the tensor's bytes lie in the file."""
    return path.read_bytes().index(bits(tensor)[2])


def rewrite(path, change):
    """Load a torch file, let `change` edit it, and save it again with torch."""
    tree = torch.load(path, weights_only=False)
    change(tree)
    torch.save(tree, path)
