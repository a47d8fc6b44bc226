"""Damage gives exit 1, the file's name and a way out, with no output and the source untouched."""

import math
import os
import shutil

import pytest
import torch

import ckpttools
from tests.support import assert_same_tensors, ckpt_json, fingerprint, flip_bit, load_weights, offset_of, rewrite

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "a" * 64 + "\nsize 1234\n"
STAGES = ["z2-fp16", "z3-bf16"]


def shard(folder, rank):
    return next(folder.glob(f"*/*rank_{rank}_mp_rank_00_optim_states.pt"))


def masters(tree):
    state = tree["optimizer_state_dict"]
    return state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"]


def refused(folder, *flags):
    before, neighbours = fingerprint(folder), sorted(folder.parent.iterdir())
    status, report = ckpt_json("zero-to-fp32", folder, folder.parent / "new" / "out", *flags)
    assert status == 1
    assert fingerprint(folder) == before
    assert sorted(folder.parent.iterdir()) == neighbours
    assert report["error"]["fix"]
    return report["error"]


def flip_a_weight(path):
    flip_bit(path, offset_of(path, masters(torch.load(path, weights_only=False))[0]) + 20)


def flip_an_exponent(path):
    flip_bit(path, offset_of(path, masters(torch.load(path, weights_only=False))[0]) + 23, bit=6)


DAMAGE = {
    "missing": (os.unlink, "missing_rank"),
    "truncated": (lambda path: os.truncate(path, path.stat().st_size // 2), "truncated"),
    "empty": (lambda path: os.truncate(path, 0), "empty"),
    "low-bit": (flip_a_weight, "crc_mismatch"),
    "high-bit": (flip_an_exponent, "crc_mismatch"),
    "pickle-bit": (lambda path: flip_bit(path, 200), "crc_mismatch"),
    "lfs": (lambda path: path.write_text(LFS_POINTER), "lfs_pointer"),
    "html": (lambda path: path.write_text("<!DOCTYPE html><html>Sign in</html>"), "error_page"),
    "zeros": (lambda path: path.write_bytes(bytes(path.stat().st_size)), "corrupt"),
    "other-rank": (lambda path: shutil.copy(shard(path.parent.parent, 0), path), "stale_shard"),
}


@pytest.mark.parametrize("case", STAGES)
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard_is_named(checkpoint, case, kind):
    folder, (inflict, code) = checkpoint(case), DAMAGE[kind]
    path = shard(folder, 1)
    inflict(path)

    error = refused(folder)

    assert error["code"] == code
    assert path.name in error["message"]


@pytest.mark.parametrize("case", STAGES)
@pytest.mark.parametrize("pattern", ["*rank_0_*optim*", "*rank_2_*optim*", "*0_mp_rank_00_model*"])
def test_a_file_from_an_earlier_save_is_named(trained, checkpoint, case, pattern):
    folder = checkpoint(case)
    pattern = "mp_rank_00_model*" if "model" in pattern and case == "z2-fp16" else pattern
    path = next(folder.glob(f"*/{pattern}"))
    shutil.copy(trained / case / "earlier" / "global_step2" / path.name, path)

    error = refused(folder)

    assert (error["code"], error["file"]) == ("stale_shard", str(path))


def test_a_shard_of_another_run_at_the_same_step_disagrees_with_the_module(checkpoint, tmp_path):
    folder = checkpoint("z2-fp16")
    rewrite(shard(folder, 1), lambda tree: masters(tree)[0].data.mul_(1.01))

    error = refused(folder)

    assert error["file"] == str(shard(folder, 1))
    assert "--trust-shards" in error["fix"]
    assert ckpt_json("zero-to-fp32", folder, tmp_path / "out", "--trust-shards")[0] == 0


def test_a_leftover_rank_of_a_larger_save_is_named(checkpoint):
    folder = checkpoint("z2-fp16")
    tree = torch.load(shard(folder, 2), weights_only=False)
    tree["optimizer_state_dict"]["partition_count"] = [4, 4]
    torch.save(tree, str(shard(folder, 2)).replace("rank_2_", "rank_3_"))

    assert shard(folder, 3).name in refused(folder)["fix"]


@pytest.mark.parametrize("case", STAGES)
def test_half_precision_is_never_passed_off_when_all_shards_are_gone(checkpoint, case):
    folder = checkpoint(case)
    for rank in range(3):
        shard(folder, rank).unlink()

    assert "lacks 3 of its 3 ranks" in refused(folder)["message"]


def test_a_missing_model_file_matters_when_it_holds_frozen_weights(checkpoint):
    folder = checkpoint("z3-bf16")
    path = next(folder.glob("*/zero_pp_rank_1_*model_states.pt"))
    path.unlink()

    assert refused(folder)["file"] == str(path)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_non_finite_weights_need_a_flag(checkpoint, tmp_path, value, dtype):
    folder = checkpoint("z3-bf16")
    rewrite(shard(folder, 1), lambda tree: masters(tree)[0].data[3:4].fill_(value))

    error = refused(folder, "--dtype", dtype)
    assert error["code"] == "non_finite"
    assert "embed.weight" in error["message"]
    assert error["file"] == str(shard(folder, 1))

    result = ckpttools.zero_to_fp32(folder, tmp_path / "out", dtype=dtype, allow_non_finite=True)
    assert "embed.weight" in result.warnings[0]
    assert (~load_weights(tmp_path / "out")["embed.weight"].isfinite()).sum() == 1


def test_overflow_in_a_cast_to_fp16_points_to_bf16(checkpoint):
    folder = checkpoint("z3-bf16")
    rewrite(shard(folder, 0), lambda tree: masters(tree)[0].data[:1].fill_(70_000))

    error = refused(folder, "--dtype", "fp16")

    assert error["code"] == "overflow"
    assert "--dtype bf16" in error["fix"]


def test_a_mask_buffer_may_hold_infinity(checkpoint, tmp_path):
    folder = checkpoint("z2-fp32")
    rewrite(next(folder.glob("*/*model_states.pt")), lambda tree: tree["module"]["table"][0].fill_(-math.inf))

    assert "table" in ckpttools.zero_to_fp32(folder, tmp_path / "out").warnings[0]


def test_damage_to_moments_does_not_cost_the_weights(trained, checkpoint, tmp_path):
    folder = checkpoint("z3-bf16")
    state = torch.load(shard(folder, 1), weights_only=False)["optimizer_state_dict"]["optimizer_state_dict"]["state"]
    flip_bit(shard(folder, 1), offset_of(shard(folder, 1), state[0]["exp_avg"]))

    ckpttools.zero_to_fp32(folder, tmp_path / "out")

    assert_same_tensors(load_weights(tmp_path / "out"), torch.load(trained / "z3-bf16/truth.pt")["weights"])
