"""Run every command of an installed ckpt in the current folder, and keep what each wrote and reported.

Run it with the Python of the installation. It needs only the standard library.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

SAMPLES = Path(__file__).resolve().parent.parent / "sample_checkpoints"
CKPT = Path(sys.executable).with_name("ckpt")
DTYPES_BY_SIZE = {
    1: "BOOL I8 U8 F8_E4M3 F8_E5M2 F8_E4M3FNUZ F8_E5M2FNUZ F8_E8M0",
    2: "I16 U16 F16 BF16",
    4: "I32 U32 F32",
    8: "I64 U64 F64 C64",
}
SIZES = {dtype: size for size, dtypes in reversed(DTYPES_BY_SIZE.items()) for dtype in dtypes.split()}
ADAPTER, BASE = "in/lora-added-tokens/checkpoint-100", "in/lora-added-tokens/base"
# Each command line, with its exit status. OUT is a new path each time.
COMMANDS = {
    "inspect in/trainer-zero2 --all": 0,
    "inspect someone/tiny --cache-dir in/cache": 0,
    "zero-to-fp32 in/trainer-zero2 OUT": 0,
    "zero-to-fp32 in/trainer-zero3 OUT --dtype bf16 --max-shard-size 4KB": 0,
    "zero-to-fp32 in/trainer-zero3 OUT.bin --dtype fp16": 0,
    "zero-to-fp32 in/peft-zero3 OUT --as-adapter": 0,
    "convert someone/tiny OUT --cache-dir in/cache --dtype fp32": 0,
    "convert in/dtypes.safetensors OUT.pt": 0,
    "convert in/dtypes.safetensors OUT.safetensors --dtype bf16": 0,
    "convert in/damaged/model.safetensors OUT": 1,
    f"merge-lora --adapter {ADAPTER} --base {BASE} --output OUT-merged --dtype fp32": 0,
    f"resize-embeddings {BASE} --add-token <a> --output OUT": 0,
    "diff in/dtypes.safetensors in/dtypes.safetensors": 0,
    "diff in/dtypes.safetensors in/changed.safetensors --all": 1,
    "diff in/trainer-zero2 in/trainer-zero2/model.safetensors --atol 0.01": 0,
    "doctor in/dtypes.safetensors": 0,
    "doctor in/trainer-zero3": 0,
    "doctor in/damaged": 1,
    "repair in/damaged --output OUT": 0,
    "reshard in/trainer-zero2 OUT --world-size 3": 0,
    "reshard in/trainer-zero3 OUT --world-size 3": 0,
    "resume in/run --dry-run --fp32 --lr-scale 0.5 -- python train.py --output_dir in/run": 0,
    "run -- true": 0,
}


def write_every_dtype(path, last_byte):
    """Write a tensor of two elements for each dtype. `last_byte` is the most significant one of the second."""
    header, data = {}, b""
    for dtype, size in SIZES.items():
        header[dtype] = {"dtype": dtype, "shape": [2], "data_offsets": [len(data), len(data) + 2 * size]}
        data += b"\1" * (2 * size - 1) + last_byte
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def prepare_inputs(folder):
    shutil.copytree(SAMPLES, folder)
    shutil.copytree(SAMPLES / "trainer-zero2", folder / "run/checkpoint-20")
    write_every_dtype(folder / "dtypes.safetensors", b"\1")
    write_every_dtype(folder / "changed.safetensors", b"\0")
    repository, commit = folder / "cache/models--someone--tiny", "a" * 40
    shutil.copytree(BASE, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def run(words, status):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "XDG_STATE_HOME": str(Path("state").resolve())}
    done = subprocess.run([CKPT, *words], env=environment, capture_output=True, text=True)
    if done.returncode != status or any(sign in done.stderr for sign in ("Traceback", "ckpt has a bug")):
        sys.exit(f"ckpt {' '.join(words)}: exit {done.returncode}, expected {status}\n{done.stdout}{done.stderr}")
    return done.stdout


def main():
    prepare_inputs(Path("in"))
    Path("reports").mkdir()
    for number, (command, status) in enumerate(COMMANDS.items()):
        name, *arguments = command.split()
        run([name, "--help"], 0)
        run([name, *(word.replace("OUT", f"plain/{number}") for word in arguments)], status)
        report = run([name, "--json", *(word.replace("OUT", f"out/{number}") for word in arguments)], status)
        # Only newer releases of huggingface_hub make the path of the cache absolute.
        Path(f"reports/{number}-{name}.json").write_text(re.sub(f"{re.escape(os.getcwd())}/?", "", report))
        if "changed" in command and {tensor["name"] for tensor in json.loads(report)["different"]} != set(SIZES):
            sys.exit(f"ckpt {command} misses a difference: {report}")


main()
