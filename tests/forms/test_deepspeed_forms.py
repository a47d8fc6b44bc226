"""DeepSpeed's universal checkpoints, and stage 3 with the optimizer on NVMe."""

import shutil

import pytest
import torch

import ckpttools
from ckpttools import CkptError
from tests.forms.support import UNIVERSAL_TAG as TAG
from tests.forms.support import cut, errors, truth_of, with_status
from tests.support import assert_same_tensors, flip_bit, load_weights, offset_of


@pytest.fixture
def universal(case):
    return lambda name: case(name) / "universal"


@pytest.mark.parametrize("name", ["z2-fp16", "z3-bf16"])
@pytest.mark.parametrize("inner", [".", TAG])
def test_a_universal_checkpoint_gives_the_master_weights(universal, rank_files, tmp_path, name, inner):
    ckpttools.zero_to_fp32(folder := universal(name) / inner, tmp_path / "out.pt")

    assert_same_tensors(load_weights(tmp_path / "out.pt"), truth_of(rank_files / name))
    assert not errors(folder)


def test_latest_wins_until_its_tag_is_gone(universal, rank_files):
    folder = shutil.copytree(rank_files / "z2-fp16" / "checkpoint", universal("z2-fp16"), dirs_exist_ok=True)
    assert ckpttools.inspect(folder).path.name == "global_step3"

    shutil.rmtree(folder / "global_step3")

    assert ckpttools.inspect(folder).path.name == TAG
    assert ckpttools.doctor(folder).healthy


@pytest.mark.parametrize("file", ["fp32.pt", "exp_avg.pt"])
def test_doctor_finds_a_lost_file_of_a_parameter(universal, file):
    ((folder := universal("z3-bf16")) / TAG / "zero" / "up.weight" / file).unlink()

    assert errors(folder) == {("missing_file", file)}


def test_a_parameter_of_another_step_is_refused(universal, tmp_path):
    folder = universal("z2-fp16")
    torch.save({"param": torch.ones(17, 11)}, folder / TAG / "zero" / "up.weight" / "fp32.pt")

    with pytest.raises(CkptError, match="different saves"):
        ckpttools.convert(folder, tmp_path / "out")


@pytest.mark.parametrize(("name", "status"), [("z2-fp16", "reduced_precision"), ("z3-bf16", "lost")])
def test_repair_takes_a_parameter_from_the_module_below_stage_3(universal, rank_files, tmp_path, name, status):
    truth, victim = truth_of(rank_files / name), (folder := universal(name)) / TAG / "zero" / "up.weight" / "fp32.pt"
    flip_bit(victim, offset_of(victim, truth["up.weight"]))

    result = ckpttools.repair(folder, tmp_path / "mended")

    assert with_status(result, status) == {"up.weight"}
    assert result.complete == (status != "lost")
    assert [path.name for path in (tmp_path / "mended").glob("latest*")] == ["latest_universal"]
    if result.complete:
        ckpttools.convert(tmp_path / "mended", tmp_path / "out.pt")
        rounded = {"up.weight": truth["up.weight"].half().float()}
        assert_same_tensors(load_weights(tmp_path / "out.pt"), truth | rounded)


def swap_file(case, prefix=""):
    return next(case.glob(f"checkpoint/*/offloaded_tensors/rank02/{prefix}[0-9]*.swp"))


def test_master_weights_on_nvme_are_joined_with_those_in_memory(rank_files, tmp_path):
    case = rank_files / "nvme"

    ckpttools.zero_to_fp32(case / "checkpoint", tmp_path / "out.pt")

    assert len(list(swap_file(case).parent.glob("[0-9]*"))) == 1
    assert_same_tensors(load_weights(tmp_path / "out.pt"), truth_of(case))
    assert ckpttools.repair(case / "checkpoint", tmp_path / "copy").complete
    assert not errors(tmp_path / "copy")


@pytest.mark.parametrize("prefix", ["", "exp_avg-"])
@pytest.mark.parametrize(("fate", "code"), [("gone", "missing_rank"), ("cut", "truncated")])
def test_doctor_finds_a_lost_or_short_swap_file(case, prefix, fate, code):
    victim = swap_file(folder := case("nvme"), prefix)
    victim.unlink() if fate == "gone" else cut(victim, 0.1)

    assert errors(folder / "checkpoint") == {(code, victim.name)}


def test_doctor_finds_nan_in_a_swap_file(case):
    victim = swap_file(folder := case("nvme"))
    victim.write_bytes(b"\xff" * victim.stat().st_size)

    assert errors(folder / "checkpoint") == {("non_finite", "offloaded_tensors")}
