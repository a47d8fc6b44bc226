"""A mended copy loads in the original loader, and says what it could not save."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import ckpttools
from tests.support import (
    SAMPLES,
    assert_same_tensors,
    ckpt_json,
    fingerprint,
    flip_bit,
    load_weights,
    offset_of,
    torchrun,
)
from tests.test_zero_damage import flip_a_weight, shard

TENSORS = {name: torch.randn(40, 30, generator=torch.Generator().manual_seed(ord(name))) for name in "abcd"}
SAVERS = {
    "zip.pt": torch.save,
    "legacy.pt": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "x.safetensors": save_file,
}


def statuses(result):
    return {tensor.name: tensor.status for tensor in result.tensors}


@pytest.mark.parametrize("name", SAVERS)
def test_the_whole_tensors_of_a_cut_file(tmp_path, name):
    SAVERS[name](TENSORS, path := tmp_path / name)
    offsets = {key: offset_of(path, tensor) for key, tensor in TENSORS.items()}
    kept = sorted(offsets, key=offsets.get)[:2]
    os.truncate(path, sorted(offsets.values())[2] + 100)

    status, report = ckpt_json("repair", path, "--output", tmp_path / f"mended-{name}")

    assert status == 1
    assert {t["name"] for t in report["tensors"] if t["status"] == "lost"} == TENSORS.keys() - kept
    assert_same_tensors(load_weights(tmp_path / f"mended-{name}"), {key: TENSORS[key] for key in kept})


@pytest.mark.parametrize(
    ("name", "inflict"),
    [
        ("zip.pt", lambda data: data[: data.rindex(b"PK\x01\x02")]),
        ("zip.pt", lambda data: data[:-300] + bytes(300)),
        ("zip.pt", lambda data: data + b"x" * 200_000),
        ("x.safetensors", lambda data: data + b"\n"),
    ],
)
def test_damage_that_loses_nothing(tmp_path, name, inflict):
    SAVERS[name](TENSORS, path := tmp_path / name)
    path.write_bytes(inflict(path.read_bytes()))
    with pytest.raises(Exception, match=r"central directory|Invalid argument|not fully covered"):
        load_weights(path)

    result = ckpttools.repair(path, tmp_path / f"mended-{name}")

    assert result.complete
    assert_same_tensors(load_weights(result.output), TENSORS)


def test_the_walk_goes_on_past_a_zeroed_stretch(tmp_path):
    torch.save(TENSORS | {"note": "kept"}, path := tmp_path / "x.pt")
    data, start = bytearray(path.read_bytes()), offset_of(path, TENSORS["b"])
    data[start - 2000 : start + 2000] = bytes(4000)
    path.write_bytes(data[:-50])

    result = ckpttools.repair(path, tmp_path / "mended.pt")

    assert statuses(result) == {"a": "lost", "b": "lost", "c": "exact", "d": "exact"}
    mended = torch.load(result.output)
    assert mended.pop("note") == "kept"
    assert_same_tensors(mended, {key: TENSORS[key] for key in "cd"})


def test_views_at_the_start_of_a_cut_storage(tmp_path):
    flat = torch.arange(3000.0)
    torch.save({"early": flat[:1000].view(20, 50).t(), "late": flat[1000:]}, path := tmp_path / "x.pt")
    os.truncate(path, offset_of(path, flat) + 6000)

    result = ckpttools.repair(path, tmp_path / "mended.pt")

    assert "checksum" in result.tensors[0].detail
    assert_same_tensors(torch.load(result.output), {"early": flat[:1000].view(20, 50).t()})


def test_an_optimizer_loads_what_is_left_of_its_state(tmp_path):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(8)).square().sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), path := tmp_path / "optimizer.pt")
    flip_bit(path, offset_of(path, optimizer.state[model.weight]["exp_avg"]))

    optimizer.load_state_dict(torch.load(ckpttools.repair(path, tmp_path / "mended.pt").output))
    optimizer.step()

    assert [optimizer.state[parameter]["step"] for parameter in model.parameters()] == [1, 2]


def test_nothing_is_written_when_nothing_can_be_saved(tmp_path):
    torch.save(TENSORS, path := tmp_path / "x.pt")
    os.truncate(path, 150)

    with pytest.raises(ckpttools.DamagedError):
        ckpttools.repair(path, tmp_path / "mended.pt")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("inside", ["", "global_step20", "new"])
def test_the_copy_never_goes_over_or_into_the_source(sample, inside):
    folder = sample("trainer-zero2")

    with pytest.raises(ckpttools.OutputError):
        ckpttools.repair(folder, folder / inside)


def test_a_sound_checkpoint_is_copied_byte_for_byte(tmp_path):
    result = ckpttools.repair(SAMPLES / "trainer-zero2", tmp_path / "out")

    assert (result.complete, result.actions) == (True, [])
    assert fingerprint(tmp_path / "out") == fingerprint(SAMPLES / "trainer-zero2")


@pytest.mark.parametrize(
    "inflict",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 9000),
        lambda path: save_file({}, path),
        lambda path: save_file({name: t.new_empty(0) for name, t in load_file(path).items()}, path),
    ],
    ids=["empty", "cut", "no-tensors", "placeholders"],
)
def test_weights_are_refilled_from_the_shards_beside_them(sample, tmp_path, inflict):
    folder = sample("trainer-zero2")
    inflict(folder / "model.safetensors")

    result = ckpttools.repair(folder, tmp_path / "out")

    assert result.complete
    mended, original = (AutoModelForCausalLM.from_pretrained(path) for path in (result.output, SAMPLES / folder.name))
    assert_same_tensors(mended.state_dict(), original.state_dict())


def test_the_damaged_sample_is_refilled_from_the_module_since_its_masters_are_damaged_too(tmp_path):
    result = ckpttools.repair(SAMPLES / "damaged", tmp_path / "out")

    assert result.complete
    assert "reduced_precision" in {tensor.status for tensor in result.tensors}
    assert_same_tensors(load_weights(result.output), load_weights(SAMPLES / "trainer-zero2"))
    assert ckpttools.doctor(result.output).healthy


def test_a_damaged_module_is_refilled_from_the_master_weights(sample, tmp_path):
    folder = sample("trainer-zero2")
    path = folder / "global_step20/mp_rank_00_model_states.pt"
    module = torch.load(path, weights_only=False)["module"]
    flip_bit(path, offset_of(path, module["lm_head.weight"]))

    assert ckpttools.repair(folder, tmp_path / "out").complete

    assert_same_tensors(torch.load(tmp_path / "out" / path.relative_to(folder), weights_only=False)["module"], module)


@pytest.mark.parametrize("inflict", [os.unlink, flip_a_weight])
def test_a_lost_stage3_rank_is_not_passed_off_as_mended(sample, tmp_path, inflict):
    folder = sample("trainer-zero3")
    inflict(shard(folder, 1))

    assert ckpt_json("repair", folder, "--output", tmp_path / "out")[0] == 1


def test_deepspeed_resumes_with_a_lost_rank_taken_from_the_module(trained, checkpoint, tmp_path):
    def make_stale(path):
        shutil.copy(trained / path.parent.parent.name / "earlier/global_step2" / path.name, path)

    harms = {
        "z1-bf16": os.unlink,
        "z1-bf16-optimizer": os.unlink,
        "z2-fp16": flip_a_weight,
        "z2-fp32-round-robin": make_stale,
        "z2-bf16-aligned": lambda path: os.truncate(path, 100),
    }
    results = {}
    for case, inflict in harms.items():
        inflict(shard(folder := checkpoint(case), 2))
        with pytest.raises(ckpttools.CkptError, match="ckpt repair"):
            ckpttools.zero_to_fp32(folder, tmp_path / "never")
        results[case] = ckpttools.repair(folder, tmp_path / "mended" / case)

    torchrun(3, "tests.training.data_parallel", "resume-weights", tmp_path / "mended")

    for case, result in results.items():
        after, before = torch.load(tmp_path / "mended" / f"{case}.pt"), torch.load(trained / case / "truth.pt")
        reduced = {tensor.name for tensor in result.tensors if tensor.status == "reduced_precision"}
        half = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[case.split("-")[1]]
        for name, wanted in before["weights"].items():
            dtype = half if name in reduced else wanted.dtype
            assert torch.equal(after["weights"][name].to(dtype), wanted.to(dtype))
        assert bool(reduced) == (half != torch.float32)
        assert result.complete == (case == "z2-fp16")
        assert after["next_losses"][0] == before["next_losses"][0]
        assert after["next_losses"] == pytest.approx(before["next_losses"], rel=0.1)


def test_fp32_weights_are_refilled_in_fp32(sample, tmp_path):
    folder = sample("trainer-zero3")
    wanted = load_weights(ckpttools.zero_to_fp32(folder, tmp_path / "whole").output)
    ckpttools.zero_to_fp32(folder, folder)
    os.truncate(folder / "model.safetensors", 9000)

    assert ckpttools.repair(folder, tmp_path / "out").complete
    assert_same_tensors(load_weights(tmp_path / "out"), wanted)


@pytest.mark.parametrize(
    "inflict",
    [
        lambda folder: os.truncate(folder / "config.json", 50),
        lambda folder: next(folder.glob("*/zero_pp_rank_1_*model_states.pt")).unlink(),
        lambda folder: os.truncate(shutil.copy(shard(folder, 0), folder / "ema.pt"), 9000),
    ],
    ids=["config", "model-file", "other-torch-file"],
)
def test_what_cannot_be_mended_is_not_called_complete(sample, tmp_path, inflict):
    inflict(folder := sample("trainer-zero3"))

    assert not ckpttools.repair(folder, tmp_path / "out").complete


def test_a_hole_in_what_is_left_of_a_cut_storage(tmp_path):
    flat = torch.randn(40_000)
    torch.save({"a": flat[:10_000], "b": flat[10_000:20_000], "c": flat[20_000:]}, path := tmp_path / "x.pt")
    path.write_bytes(path.read_bytes()[:8192] + bytes(8192) + path.read_bytes()[16384:100_000])

    assert statuses(ckpttools.repair(path, tmp_path / "mended.pt")) == {"a": "lost", "b": "exact", "c": "lost"}
