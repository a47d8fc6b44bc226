"""Run a command on the samples, and record the exit status, JSON and output that later releases must match."""

import enum
import hashlib
import json
import os
import shlex
import shutil
import subprocess

import torch

from tests.support import SAMPLES, bits

ADAPTER = "in/lora-added-tokens/checkpoint-100"
BASE = "in/lora-added-tokens/base"
COMMANDS = [
    "inspect in/trainer-zero2",
    "inspect in/trainer-zero3 --tag global_step20",
    "inspect in/peft-zero3",
    f"inspect {BASE}",
    "inspect in/trainer-zero2/global_step20/mp_rank_00_model_states.pt --key module",
    "inspect in/absent",
    "doctor in/trainer-zero2",
    "doctor in/trainer-zero3 --quick",
    "doctor in/peft-zero3",
    "doctor in/damaged",
    f"doctor {BASE}",
    "diff in/trainer-zero2 in/trainer-zero3",
    "diff in/trainer-zero2 in/trainer-zero3 --atol 0.001",
    f"diff in/peft-zero3 {BASE}",
    f"convert {BASE} out --dtype fp16 --max-shard-size 4KB",
    f"convert {BASE} out --file-format torch",
    f"convert {BASE} out.pt --strip-prefix model. --exclude *.mlp.*",
    "convert in/trainer-zero3 out.safetensors",
    "convert in/damaged/model.safetensors out",
    f"convert {BASE} out --dtype fp7",
    f"convert in/trainer-zero3 {BASE}",
    "zero-to-fp32 in/trainer-zero2 out",
    "zero-to-fp32 in/trainer-zero3",
    "zero-to-fp32 in/trainer-zero3 out --dtype bf16 --dry-run",
    "zero-to-fp32 in/trainer-zero3 out --safe_serialization --max_shard_size 8KB",
    "zero-to-fp32 in/trainer-zero3 out.bin",
    "zero-to-fp32 in/peft-zero3 out --as-adapter",
    "zero-to-fp32 in/peft-zero3 out.safetensors --exclude-frozen-parameters",
    "zero-to-fp32 in/damaged out",
    "zero-to-fp32 in/trainer-zero3 out --tag global_step7",
    f"merge-lora --adapter {ADAPTER} --base {BASE}",
    f"merge-lora --adapter {ADAPTER} --base {BASE} --output out --max-shard-size 8KB",
    "merge-lora",
    f"resize-embeddings {BASE} --add-token <a> <b> --special --output out",
    f"resize-embeddings {BASE} --pad-to-multiple-of 8 --output out",
    "repair in/damaged --output out",
    "repair in/damaged --output out --dry-run",
    "repair in/damaged/model.safetensors --output out.safetensors",
    "reshard in/trainer-zero2 out --world-size 3",
    "reshard in/trainer-zero3 out --world-size 1",
    "resume run --dry-run --fp32 --lr-scale 0.5 -- sh train.sh --output_dir run",
    "resume run --dry-run",
    "run -- true",
    "run -- sh -c 'exit 7'",
]

WORDING = {"actions", "advice", "detail", "fix", "message", "notes", "reason", "warnings"}
TORCH_SUFFIXES = (".bin", ".pt", ".pth")


def add_samples(folder):
    shutil.copytree(SAMPLES, folder / "in", ignore=shutil.ignore_patterns("fp32-*", "merged-*"))
    shutil.copytree(SAMPLES / "trainer-zero2", folder / "run" / "checkpoint-20")


def record(python, command, folder):
    """Run `command` with the ckpttools of `python`, in the empty `folder`."""
    add_samples(folder)
    name, *arguments = shlex.split(command)
    environment = os.environ | {"XDG_STATE_HOME": str(folder / "state")}
    words = [python, "-m", "ckpttools", name, "--json", *arguments]
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    report = json.loads(done.stdout.replace(str(folder.resolve()), "$PWD"))
    output = folder / report["output"] if report.get("output") else None
    written = [path for path in (output, *output.rglob("*")) if path.is_file()] if output else []
    if written and "files" in report:
        sizes = {str(path.relative_to(output.parent if path == output else output)): path for path in written}
        assert report["files"] == {name: sizes[name].stat().st_size for name in report["files"]}
    return {
        "status": done.returncode,
        "json": _stable(report, sizes_vary="output" in report),
        "written": {str(path.relative_to(folder)): _digest(path) for path in sorted(written)},
        "wrote_nothing": not written,
    }


def broken_promises(recorded, now, where=""):
    """Yield each place where `now` lacks something of `recorded`. Objects may gain keys, and `findings` entries."""
    if isinstance(recorded, dict) and isinstance(now, dict):
        for key, value in recorded.items():
            if key in now:
                yield from broken_promises(value, now[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif where.endswith("/findings"):
        for finding in recorded:
            if all(any(broken_promises(finding, other)) for other in now):
                yield f"{where} lacks {finding}: {now}"
    elif isinstance(recorded, list) and isinstance(now, list) and len(recorded) == len(now):
        for index, pair in enumerate(zip(recorded, now, strict=True)):
            yield from broken_promises(*pair, f"{where}/{index}")
    elif (type(recorded), recorded) != (type(now), now):
        yield f"{where} was {recorded!r} and is {now!r}"


def _stable(value, *, sizes_vary, key=None):
    """Replace by its type what a release may change: wording, and the size of a torch file that it writes."""
    if key in WORDING and isinstance(value, list):
        return "<list of str>" if all(isinstance(item, str) for item in value) else value
    if key in WORDING or (sizes_vary and key and key.endswith(TORCH_SUFFIXES)):
        return f"<{type(value).__name__}>"
    if isinstance(value, dict):
        return {name: _stable(item, sizes_vary=sizes_vary, key=name) for name, item in value.items()}
    return [_stable(item, sizes_vary=sizes_vary) for item in value] if isinstance(value, list) else value


def _digest(path):
    if path.suffix in TORCH_SUFFIXES:
        content = repr(_plain(torch.load(path, weights_only=False))).encode()
    else:
        content = path.read_bytes()
    return hashlib.sha256(content).hexdigest()[:20]


def _plain(value):
    """Turn what torch loaded into values whose `repr` holds all of it."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), list(value.shape), bits(value)[2]
    if isinstance(value, dict):
        return type(value).__name__, [(_plain(key), _plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [_plain(item) for item in value]
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.value
    if hasattr(value, "tolist"):
        return value.tolist()
    return (type(value).__name__, _plain(vars(value))) if hasattr(value, "__dict__") else value
