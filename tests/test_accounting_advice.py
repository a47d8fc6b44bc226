"""What ckpt prints can be used as printed: its commands run, its flags exist and its paths lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import ckpttools
from tests.support import CKPT, SAMPLES, ckpt

AWKWARD_NAMES = ["-v2", "--lr=1e-4", "~", "~root", "it's $HOME", "a [b] *", os.fsdecode(b"d\xe9j\xe0")]


def ckpt_bytes(*arguments, cwd):
    home = cwd / "home"
    home.mkdir(exist_ok=True)
    done = subprocess.run([*CKPT, *arguments], cwd=cwd, env=os.environ | {"HOME": str(home)}, capture_output=True)
    assert b"Traceback" not in done.stderr, done.stderr
    return done


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_the_repair_that_doctor_suggests_runs_in_a_shell(tmp_path, name):
    shutil.copytree(SAMPLES / "damaged", tmp_path / name)
    printed = ckpt_bytes("doctor", f"./{name}", cwd=tmp_path)
    arguments = re.search(rb"`ckpt (repair [^`]*)`", printed.stdout + printed.stderr)[1]

    pasted = ["bash", "-c", shlex.join(CKPT).encode() + b" " + arguments]
    done = subprocess.run(pasted, cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path / "home")}, capture_output=True)

    assert done.returncode == 0, done.stderr
    (repaired,) = set(tmp_path.iterdir()) - {tmp_path / name, tmp_path / "home"}
    assert (repaired / "model.safetensors").stat().st_size > (SAMPLES / "damaged/model.safetensors").stat().st_size


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_the_path_that_quiet_prints_can_be_given_to_the_next_command(tmp_path, name):
    printed = ckpt_bytes("zero-to-fp32", "-q", SAMPLES / "trainer-zero3", f"./{name}/model", cwd=tmp_path).stdout

    assert (tmp_path / name / "model/model.safetensors").is_file()
    assert ckpt_bytes("diff", printed.removesuffix(b"\n"), SAMPLES / "trainer-zero3", cwd=tmp_path).returncode == 0


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Inputs that lead to advice about `--key`, `--tag` and `--strip-prefix`, which only some commands have."""
    folder = tmp_path_factory.mktemp("inputs")
    weights = {"module.layers.0.weight": torch.ones(2, 2), "module.head.weight": torch.ones(2, 2)}
    torch.save({"state_dict": weights, "epoch": 3}, folder / "nested.pt")
    torch.save(weights, folder / "wrapped.pt")
    for tag in ("first", "second"):
        shutil.copytree(SAMPLES / "trainer-zero3/global_step20", folder / "tags" / tag)
    return folder


@pytest.mark.parametrize(
    "command",
    [
        "inspect {}",
        "diff {} {}",
        "convert {} out --dry-run",
        "resize-embeddings {} --vocab-size 32 --output out --dry-run",
        "merge-lora --adapter {} --base {} --output out --dry-run",
    ],
)
def test_advice_names_only_flags_that_the_command_has(inputs, command):
    def flags(text):
        return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))

    name = command.split()[0]
    offered = flags(ckpt(name, "--help").stdout)
    for source in ("nested.pt", "wrapped.pt", "tags"):
        done = ckpt(*command.replace("{}", source).split(), cwd=inputs)
        printed = done.stdout + done.stderr

        assert done.returncode in (0, 1)
        for other, arguments in re.findall(r"`ckpt ([a-z][\w-]*)([^`]*)`", printed):
            assert flags(arguments) <= flags(ckpt(other, "--help").stdout), printed
        assert flags(re.sub(r"`ckpt [^`]*`", "", printed)) <= offered, printed


@pytest.mark.parametrize("other", ["model.decoder.weight", "model.scale", "heads[0].weight", "step"])
def test_the_exclusion_that_a_prefix_error_suggests_keeps_the_wanted_keys(tmp_path, other):
    torch.save({"model.encoder.weight": torch.ones(2), other: torch.zeros(2)}, tmp_path / "in.pt")
    paths = tmp_path / "in.pt", tmp_path / "out.pt"
    with pytest.raises(ckpttools.MismatchError) as caught:
        ckpttools.convert(*paths, strip_prefix="model.encoder")
    patterns = shlex.split(re.search(r"`--exclude ([^`]*)`", caught.value.fix)[1])

    ckpttools.convert(*paths, strip_prefix="model.encoder", exclude=patterns)

    assert list(torch.load(tmp_path / "out.pt")) == ["weight"]


def test_a_nan_in_a_sum_is_not_blamed_on_the_sound_file(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "a-sound.pt")
    torch.save({"weight": torch.full((2,), torch.nan)}, tmp_path / "b-diverged.pt")

    with pytest.raises(ckpttools.DamagedError, match=r"computed from .*b-diverged\.pt") as caught:
        ckpttools.average([tmp_path / "a-sound.pt", tmp_path / "b-diverged.pt"], tmp_path / "out.pt")

    assert caught.value.path != tmp_path / "a-sound.pt"


AS_ON_WINDOWS = """
import click, os, runpy, signal, sys
for name in set(signal.Signals.__members__) - {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}:
    delattr(signal, name)
sys.modules.update(fcntl=None, resource=None)
sys.platform = "win32"
runpy.run_module("ckpttools", run_name="__main__")
"""


@pytest.mark.parametrize("arguments", [["--help"], ["convert", "--help"], ["inspect", SAMPLES / "trainer-zero3"]])
def test_on_windows_the_command_works_or_points_to_wsl(arguments):
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, *arguments], capture_output=True, text=True)

    assert "Traceback" not in done.stderr
    assert done.stdout if done.returncode == 0 else "WSL" in done.stderr
