"""The README's tour runs as written, in a copy of what it needs from a clone, and prints what it shows."""

import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from tests.support import CKPT, ROOT

CONSOLE = "".join(re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
TOUR = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", CONSOLE, re.MULTILINE)
# The tour gives these differing models and damaged files.
FIND_FAULT = ("ckpt diff", "ckpt doctor")
TRAIN = ("ckpt run", "ckpt resume")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    made_by_the_tour = shutil.ignore_patterns("fp32-*", "merged-*", "repaired-*")
    for folder in ("sample_checkpoints", "examples"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=made_by_the_tour)
    # Tests that ran a framework in this process leave a launcher's variables behind.
    environment = {name: value for name, value in os.environ.items() if not re.search("ACCELERATE_|RANK|WORLD_", name)}
    environment |= {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "PYTHONUNBUFFERED": "1",
        "XDG_STATE_HOME": str(tmp_path_factory.mktemp("state")),
    }
    options = {"cwd": clone, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [subprocess.run(["sh", "-c", command], timeout=600, **options) for command, _ in TOUR]


def steady(text, command):
    """Return the lines of `text` without what depends on the machine: times, and the figures of a training."""
    varying = r" *\b\d[\d.e+-]*" if command.startswith(TRAIN) else r"\d+\.\d s\b"
    return [re.sub(varying, "N", line).strip() for line in text.splitlines() if line.strip()]


def test_the_tour_shows_every_command():
    listed = subprocess.run([*CKPT, "--help"], capture_output=True, text=True, check=True).stdout
    commands = re.findall(r"^  ([a-z][\w-]+)  ", listed.partition("Commands:")[2], re.MULTILINE)

    assert {command.split()[1] for command, _ in TOUR} == set(commands) > {"convert"}


each_command = pytest.mark.parametrize("number", range(len(TOUR)), ids=[command.split()[1] for command, _ in TOUR])


@each_command
def test_a_command_of_the_tour_runs(results, number):
    assert results[number].returncode == int(TOUR[number][0].startswith(FIND_FAULT)), results[number].stdout


@each_command
def test_a_command_of_the_tour_prints_what_is_shown(results, number):
    (command, shown), done = TOUR[number], results[number]
    pattern = "".join(r"(?:.*\n)*?" if line == "…" else re.escape(line) + "\n" for line in steady(shown, command))

    assert re.fullmatch(pattern, "".join(f"{line}\n" for line in steady(done.stdout, command))), done.stdout
