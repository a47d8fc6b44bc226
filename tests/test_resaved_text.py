"""Every command gives the same result for a sample whose text files were saved again on Windows."""

import json
import shutil

import pytest

from tests.support import SAMPLES, ckpt_json


def outcome(folder, command):
    status, report = ckpt_json(*command.split(), cwd=folder)
    files = sorted(path for path in (folder / "out").rglob("*") if path.is_file())
    as_read = {".json": lambda path: json.loads(path.read_bytes()), ".jinja": lambda path: path.read_text("utf-8")}
    contents = {path.name: as_read.get(path.suffix, lambda path: path.read_bytes())(path) for path in files}
    return status, report.get("last_good"), report.get("tensors"), contents


@pytest.mark.parametrize(
    "command",
    [
        "zero-to-fp32 trainer-zero3 out",
        "convert lora-added-tokens/base out",
        "merge-lora --adapter lora-added-tokens/checkpoint-100 --base lora-added-tokens/base --output out",
        "resize-embeddings lora-added-tokens/base --add-token <new> --output out",
        "reshard trainer-zero3 out --world-size 3",
        "inspect trainer-zero3",
        "doctor trainer-zero3",
    ],
)
def test_a_bom_and_crlf_change_nothing(tmp_path, command):
    clean, resaved = (shutil.copytree(SAMPLES, tmp_path / name) for name in ("clean", "resaved"))
    for path in [*resaved.rglob("*.json"), *resaved.rglob("*.jinja"), *resaved.rglob("latest")]:
        ending = "\n" * (path.name == "latest")
        path.write_text(path.read_text("utf-8") + ending, encoding="utf-8-sig", newline="\r\n")

    wanted = outcome(clean, command)

    assert wanted[0] == 0
    assert outcome(resaved, command) == wanted
