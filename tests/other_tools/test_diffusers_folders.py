"""diffusers writes the folders, and loads what each command makes of them."""

import os
import shutil

import accelerate
import diffusers
import pytest
import torch

import ckpttools
from ckpttools import CkptError, UsageError, average, convert, diff, doctor, inspect, repair, resize_embeddings
from ckpttools.layouts import model_files_to_fetch
from tests.lora.runs import edit_tensors, read_json
from tests.other_tools.pipelines import WORDS, assert_loads_as, load_pipeline, sdxl, unet, wan, weights_of
from tests.support import assert_same_tensors, fingerprint, load_weights, opened
from tools import generate_diffusers_fp32

WEIGHTS = "diffusion_pytorch_model.safetensors"
SAVES = {
    "plain": {},
    "sharded": {"max_shard_size": "60KB"},
    "torch": {"safe_serialization": False},
    "variant": {"variant": "fp16"},
    "sharded-variant": {"variant": "fp16", "max_shard_size": "60KB"},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, pipeline = tmp_path_factory.mktemp("pipelines"), sdxl()
    for name, options in SAVES.items():
        pipeline.save_pretrained(root / name, **options)
    return root, weights_of(pipeline)


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name: shutil.copytree(saved[0] / name, tmp_path / name)


def errors(path):
    return [finding for finding in doctor(path).findings if finding.severity == "error"]


@pytest.mark.parametrize("save", SAVES)
def test_a_pipeline_is_read_whole(saved, save):
    folder, want = saved[0] / save, saved[1]
    assert_same_tensors(ckpttools.load(folder), want)
    found = inspect(folder)
    assert (found.kind, {tensor.name for tensor in found.tensors}) == ("pipeline", set(want))
    assert all((folder / name).stat().st_size == size for name, size in found.files.items())
    assert doctor(folder).findings == []
    same = diff(folder, saved[0] / "plain")
    assert (same.same, same.compared) == (True, len(want))


@pytest.mark.parametrize(
    ("save", "options"),
    [("sharded-variant", {}), ("torch", {"max_shard_size": "40KB"}), ("plain", {"file_format": "torch"})],
)
def test_a_converted_pipeline_loads_and_keeps_its_other_files(saved, tmp_path, save, options):
    result = convert(saved[0] / save, tmp_path / "out", dtype="bf16", **options)

    assert not result.warnings
    assert_loads_as(tmp_path / "out", {name: tensor.bfloat16().float() for name, tensor in saved[1].items()})
    before, after = fingerprint(saved[0] / save), fingerprint(tmp_path / "out")
    kept = [name for name in before if name.startswith(("token", "sched", "model_index", "unet/config", "vae/config"))]
    assert [after.get(name) for name in kept] == [before[name] for name in kept]
    assert doctor(tmp_path / "out").findings == []


@pytest.mark.parametrize("save", SAVES)
def test_one_component_is_written_under_the_name_that_diffusers_loads(saved, tmp_path, save):
    convert(saved[0] / save / "unet", tmp_path / "out", dtype="fp16")

    got = diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "out").state_dict()
    assert_same_tensors(got, {k[5:]: t.half().float() for k, t in saved[1].items() if k.startswith("unet.")})
    assert read_json(tmp_path / "out/config.json") == read_json(saved[0] / save / "unet/config.json")


def test_what_diffusers_keeps_in_fp32_is_not_rounded(tmp_path):
    wan().save_pretrained(tmp_path / "wan")

    convert(tmp_path / "wan", tmp_path / "out", dtype="bf16")

    want = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "wan", dtype=torch.bfloat16).state_dict()
    assert {tensor.dtype for tensor in want.values()} == {torch.float32, torch.bfloat16}
    assert_same_tensors(load_weights(tmp_path / "out"), want)
    assert read_json(generate_diffusers_fp32.TABLE) == generate_diffusers_fp32.kept_modules()


def test_a_variant_beside_the_plain_weights_is_named_and_two_variants_are_refused(saved, copy, tmp_path):
    folder = copy("variant")
    shutil.copy(folder / "unet/diffusion_pytorch_model.fp16.safetensors", folder / "unet" / WEIGHTS)
    result = convert(folder, tmp_path / "out")
    assert any("Not copied" in note and "unet/diffusion_pytorch_model.fp16" in note for note in result.notes)

    (folder / "unet" / WEIGHTS).rename(folder / "unet/diffusion_pytorch_model.ema.safetensors")
    with pytest.raises(CkptError, match=r"\.ema\.safetensors"):
        convert(folder, tmp_path / "other")


def test_older_weights_in_the_output_are_replaced_only_on_request(saved, copy):
    output = copy("sharded")
    with pytest.raises(CkptError, match="already"):
        convert(saved[0] / "plain", output)
    convert(saved[0] / "plain", output, overwrite=True)
    assert sorted(os.listdir(output / "unet")) == ["config.json", WEIGHTS]


def test_a_pipeline_is_never_written_over_itself(copy):
    before = fingerprint(folder := copy("plain"))
    for output in (folder, folder / "unet"):
        with pytest.raises(CkptError):
            convert(folder, output, dtype="fp16", overwrite=True)
    assert fingerprint(folder) == before


DAMAGE = {
    "shard": ("sharded-variant", lambda folder: min(folder.glob("unet/*-of-*")).unlink()),
    "cut": ("plain", lambda folder: os.truncate(folder / "vae" / WEIGHTS, 9000)),
    "weights": ("plain", lambda folder: (folder / "vae" / WEIGHTS).unlink()),
    "folder": ("plain", lambda folder: shutil.rmtree(folder / "tokenizer_2")),
    "list": ("plain", lambda folder: os.truncate(folder / "model_index.json", 30)),
    "nan": ("plain", lambda f: edit_tensors(f / "vae" / WEIGHTS, lambda all: {k: t / 0 * 0 for k, t in all.items()})),
    "hollow": ("plain", lambda f: edit_tensors(f / "unet" / WEIGHTS, lambda all: dict.fromkeys(all, torch.empty(0)))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_part_is_found_and_never_converted_in_silence(copy, tmp_path, damage):
    save, harm = DAMAGE[damage]
    harm(folder := copy(save))

    assert errors(folder)
    if damage in ("weights", "folder"):
        assert convert(folder, tmp_path / "out").warnings
    else:
        with pytest.raises(CkptError):
            convert(folder, tmp_path / "out")


def test_repair_rebuilds_the_index_of_a_part(saved, copy, tmp_path):
    next((folder := copy("sharded-variant")).glob("unet/*index*")).unlink()
    assert [error.code for error in errors(folder)] == ["bad_index"]

    repair(folder, tmp_path / "out")

    assert_loads_as(tmp_path / "out", saved[1], variant="fp16")


def test_what_repair_loses_of_a_part_stays_on_record(copy, tmp_path):
    file = (folder := copy("plain")) / "vae" / WEIGHTS
    os.truncate(file, file.stat().st_size - 2)

    repair(folder, tmp_path / "out")
    convert(tmp_path / "out", tmp_path / "again")

    assert errors(tmp_path / "out")
    assert errors(tmp_path / "again")


def test_pipelines_are_averaged_and_compared_part_by_part(saved, tmp_path):
    (other := sdxl(seed=1)).save_pretrained(tmp_path / "other")

    average([saved[0] / "sharded", tmp_path / "other"], tmp_path / "out")

    assert_loads_as(tmp_path / "out", {name: (saved[1][name] + t) / 2 for name, t in weights_of(other).items()})
    assert {entry.name for entry in diff(saved[0] / "plain", tmp_path / "other").different} == set(saved[1])
    with pytest.raises(CkptError):
        average([saved[0] / "plain", tmp_path / "other/unet"], tmp_path / "mixed")


def test_added_tokens_reach_each_text_encoder_and_its_tokenizer(saved, tmp_path):
    resize_embeddings(saved[0] / "plain", tmp_path / "out", add_tokens=["<toy>"])

    pipeline = load_pipeline(tmp_path / "out")
    assert pipeline.tokenizer.encode("<toy>")[1] == pipeline.tokenizer_2.encode("<toy>")[1] == len(WORDS)
    got = weights_of(pipeline)
    tables = [name for name in got if "token_embedding" in name]
    assert [len(got[name]) for name in tables] == [len(WORDS) + 1] * 2
    assert_same_tensors(got | {name: got[name][:-1] for name in tables}, saved[1])
    with pytest.raises(UsageError, match="a vocabulary for each"):
        resize_embeddings(saved[0] / "plain", tmp_path / "other", vocab_size=32)


def test_a_part_is_left_out_on_request(saved, tmp_path):
    convert(saved[0] / "plain", tmp_path / "out", exclude_files=["vae"])
    average([saved[0] / "plain", saved[0] / "torch"], tmp_path / "mean", exclude_files=["vae"])

    assert set(os.listdir(saved[0] / "plain")) - set(os.listdir(tmp_path / "out")) == {"vae"}
    assert fingerprint(tmp_path / "mean").keys() == fingerprint(tmp_path / "out").keys()


def test_a_checkpoint_whose_hook_saved_the_model_in_a_subfolder_is_judged_by_it(tmp_path):
    def save_as_the_training_scripts_do(models, weights, folder):
        models[0].save_pretrained(f"{folder}/unet")
        weights.clear()

    accelerator, model = accelerate.Accelerator(cpu=True), unet()
    accelerator.prepare(model, optimizer := torch.optim.Adam(model.conv_in.parameters()))
    model.conv_in.weight.sum().backward()
    optimizer.step()
    accelerator.register_save_state_pre_hook(save_as_the_training_scripts_do)
    for step in (1, 2, 3):
        accelerator.save_state(tmp_path / f"checkpoint-{step}")
    os.truncate(tmp_path / "checkpoint-2/unet" / WEIGHTS, 50_000)
    (tmp_path / "checkpoint-3/unet" / WEIGHTS).unlink()

    assert [save.status for save in doctor(tmp_path).checkpoints] == ["good", "bad", "bad"]
    with pytest.raises(CkptError, match="Name one of its entries: unet"):
        convert(tmp_path / "checkpoint-1", tmp_path / "out")


def test_one_copy_of_each_part_is_fetched_from_a_repository(saved):
    folder = saved[0] / "sharded"
    wanted = list(fingerprint(folder))
    others = ["sd_xl.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "vae/diffusion_pytorch_model.bin"]

    assert sorted(model_files_to_fetch(wanted + others, opened(folder).file)) == sorted(wanted)
