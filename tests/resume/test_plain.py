"""Loops in plain torch that overwrite one file."""

import os
from pathlib import Path

import pytest
import torch

import ckpttools
from tests.resume.launching import (
    OldRun,
    assert_carries_on,
    assert_rescued,
    launch,
    on_request,
    python,
    steps,
    torchrun,
)
from tests.support import fingerprint

HEALTHY = ("--precision", "bf16", "--growth", 0, "--stop", 30)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    script = python("torch", *HEALTHY, "--style", "killed", "--output_dir", "old")
    status, _ = launch("run", "--json", "--", *script, cwd=folder)
    assert status == 3
    return OldRun(folder / "old")


def test_doctor_sees_the_save_that_was_overwritten(old):
    saves = ckpttools.doctor(old.path).checkpoints

    assert [(save.step, save.framework, save.status) for save in saves[-2:]] == [(n, "plain", "good") for n in (20, 30)]
    assert saves[-1].path == old.path / "ckpt.pt"
    assert torch.load(saves[-2].path)["iter_num"] == 20


def test_a_kept_save_is_handed_back_with_the_new_rate_and_precision(old, tmp_path):
    options = ["--step", 20, "--fp32", "--lr-scale", 0.5]

    new = old.resume(tmp_path / "new", options, python("torch", *HEALTHY, "--resume", 1))

    assert_carries_on(new, old, 20, rate=0.5, dtype="float32")
    assert torch.load(tmp_path / "new/ckpt.pt")["iter_num"] == 30


def test_an_optimizer_that_comes_back_without_its_moments_is_named(old, tmp_path):
    script = python("torch", *HEALTHY, "--resume", 1, "--style", "loses_moments")

    status, result = old.try_resume(tmp_path / "new", ["--step", 20], script)

    assert status == 0
    assert sum("AdamW had no state after step 20" in warning for warning in result["warnings"]) == 1


@pytest.mark.parametrize(
    ("flags", "code"), [((), "not_resumed"), (("--resume", 1, "--style", "own_half"), "precision_not_applied")]
)
def test_a_script_that_cannot_do_as_asked_is_stopped_before_its_first_update(old, tmp_path, flags, code):
    status, result = old.try_resume(tmp_path / "new", ["--step", 20, "--fp32"], python("torch", *HEALTHY, *flags))

    assert (status, result["error"]["code"]) == (1, code)
    assert not (tmp_path / "new/steps.jsonl").exists()


def test_auto_rescues_in_place_a_loop_that_renames_over_its_last_save(tmp_path):
    script = python("torch", "--resume", 1, "--style", "rename", "--output_dir", "out")

    status, result = launch("run", "--auto", "--in-place", "--json", "--", *script, cwd=tmp_path)

    assert (status, result["outcome"]) == (0, "finished")
    assert len(result["attempts"]) > 1
    assert_rescued(steps(tmp_path / "out"))
    assert torch.load(tmp_path / "out/ckpt.pt")["iter_num"] == 80
    assert not (tmp_path / "out/_ckpt/kept-v1").exists()


def test_a_loop_with_two_optimizers_is_left_alone(tmp_path):
    script = python("torch", *HEALTHY, "--style", "two_optimizers", "--output_dir", "out")

    status, result = launch("run", "--auto", "--json", "--", *script, cwd=tmp_path)

    assert (status, len(result["attempts"])) == (0, 1)
    assert "several optimizers" in " ".join(result["warnings"])
    assert not (tmp_path / "out/_ckpt/kept-v1").exists()


def test_numbered_files_are_saves_and_one_that_was_cut_short_is_bad(tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in (1, 2, 3):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        torch.save({"net": model.state_dict(), "adam": optimizer.state_dict()}, tmp_path / f"epoch{epoch}.pth")
    torch.save(model.state_dict(), tmp_path / "final.pth")
    os.truncate(tmp_path / "epoch3.pth", 500)

    saves = ckpttools.doctor(tmp_path).checkpoints

    assert [(save.step, save.status) for save in saves] == [(1, "good"), (2, "good"), (3, "bad")]


@pytest.fixture(scope="module")
def rescued(tmp_path_factory):
    """The folder in which `--auto` carried a loop of several files over its crash."""
    folder = tmp_path_factory.mktemp("several")
    status, result = launch("run", "--auto", "--json", "--", *python("several_files", "--out", "out"), cwd=folder)
    assert (status, [attempt["outcome"] for attempt in result["attempts"]]) == (0, ["crashed", "finished"])
    return folder


def test_the_files_beside_a_save_come_along_and_only_the_run_that_died_has_kept_saves(rescued):
    before, after = (torch.load(rescued / f"at-89-from-{start}.pt") for start in (0, 80))

    assert torch.equal(before["weight"], after["weight"])
    assert (rescued / "out-resume-1/model.pt").read_bytes() != (rescued / "out/model.pt").read_bytes()
    assert [path.parts[-3] for path in rescued.glob("*/_ckpt/kept-v1")] == ["out"]


@pytest.mark.parametrize(
    ("step", "flags", "code"), [(60, (), "not_resumable"), (80, ("--forget-weights",), "not_resumed")]
)
def test_an_optimizer_never_goes_on_without_the_weights_of_its_step(rescued, tmp_path, step, flags, code):
    files, script = fingerprint(rescued / "out"), python("several_files", "--out", rescued / "out", *flags)
    options = ("--json", "--step", step, "--output", tmp_path / "new")

    status, result = launch("resume", rescued / "out", *options, "--", *script, cwd=tmp_path)

    assert (status, result["error"]["code"]) == (1, code)
    assert "weights" in result["error"]["message"]
    assert fingerprint(rescued / "out") == files
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("options", "flags", "step"),
    [
        pytest.param((), ("--crash", 110, "--best", 2), 100, id="an older best copy"),
        pytest.param(("--in-place",), ("--nan", 79, "--link"), 60, id="a link to a ruined save"),
        pytest.param((), ("--kill", 4), 60, id="a kill between the files"),
        *on_request(
            pytest.param(("--in-place",), ("--crash", 110, "--best", 5), 100, id="a best copy of the same step"),
            pytest.param((), ("--nan", 79), 60, id="a rollback"),
            pytest.param(("--in-place",), ("--nan", 79), 60, id="a rollback in place"),
            pytest.param((), ("--crash", 110, "--link"), 100, id="a link"),
            pytest.param(("--in-place",), ("--cut", 4), 60, id="a kill within a file"),
        ),
    ],
)
def test_a_loop_that_saves_only_its_epoch_goes_on_with_the_files_of_the_right_step(tmp_path, options, flags, step):
    script = python("epochs", "--out", "out", *flags)

    status, result = launch("run", "--auto", "--json", *options, "--", *script, cwd=tmp_path)

    assert (status, [attempt["step"] for attempt in result["attempts"]]) == (0, [None, step])
    assert result["attempts"][-1]["detail"] == "finished at step 120"
    assert ckpttools.doctor(result["output"]).last_good.step == 120
    assert torch.load(Path(result["output"], "ema_0.9.pt"))["weight"].isfinite().all()


def test_a_best_copy_that_a_rollback_withholds_is_named(tmp_path):
    script = python("epochs", "--out", "out", "--nan", 79, "--best", 4)

    _, result = launch("run", "--auto", "--json", "--", *script, cwd=tmp_path)

    assert ["will not find model_best.pt:" in warning for warning in result["warnings"]].count(True) == 1


@pytest.mark.parametrize("name", ["meanrank", "mean_rank"])
def test_a_rank_that_is_a_metric_is_no_missing_file(tmp_path, name):
    model = torch.nn.Linear(4, 4)
    state = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters(), 0.1).state_dict()}
    for step, rank in ((10, 414), (20, 137)):
        torch.save({**state, "step": step}, tmp_path / f"step{step}_{name}{rank}.pt")

    _, plan = launch("resume", tmp_path, "--dry-run", "--json", "--", "true", cwd=tmp_path)

    assert plan["attempts"][0]["step"] == 20


def test_saves_that_no_hook_has_counted_are_ordered_by_their_epoch(tmp_path):
    model = torch.nn.Linear(4, 4)
    state = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters(), 0.1).state_dict()}
    for name, epoch in (("checkpoint", 7), ("model_best", 2)):
        torch.save({**state, "epoch": epoch}, tmp_path / f"{name}.pth.tar")

    assert ckpttools.doctor(tmp_path).last_good.path.name == "checkpoint.pth.tar"


def test_a_rollback_in_place_names_weights_that_cannot_go_back_and_leaves_another_models_save(tmp_path):
    script, out = python("torch", *HEALTHY, "--resume", 1, "--style", "killed", "--output_dir", "out"), tmp_path / "out"
    out.mkdir()
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 99}, out / "resnet.pt")
    launch("run", "--auto", "--max-attempts", 1, "--json", "--", *script, cwd=tmp_path)
    torch.save(model.state_dict(), out / "swa.pt")

    _, result = launch("resume", "out", "--in-place", "--step", 20, "--json", cwd=tmp_path)

    assert any("will not find swa.pt" in warning for warning in result["warnings"])
    assert sorted(path.name for path in out.glob("*.pt")) == ["ckpt.pt", "resnet.pt"]
    assert len(list(out.glob("_ckpt/attempt-*/swa.pt"))) == 1


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        pytest.param((), ("--whole", "--kill", 80), id="a kill between the ranks' saves"),
        *on_request(
            pytest.param(("--in-place",), ("--nan", 79), id="random states in place"),
            pytest.param((), ("--nan", 79), id="random states"),
            pytest.param((), ("--kill", 80), id="a kill before a random state"),
            pytest.param((), ("--whole", "--nan", 79), id="whole states"),
            pytest.param(("--in-place",), ("--whole", "--nan", 79), id="whole states in place"),
            pytest.param(("--in-place",), ("--whole", "--kill", 80), id="a kill in place"),
        ),
    ],
)
def test_each_rank_gets_its_own_file_of_the_chosen_step(tmp_path, options, flags):
    script = torchrun(2, "rank_files", "--out", "out", *flags)

    status, result = launch("run", "--auto", "--json", *options, "--", *script, cwd=tmp_path)

    assert (status, [attempt["step"] for attempt in result["attempts"]]) == (0, [None, 60])
    assert result["warnings"] == []
