"""Record a release, so that the tests hold all later code to it.

    python -m tests.release.pin PYTHON

Run this in the checkout, with the packages of `./run-tests`. PYTHON is an interpreter that has the release installed.
Before a release, add its new commands and flags to `commands.py` and its new formats to `stored.py`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release import commands, stored

HERE = Path(__file__).parent


def write_entries(path, entries):
    """Write one entry a line, which keeps the file short and its changes readable."""
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def pin(python, scratch):
    interface = json.loads(subprocess.check_output([python, HERE / "interface.py"], cwd=scratch))
    target = HERE / interface["version"]
    target.mkdir()
    write_entries(target / "interface.json", interface["names"])
    write_entries(target / "flags.json", interface["flags"])
    records = {line: commands.record(python, line, Path(tempfile.mkdtemp(dir=scratch))) for line in commands.COMMANDS}
    write_entries(target / "commands.json", records)
    stored.write_all(python, target / "stored", scratch)


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as folder:
        pin(os.path.abspath(sys.argv[1]), Path(folder))
