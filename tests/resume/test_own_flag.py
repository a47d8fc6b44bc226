"""Scripts that start from scratch unless their flag says otherwise, and what such a start must not reach."""

import shlex
from pathlib import Path

import pytest
import torch

from tests.resume.launching import PYTHON, launch, on_request, only_on_request, python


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
            pytest.param(("--style", "takes_a_folder"), [0, 0, 2], id="the flag takes a folder"),
            pytest.param(("--style", "runs_rm"), [0, 2], id="it would run rm"),
            pytest.param(("--style", "loads_by_itself"), [0, 2], id="the flag is for something else"),
        ),
    ],
)
def test_the_flag_is_set_for_the_first_training_alone(tmp_path, flags, began):
    status, result = auto(tmp_path, "--out_dir", "out", "--crash", 3, *flags, options=["--in-place"])

    assert (status, [attempt["step"] for attempt in result["attempts"]]) == (0, [None, 40])
    assert began_at(tmp_path) == began
    assert (tmp_path / "out/log.csv").read_text().split() == list("12345")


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


@only_on_request
def test_a_copy_of_a_save_follows_it_to_the_new_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", "out")
    launch("run", "--json", "--", *python("own_flag", "--crash", 3, "--style", "copies_best"), cwd=tmp_path)

    _, result = launch("resume", "--json", cwd=tmp_path)

    assert [torch.load(tmp_path / run / "best.pt")["epoch"] for run in ("out", result["output"])] == [2, 3]


@pytest.mark.parametrize("case", ["another script writes there", *on_request("an experiment inside", "an evaluation")])
def test_a_finished_run_does_not_take_over_other_commands(tmp_path, monkeypatch, case):
    monkeypatch.setenv("OUT", "out")
    _, first = auto(tmp_path, "--style", "wipes", "copies_best")
    journal = (tmp_path / "out/_ckpt/journal.json").read_bytes()

    if case == "an experiment inside":
        monkeypatch.setenv("OUT", "out/inside")
        assert auto(tmp_path, "--style", "wipes", "copies_best")[1]["output"] == first["output"] + "/inside"
    elif case == "an evaluation":
        assert auto(tmp_path, "--out_dir", "out", "--resume", "out/best.pt")[1]["error"]["code"] == "other_training"
    else:
        export = [PYTHON, "-c", "import torch; torch.save({}, 'out/best.pt'); torch.save({}, 'out/export.pt')"]
        assert launch("run", "--auto", "--json", "--", *export, cwd=tmp_path)[0] == 0
    assert (tmp_path / "out/_ckpt/journal.json").read_bytes() == journal


@pytest.mark.parametrize("style", ["clears", *on_request("copies_best")])
def test_a_loop_whose_folder_no_argument_names_stays_in_it(tmp_path, monkeypatch, style):
    monkeypatch.setenv("OUT", "out")

    status, result = auto(tmp_path, "--crash", 3, "--style", style)

    assert (status, result["output"]) == (0, str(tmp_path / "out"))
    assert [attempt["last_step"] for attempt in result["attempts"]] == [40, 100]
