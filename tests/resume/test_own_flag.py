"""Scripts that start from scratch unless their flag says otherwise, and what such a start must not reach."""

import shlex
from pathlib import Path

import pytest
import torch

from tests.resume.launching import launch, on_request, python


def auto(folder, *flags, options=()):
    return launch("run", "--auto", "--json", *options, "--", *python("own_flag", *flags), cwd=folder)


def began_at(folder):
    return list(map(int, (folder / "began.txt").read_text().split()))


def weights(run):
    return {path.name: path.read_bytes() for path in run.glob("*.pt")}


@pytest.mark.parametrize("style", [(), *on_request(("wipes",))])
def test_a_start_that_is_called_off_leaves_the_finished_run_as_it_was(tmp_path, monkeypatch, style):
    monkeypatch.setenv("OUT", "out")
    auto(tmp_path, "--style", *style)
    before = weights(tmp_path / "out")

    status, result = auto(tmp_path, "--style", *style)

    assert (status, len(result["attempts"]), sorted(before)) == (0, 1, ["best.pt", "last.pt"])
    assert weights(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("flags", "began"),
    [
        pytest.param(("--folds", 2, "--style", "wipes"), [0, 2, 0], id="it would wipe, and has a second training"),
        *on_request(
            pytest.param(("--style", "takes_a_folder"), [0, 2], id="the flag takes a folder"),
            pytest.param(("--style", "loads_by_itself"), [0, 2], id="the flag is for something else"),
        ),
    ],
)
def test_the_flag_is_set_for_the_first_training_alone(tmp_path, flags, began):
    status, result = auto(tmp_path, "--out_dir", "out", "--crash", 3, *flags, options=["--in-place"])

    assert (status, [attempt["step"] for attempt in result["attempts"]]) == (0, [None, 40])
    assert began_at(tmp_path) == began


def test_a_script_that_would_wipe_its_checkpoint_is_stopped(tmp_path):
    script = python("own_flag", "--out_dir", "out", "--crash", 3, "--style", "wipes")
    launch("run", "--json", "--", *script, cwd=tmp_path)
    before = weights(tmp_path / "out")

    _, result = launch("resume", "out", "--in-place", "--json", "--", *script, cwd=tmp_path)

    assert (result["error"]["code"], weights(tmp_path / "out")) == ("not_resumed", before)
    assert "--resume" in result["error"]["fix"]


def two_stages():
    line = shlex.join(python("own_flag", "--crash", 3)) + ' ${CKPT_CHECKPOINT:+--resume "$CKPT_CHECKPOINT"} --out_dir'
    return ["sh", "-c", f"{line} out && {line} second"]


COPIES = python("own_flag", "--out_dir", "out", "--crash", 3, "--folds", 2, "--style", "copies_its_options")


@pytest.mark.parametrize("command", [COPIES, *on_request(two_stages())], ids=lambda command: Path(command[0]).name)
def test_a_second_training_never_goes_on_from_the_first_ones_checkpoint(tmp_path, command):
    status, result = launch("run", "--auto", "--in-place", "--json", "--", *command, cwd=tmp_path)

    assert (status, result["error"]["code"]) == (1, "other_checkpoint")


def test_a_copy_of_a_save_follows_it_to_the_new_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", "out")

    _, result = auto(tmp_path, "--crash", 3, "--style", "copies_best")

    assert [torch.load(tmp_path / run / "best.pt")["epoch"] for run in ("out", result["output"])] == [2, 3]
