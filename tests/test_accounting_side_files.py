"""What lies beside the weights, or in their header, reaches the output unless it is private to the training."""

import os
import resource

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpttools
from ckpttools.layouts import model_files_to_fetch
from tests.accounting import found, remarks, warned, write_files
from tests.lora.runs import build, edit_json, fine_tune, load, lora, save_base
from tests.support import assert_same_tensors, ckpt_json, fingerprint, load_weights, opened

CARRIED = {
    "modules.json": [{"idx": 0, "path": ""}, {"idx": 1, "path": "1_Pooling"}],
    "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    "config_sentence_transformers.json": {"prompts": {"passage": "passage: "}},
    "LICENSE": b"Use it kindly.\n",
    "label map.csv": b"0,spam\n1,ham\n",
    "assets/voices/é.wav": bytes(range(256)),
    "helpers/__init__.py": b"",
}
PRIVATE = {
    "trainer_state.json": {"log_history": []},
    "train.log": b"step 1\n",
    "events.out.tfevents.1700000000.node7": b"\x18",
    ".env": b"API_KEY=not-for-publishing\n",
    ".git/config": b"[core]\n",
    "assets/.DS_Store": b"\0",
    "wandb/run-1/files/config.yaml": b"user: someone\n",
    "mlruns/0/meta.yaml": b"name: default\n",
    "runs/Jan01/notes.txt": b"try a lower rate\n",
    "_ckpt/run.json": {"command": ["train"]},
}


@pytest.fixture
def model(tmp_path):
    return save_base(build(), tmp_path / "model")


@pytest.fixture(params=["convert", "resize-embeddings", "zero-to-fp32", "merge-lora base", "merge-lora adapter"])
def job(request, tmp_path, sample):
    """An input folder, and a function that writes a model from it."""
    out = tmp_path / "out"
    if request.param == "zero-to-fp32":
        folder = sample("trainer-zero3")
        return folder, lambda: ckpttools.zero_to_fp32(folder, out)
    if request.param.startswith("merge-lora"):
        run = fine_tune(tmp_path, lora())
        return getattr(run, request.param.split()[1]), run.merge
    model = request.getfixturevalue("model")
    if request.param == "convert":
        return model, lambda: ckpttools.convert(model, out, dtype="bf16")
    return model, lambda: ckpttools.resize_embeddings(model, out, add_tokens=["<new>"])


def test_files_of_any_name_and_depth_are_carried(job):
    folder, write = job
    write_files(folder, CARRIED)

    written, given = fingerprint(write().output), fingerprint(folder)

    assert {name: written.get(name) for name in CARRIED} == {name: given[name] for name in CARRIED}


def test_training_state_logs_and_secrets_stay_behind_and_are_named(job):
    folder, write = job
    write_files(folder, {name: content for name, content in PRIVATE.items() if not (folder / name).exists()})
    torch.save(torch.optim.SGD([torch.ones(1)]).state_dict(), folder / "optimizer.pt")

    result = write()

    assert set(fingerprint(result.output)) & {*PRIVATE, "optimizer.pt"} == set()
    assert [name for name in ("optimizer.pt", "train.log", "wandb") if name not in remarks(result)] == []


@pytest.mark.parametrize("name", ["ema.safetensors", "pytorch_model.bin", "best.model", "onnx/model.onnx"])
def test_other_weights_stay_behind_and_are_named(model, tmp_path, name):
    other = build(seed=1).state_dict()
    (model / name).parent.mkdir(exist_ok=True)
    (save_file if name.endswith(".safetensors") else torch.save)(other, model / name)

    result = ckpttools.convert(model, tmp_path / "out")

    assert name not in fingerprint(result.output)
    assert name.split("/")[0] in remarks(result)
    assert_same_tensors(load(result.output).state_dict(), build().state_dict())


def test_the_weights_of_a_sentence_transformers_module_are_part_of_the_model(model, tmp_path):
    write_files(model, {"modules.json": [{"path": ""}, {"path": "2_Dense"}], "2_Dense/config.json": {"bias": True}})
    save_file(dense := torch.nn.Linear(16, 4).state_dict(), model / "2_Dense/model.safetensors")

    output = ckpttools.convert(model, tmp_path / "out").output

    assert_same_tensors(load_file(output / "2_Dense/model.safetensors"), dense)


@pytest.mark.parametrize("name", ["language.model", "index/faiss.dat"])
def test_a_side_file_larger_than_memory_is_streamed(model, tmp_path, name):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (250 << 20, 250 << 20))

    write_files(model, {name: b"first"})
    with open(model / name, "r+b") as file:
        file.seek(300 << 20)
        file.write(b"last")

    status, _ = ckpt_json("convert", model, tmp_path / "out", preexec_fn=cap_memory)

    assert status == 0
    with open(tmp_path / "out" / name, "rb") as file:
        assert (file.read(5), file.seek(300 << 20), file.read()) == (b"first", 300 << 20, b"last")
    os.unlink(tmp_path / "out" / name)


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


METADATA = {"format": "pt", "ss_network_alpha": "16", "modelspec.title": 'naïve "quoted"\n', "empty": ""}


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"exclude": ["lm_head.*"]}])
def test_the_metadata_of_a_file_is_carried(tmp_path, options):
    save_file(build().state_dict(), tmp_path / "in.safetensors", METADATA)

    output = ckpttools.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", **options).output

    assert metadata_of(output) == METADATA


def test_metadata_survives_sharding_and_joining(model, tmp_path):
    save_file(build().state_dict(), model / "model.safetensors", METADATA)

    sharded = ckpttools.resize_embeddings(model, tmp_path / "sharded", vocab_size=48, max_shard_size="8kB").output
    joined = ckpttools.convert(sharded, tmp_path / "joined").output

    assert len(list(sharded.glob("*.safetensors"))) > 1
    assert metadata_of(joined / "model.safetensors") == METADATA


def test_metadata_that_a_torch_file_cannot_hold_is_named(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "in.safetensors", METADATA)

    assert "ss_network_alpha" in remarks(ckpttools.convert(tmp_path / "in.safetensors", tmp_path / "out.pt"))


@pytest.mark.parametrize("name", ["chosen.safetensors", "chosen.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_the_ones_read(model, tmp_path, name):
    chosen = build(seed=1).state_dict()
    save_file(chosen, model / "chosen.safetensors", {"format": "pt"})
    if name.endswith(".json"):
        write_files(model, {name: {"metadata": {}, "weight_map": dict.fromkeys(chosen, "chosen.safetensors")}})
    edit_json(model / "config.json", transformers_weights=name)
    assert_same_tensors(load(model).state_dict(), chosen)

    output = ckpttools.convert(model, tmp_path / "out").output

    assert_same_tensors(load(output).state_dict(), chosen)
    assert_same_tensors(ckpttools.load(model), chosen)


@pytest.mark.parametrize("command", ["convert", "resize-embeddings"])
def test_what_a_repair_lost_is_not_forgotten_by_later_commands(model, tmp_path, command):
    whole = load_weights(model)
    os.truncate(model / "model.safetensors", (model / "model.safetensors").stat().st_size - 8)
    mended = ckpttools.repair(model, tmp_path / "mended").output
    (lost,) = set(whole) - set(load_weights(mended))

    if command == "convert":
        result = ckpttools.convert(mended, tmp_path / "out", dtype="bf16")
    else:
        result = ckpttools.resize_embeddings(mended, tmp_path / "out", vocab_size=48)

    assert lost in warned(result)
    assert lost in found(ckpttools.doctor(result.output), "error")
    assert lost in warned(ckpttools.convert(result.output, tmp_path / "again"))


def write_needed_files(folder):
    """Add what Qwen2.5-Omni's `from_pretrained` opens, a file that custom code opens, and one that neither does."""
    for name in ("spk_dict.pt", "codebook.pt", "best.pt"):
        torch.save({name: torch.arange(3.0)}, folder / name)
    edit_json(folder / "config.json", auto_map={"AutoProcessor": "processing_toy.ToyProcessor"})
    (folder / "processing_toy.py").write_text('FILES = [f"{__file__}/../codebook.pt", "model.safetensors"]\n')
    (folder / "train.py").write_text('BEST = "best.pt"\n')


@pytest.mark.parametrize("job", ["convert", "zero-to-fp32", "merge-lora base"], indirect=True)
def test_tensors_that_loading_needs_are_carried(job):
    folder, write = job
    write_needed_files(folder)

    written, given = fingerprint(write().output), fingerprint(folder)

    assert [written.get(name) for name in ("spk_dict.pt", "codebook.pt")] == [
        given["spk_dict.pt"],
        given["codebook.pt"],
    ]
    assert "best.pt" not in written


def test_tensors_that_loading_needs_are_fetched_and_borrowed(model, tmp_path):
    write_needed_files(model)
    torch.save(build().state_dict(), tmp_path / "state.pt")

    fetched = model_files_to_fetch(sorted(os.listdir(model)), opened(model).file)
    borrowed = os.listdir(ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=model).output)

    for names in (fetched, borrowed):
        assert sorted(name for name in names if name.endswith(".pt")) == ["codebook.pt", "spk_dict.pt"]
