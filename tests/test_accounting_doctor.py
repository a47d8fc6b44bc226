"""Doctor passes only what it has understood, and calls nothing damaged that the real loader takes."""

import json
import math
import os
import pickle
import shlex
import shutil

import accelerate
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat

import ckpttools
from tests.accounting import findings, found, remarks, train_with_trainer, unusual_saves, warned
from tests.lora.runs import build, edit_json, edit_tensors, fine_tune, load, lora, read_json, save_base
from tests.support import assert_same_tensors, ckpt, rewrite

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def model(tmp_path):
    return save_base(build(), tmp_path / "model")


@pytest.fixture
def run(made_once, tmp_path):
    """A Trainer run with checkpoint-2 and checkpoint-4."""
    return shutil.copytree(made_once("trainer-run", train_with_trainer), tmp_path / "run")


@pytest.mark.parametrize("neighbour", ["last.ckpt", "epoch=1-step=20.ckpt", "checkpoint-20/model.pt"])
def test_a_save_beside_a_model_does_not_hide_its_damage(model, neighbour):
    (model / neighbour).parent.mkdir(exist_ok=True)
    torch.save({"state_dict": build().state_dict(), "global_step": 20}, model / neighbour)
    os.truncate(model / "model.safetensors", 5000)

    report = ckpttools.doctor(model)

    assert not report.healthy
    assert ("truncated", model / "model.safetensors") in [(f.code, f.file) for f in findings(report)]


def flatten_half(word):
    return lambda tensors: {n: t.flatten()[: t.numel() // 2] if word in n else t for n, t in tensors.items()}


def prefixed(prefix):
    return lambda tensors: {prefix + name: tensor for name, tensor in tensors.items()}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}


def narrowed(word):
    return lambda tensors: {n: t[: len(t) // 2] if word in n else t for n, t in tensors.items()}


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize(
    ("change", "word"),
    [
        (flatten_half("embed_tokens"), "embed_tokens"),
        (flatten_half("1.mlp.up_proj"), "up_proj"),
        (narrowed("o_proj"), "o_proj"),
        (prefixed("module."), "module."),
        (prefixed("_orig_mod."), "_orig_mod."),
        (prefixed("model."), "model."),
        (prefixed("base_model.model."), "base_model."),
        (renamed(".mlp.", "._checkpoint_wrapped_module.mlp."), "_checkpoint_wrapped_module"),
    ],
)
def test_names_and_shapes_that_transformers_cannot_load(model, change, word, quick):
    assert findings(ckpttools.doctor(model, quick=quick)) == []
    edit_tensors(model / "model.safetensors", change)
    if word not in ("model.", "base_model."):  # transformers undoes these in some releases only.
        with pytest.raises((AssertionError, RuntimeError)):
            load(model)

    assert word in found(ckpttools.doctor(model, quick=quick))


def test_flat_slices_fail_the_command(model):
    edit_tensors(model / "model.safetensors", flatten_half("proj"))

    assert ckpt("doctor", model).returncode == 1


def without(word):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if word not in name}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without("lm_head"), "lacks the output head"),
        (without("embed_tokens"), "lacks the token embedding"),
        (without("model.norm"), "lacks the final norm"),
        (without("1.self_attn.q_proj"), "lacks model.layers.1.self_attn.q_proj.weight"),
        (narrowed("lm_head"), "lm_head.weight has shape"),
        (renamed("q_proj.", "q_proj.base_layer."), "PEFT's layers"),
        (prefixed("_orig_mod."), "'_orig_mod.' in its keys"),
    ],
)
def test_doctor_and_convert_both_name_what_a_loader_would_miss(tmp_path, change, words):
    model = save_base(build(tie_word_embeddings=False), tmp_path / "model")
    assert ckpttools.convert(model, tmp_path / "sound").warnings == []
    edit_tensors(model / "model.safetensors", change)
    with pytest.raises((AssertionError, RuntimeError)):
        load(model)

    assert words in found(ckpttools.doctor(model, quick=True))
    assert words in warned(ckpttools.convert(model, tmp_path / "out"))


def test_convert_says_when_a_file_does_not_become_a_loadable_model(tmp_path):
    tuned, model = fine_tune(tmp_path, lora()), save_base(build(), tmp_path / "other")
    torch.save({"epoch": 1, "model_state_dict": build().state_dict()}, nested := tmp_path / "nested.pt")

    assert "merge-lora" in warned(ckpttools.convert(tuned.weights, tmp_path / "lone"))
    assert "'model_state_dict.'" in warned(ckpttools.convert(nested, tmp_path / "whole", config_from=model))
    assert ckpttools.convert(nested, tmp_path / "part", config_from=model, key="model_state_dict").warnings == []


def test_accelerates_save_of_a_peft_model_raises_no_alarm(tmp_path):
    accelerator, model = accelerate.Accelerator(cpu=True), peft.get_peft_model(build(), lora())
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.save_state(tmp_path / "step_1")

    assert findings(ckpttools.doctor(tmp_path)) == []


def test_a_state_file_from_another_step(run):
    shutil.copy(run / "checkpoint-2/trainer_state.json", run / "checkpoint-4")

    assert [finding.code for finding in findings(ckpttools.doctor(run))] == ["stale_state"]


def test_a_numbered_checkpoint_wins_over_its_copy(run):
    shutil.copytree(run / "checkpoint-4", run / "kept")

    assert ckpttools.doctor(run).last_good.path == run / "checkpoint-4"


def test_an_adapter_without_its_config(tmp_path):
    tuned = fine_tune(tmp_path, lora())
    (tuned.adapter / "adapter_config.json").unlink()

    assert "no adapter_config.json" in found(ckpttools.doctor(tuned.adapter), "warning")


def test_a_cut_tokenizer_is_not_copied_in_silence(model, tmp_path):
    (model / "tokenizer.json").write_text('{"model": {"vocab": {"a": 1, ')

    assert "tokenizer.json is not valid JSON" in warned(ckpttools.convert(model, tmp_path / "out"))


def test_the_advice_for_weights_under_another_name_works(run, tmp_path):
    save = run / "checkpoint-4"
    torch.save(load_file(save / "model.safetensors"), save / "pytorch_model_fsdp.bin")
    (save / "model.safetensors").unlink()
    with pytest.raises(ckpttools.CkptError) as caught:
        ckpttools.inspect(save)

    assert ckpt(*shlex.split(caught.value.fix.split("`")[1])[1:], cwd=tmp_path).returncode == 0
    load(tmp_path / "out")


def test_a_wrapper_around_an_encoder(tmp_path):
    folder = save_base(build("BertForMaskedLM"), tmp_path / "model")
    edit_tensors(folder / "model.safetensors", prefixed("net."))

    assert "--strip-prefix net." in findings(ckpttools.doctor(folder))[0].fix


def test_weights_beside_the_model_in_a_dcp_save_get_a_warning(tmp_path):
    state = {"model": build().state_dict(), "optim": {"step": torch.ones(1)}}
    dcp.save({"app": state}, checkpoint_id=tmp_path / "plain")
    dcp.save({"app": state | {"head": torch.nn.Linear(4, 1).state_dict()}}, checkpoint_id=tmp_path / "headed")

    plain, headed = (ckpttools.convert(tmp_path / name, tmp_path / f"{name}.pt") for name in ("plain", "headed"))

    assert plain.warnings == []
    assert "1 tensor under app.optim." in remarks(plain)
    assert "2 weights under app.head." in warned(headed)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(b"torch\nFloat", b"tnrch\nFloat"), (b"_rebuild", b"_sebuild"), (b"._utils", b"._ttils"), (b"Dict", b"Dicu")],
)
def test_a_changed_letter_in_a_legacy_file_is_damage(tmp_path, right, wrong):
    torch.save(torch.nn.Linear(2, 3).state_dict(), path := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(right, wrong))
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)

    assert [finding.code for finding in findings(ckpttools.doctor(path))] == ["corrupt"]


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_size": 32},
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
        {"intermediate_size": 48},
        {"num_key_value_heads": 7},
    ],
)
def test_the_config_of_another_size_of_model(model, settings):
    edit_json(model / "config.json", **settings)

    assert "config_mismatch" in [finding.code for finding in findings(ckpttools.doctor(model))]


@pytest.mark.parametrize(
    "family", ["GPT2LMHeadModel", "BertForMaskedLM", "BertModel", "MixtralForCausalLM", "Gemma2ForCausalLM"]
)
def test_sound_models_of_other_families_raise_no_alarm(tmp_path, family):
    folder = save_base(build(family, num_key_value_heads=2), tmp_path / "model")

    assert findings(ckpttools.doctor(folder)) == []


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize(
    ("change", "word"),
    [
        (flatten_half("lora_B"), "lora_B"),
        (prefixed("base_model.model."), "base_model"),
        (prefixed("module."), "module."),
    ],
)
def test_an_adapter_that_peft_cannot_load(tmp_path, change, word):
    tuned = fine_tune(tmp_path, lora())
    assert findings(ckpttools.doctor(tuned.adapter)) == []
    edit_tensors(tuned.weights, change)

    report = ckpttools.doctor(tuned.adapter)

    assert not report.healthy
    assert word in found(report, "error")


def test_nan_inside_a_dtensor(made_once):
    saves = unusual_saves(made_once)

    (finding,) = [f for f in findings(ckpttools.doctor(saves / "dtensor-nan/rank1.pt")) if f.severity == "error"]

    assert (finding.code, "proj.weight" in finding.message) == ("non_finite", True)
    assert ckpttools.doctor(saves / "dtensor-nan/rank0.pt").healthy
    assert ckpttools.doctor(saves / "dtensor-sound/rank1.pt").healthy


def training_state():
    return {"model": {"w": torch.arange(12.0)}, "scheduler": {"last_epoch": 7}, "loader": {"seen": "abcdefgh" * 4}}


@pytest.mark.parametrize("key", ["scheduler.last_epoch", "loader.seen"])
@pytest.mark.parametrize("damage", ["zeroed", "flipped"])
def test_damage_to_the_state_of_a_dcp_save_that_is_not_tensors(tmp_path, key, damage):
    dcp.save(training_state(), checkpoint_id=(folder := tmp_path / "step_7"), no_dist=True)
    assert findings(ckpttools.doctor(folder)) == []
    places = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    (place,) = [place for index, place in places.items() if index.fqn == key]
    content = bytearray((file := folder / place.relative_path).read_bytes())
    if damage == "zeroed":
        content[place.offset : place.offset + place.length] = bytes(place.length)
    else:
        content[content.index(b"\x80\x02", place.offset) + 3] ^= 1  # Within the value's pickle.
    file.write_bytes(content)

    report = ckpttools.doctor(folder)

    assert not report.healthy
    assert file.name in found(report, "error")


@pytest.mark.parametrize("variant", ["safetensors", "no collectives"])
def test_a_sound_dcp_save_of_another_kind_is_read_or_called_unchecked(tmp_path, variant):
    folder, state = tmp_path / "saved", {"model": {"w": torch.arange(12.0)}}
    if variant == "safetensors":
        writer = dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS)
        dcp.save(state, storage_writer=writer, no_dist=True)
    else:
        dcp.save(state, checkpoint_id=folder, no_dist=True, use_collectives=False)

    report = ckpttools.doctor(folder)

    assert report.healthy
    try:
        assert_same_tensors(ckpttools.load(folder), state["model"])
    except ckpttools.UnsupportedError:
        assert "unchecked" in [finding.code for finding in findings(report)]


def save_torchscript(path):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), path)


def save_deeply_nested(path):
    tree = {"w": torch.ones(2)}
    for _ in range(150):
        tree = {"inner": tree}
    torch.save(tree, path)


def save_gguf(path):
    """An empty file of version 3: no tensors and no settings."""
    path.write_bytes(b"GGUF" + (3).to_bytes(4, "little") + bytes(24))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("name", "save"), [("traced.pt", save_torchscript), ("deep.pt", save_deeply_nested), ("model.gguf", save_gguf)]
)
def test_a_sound_file_beyond_our_formats_and_limits_is_unchecked_and_not_damaged(run, name, save):
    save(run / "checkpoint-4" / name)

    report = ckpttools.doctor(run)

    assert [(f.code, f.severity, f.file.name) for f in findings(report)] == [("unchecked", "warning", name)]
    assert report.last_good.step == 4


def test_a_log_of_a_million_entries_is_ordinary(run):
    path = run / "checkpoint-4/trainer_state.json"
    entry = '{"loss": 1.5, "grad_norm": 0.25, "learning_rate": 1e-05, "rewards/accuracy": 0.123456789012, "step": %d}'
    log = ",\n".join(entry % step for step in range(1, 1_000_001))
    state = read_json(path) | {"global_step": 1_000_000, "log_history": []}
    path.write_text(json.dumps(state).replace('"log_history": []', f'"log_history": [{log}]'))
    assert path.stat().st_size > 10**8
    newest = path.parent.rename(run / "checkpoint-1000000")

    plan = ckpttools.resume(run, ["python", "train.py", "--output_dir", str(run)], dry_run=True)

    assert plan.attempts[0].step == 1_000_000
    (newest / path.name).unlink()


def test_an_optimizer_from_another_step_is_warned_of(run):
    assert findings(ckpttools.doctor(run)) == []
    shutil.copy(run / "checkpoint-4/optimizer.pt", run / "checkpoint-2")

    report = ckpttools.doctor(run)

    assert [finding.file for finding in findings(report)] == [run / "checkpoint-2/optimizer.pt"]


def test_an_optimizer_from_an_earlier_step_is_warned_of(run):
    shutil.copy(run / "checkpoint-2/optimizer.pt", run / "checkpoint-4")

    assert str(run / "checkpoint-4/optimizer.pt") in found(ckpttools.doctor(run))


def leave_collapsed_scaler(folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(torch.amp.GradScaler("cpu", init_scale=2.0**-20).state_dict(), folder / "scaler.pt")


@pytest.mark.parametrize("precision", [{}, {"bf16": True}])
def test_the_scaler_of_an_earlier_fp16_training_does_not_condemn_a_save(tmp_path, precision):
    leave_collapsed_scaler(tmp_path / "checkpoint-4")

    report = ckpttools.doctor(train_with_trainer(tmp_path, **precision))

    assert (report.healthy, report.last_good.step, report.last_good.loss_scale) == (True, 4, None)


def test_the_random_states_of_an_earlier_training_on_more_ranks_do_not_condemn_a_save(run):
    for rank in (0, 2):
        shutil.copy(run / "checkpoint-4/rng_state.pth", run / f"checkpoint-4/rng_state_{rank}.pth")

    assert ckpttools.doctor(run).last_good.step == 4


def test_a_collapsed_scaler_condemns_the_save_of_an_fp16_training(run):
    leave_collapsed_scaler(run / "checkpoint-4")
    rewrite(run / "checkpoint-4/training_args.bin", lambda arguments: setattr(arguments, "fp16", True))
    rewrite(run / "checkpoint-4/optimizer.pt", lambda saved: [p["step"].fill_(1) for p in saved["state"].values()])
    (run / "checkpoint-4").rename(run / "checkpoint-400")

    report = ckpttools.doctor(run)

    assert report.last_good.step == 2
    assert [finding.code for finding in findings(report)] == ["loss_scale"], "the skipped steps are no second fault"


CAUSAL = torch.full((4, 4), -math.inf).triu(1)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize(
    ("name", "tensor", "is_sound"),
    [
        ("block.attention_mask", CAUSAL, True),
        ("mask", CAUSAL.bfloat16(), True),
        ("best_loss", torch.tensor(math.inf), True),
        ("block.proj.weight", CAUSAL, False),
        ("mask_head.weight", CAUSAL, False),
        ("block.attention_mask", torch.full((4, 4), math.nan), False),
    ],
)
def test_doctor_and_convert_agree_on_where_infinity_belongs(tmp_path, suffix, name, tensor, is_sound):
    tensors, source = {"block.norm.weight": torch.ones(4), name: tensor}, tmp_path / f"in{suffix}"
    (save_file if suffix == ".safetensors" else torch.save)(tensors, source)

    assert ckpttools.doctor(source).healthy == is_sound
    if is_sound:
        assert_same_tensors(load_file(ckpttools.convert(source, tmp_path / "out.safetensors").output), tensors)
    else:
        with pytest.raises(ckpttools.CkptError, match=name):
            ckpttools.convert(source, tmp_path / "out.safetensors")
