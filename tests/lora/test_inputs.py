"""Where adapters and bases come from, and what is refused."""

import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

from ckpttools import CkptError, merge_lora
from tests.lora.runs import NEW_TOKENS, VOCAB, build, edit_json, edit_tensors, fine_tune, load, lora, save_base, shake
from tests.support import SAMPLES, assert_same_tensors, ckpt, ckpt_json, fingerprint, flip_bit, load_weights, offset_of

SAMPLE = "lora-added-tokens"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def refusal(run, **options):
    with pytest.raises(CkptError) as caught:
        run.merge(**options)
    assert not run.output.exists()
    return caught.value


def test_readme_command_goes_from_zero_shards_to_a_model_that_chats_and_stops(sample):
    folder = sample(SAMPLE)
    before = fingerprint(folder / "checkpoint-100")
    status, report = ckpt_json("merge-lora", "--adapter", f"{folder / 'checkpoint-100'}/")
    assert (status, report["output"]) == (0, str(folder / "merged-checkpoint-100"))
    assert "ZeRO-3 placeholders" in report["warnings"][0]
    assert fingerprint(folder / "checkpoint-100") == before

    tokenizer = transformers.AutoTokenizer.from_pretrained(report["output"])
    chat = [{"role": "user", "content": "the cat"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    reply = load(report["output"]).generate(prompt["input_ids"], max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "sat on a mat <|eot|>"


@pytest.mark.parametrize("damage", ["missing", "empty", "cut short", "no config"])
def test_shards_stand_in_for_the_adapter_file(sample, tmp_path, damage):
    checkpoint = sample(SAMPLE) / "checkpoint-100"
    merge_lora(checkpoint / "global_step100", output=tmp_path / "want", verify=damage == "missing")
    options = {}
    if damage == "missing":
        (checkpoint / "adapter_model.safetensors").unlink()
    elif damage == "no config":
        (checkpoint / "adapter_config.json").unlink()
        with pytest.raises(CkptError, match="--lora-alpha"):
            merge_lora(checkpoint)
        options = {"lora_alpha": 8, "base": checkpoint.parent / "base"}
    else:
        os.truncate(checkpoint / "adapter_model.safetensors", 0 if damage == "empty" else 100)
    result = merge_lora(checkpoint, output=tmp_path / "got", **options)
    assert any("ZeRO shards" in remark for remark in result.notes + result.warnings)
    assert_same_tensors(load_weights(tmp_path / "got"), load_weights(tmp_path / "want"))


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [VOCAB]}, {"use_dora": True}]
)
def test_whole_training_state_under_wrappers(tmp_path, settings):
    run = fine_tune(tmp_path, lora(**settings), build(tie_word_embeddings=True), added=NEW_TOKENS)
    run.weights.unlink()
    state = {f"module._orig_mod.{key}": tensor for key, tensor in run.live.state_dict().items()}
    run.adapter = run.adapter / "state.pt"
    torch.save(state, run.adapter)
    run.merge_and_check()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("place", "is_whole", "settings"),
    [
        ("", True, {"modules_to_save": ["embed_tokens", "norm"]}),
        ("", False, {"use_dora": True}),
        ("pytorch_model_fsdp_0", True, {"init_lora_weights": "pissa"}),
        ("pytorch_model_fsdp_0", False, {"trainable_token_indices": [VOCAB]}),
        ("model", False, {}),
    ],
)
def test_fsdp_shards_of_the_whole_model_or_of_the_adapter_alone(tmp_path, place, is_whole, settings):
    run = fine_tune(tmp_path, lora(**settings), build(tie_word_embeddings=True), added=NEW_TOKENS)
    state = run.live.state_dict() if is_whole else peft.get_peft_model_state_dict(run.live)
    dcp.save({"model": state} if place else state, checkpoint_id=run.adapter / place, no_dist=True)
    dcp.save({"optimizer": {"step": torch.ones(1)}}, checkpoint_id=run.adapter / "optimizer_0", no_dist=True)

    edit_tensors(run.weights, lambda tensors: {key: torch.ones(0) for key in tensors})
    (warning,) = run.merge().warnings
    assert "read from the FSDP shards" in warning
    run.check()
    run.weights.unlink()
    run.merge_and_check(overwrite=True)
    if "fsdp" in place:
        run.output = merge_lora(run.adapter / place).output
        assert run.output == tmp_path / "merged-adapter"
        run.check()


def test_one_of_several_adapters(run):
    run.live.add_adapter("other", lora(["k_proj"], init_lora_weights=False))
    run.live.set_adapter("other")
    run.live.save_pretrained(run.adapter)
    run.merge_and_check(adapter_name="other")


@pytest.mark.parametrize("already_folded", [False, True])
def test_deepspeed_chats_own_lora(tmp_path, already_folded):
    model = build(tie_word_embeddings=True)
    base = save_base(model, tmp_path / "base")
    model.resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    shake([model.model.norm.weight])
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    layer, name = model.model.layers[1].mlp.up_proj, "model.layers.1.mlp.up_proj"
    right, left = torch.randn(16, 4), torch.randn(4, 24)
    layer.register_forward_hook(lambda _, inputs, output: output + inputs[0] @ right @ left / 4)
    state |= {f"{name}.lora_right_weight": right, f"{name}.lora_left_weight": left}
    state[f"{name}.weight"] += already_folded * (right @ left).T / 4
    (tmp_path / "run").mkdir()
    torch.save(state, tmp_path / "run" / "pytorch_model.bin")

    result = merge_lora(tmp_path / "run", base, verify=True)
    assert bool(result.warnings) == already_folded
    ids = torch.arange(VOCAB)[None]
    torch.testing.assert_close(load(result.output)(ids).logits, model(ids).logits, atol=2e-4, rtol=0)


def put_in_cache(cache, repo, folder, revision):
    root, commit = cache / f"models--{repo.replace('/', '--')}", "0" * 40
    shutil.copytree(folder, root / "snapshots" / commit)
    (root / "refs").mkdir()
    (root / "refs" / revision).write_text(commit)


def test_hub_ids_offline_with_a_revision_each(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run.configure(base_model_name_or_path="org/base", revision="v1")
    put_in_cache(tmp_path / "cache", "me/tuned", run.adapter, "v2")
    with pytest.raises(CkptError, match="org/base is not a local path, is not in the Hub cache"):
        merge_lora("me/tuned", revision="v2", cache_dir="cache")
    put_in_cache(tmp_path / "cache", "org/base", run.base, "v1")
    run.output = merge_lora("me/tuned", revision="v2", cache_dir="cache").output
    assert str(run.output) == "merged-tuned"
    run.check()


def test_awkward_paths_and_editors_give_the_same_result(run, tmp_path):
    run.merge()
    for path in (*run.adapter.glob("*.json"), *run.base.glob("*.json")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "my adapter").symlink_to(run.adapter)
    finished = ckpt("merge-lora", "--adapter", "my adapter/", "--base", "base/", "-q", cwd=tmp_path)
    assert (finished.stdout, finished.stderr) == ("merged-my adapter\n", "")
    assert_same_tensors(load_weights(tmp_path / "merged-my adapter"), load_weights(run.output))
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "merged-my adapter")) == VOCAB


def test_merging_imports_no_torch(tmp_path):
    code = "import sys, ckpttools; ckpttools.merge_lora(sys.argv[1], None, sys.argv[2]); print(*sys.modules)"
    command = [sys.executable, "-c", code, SAMPLES / SAMPLE / "checkpoint-100", tmp_path / "merged"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "peft", "ml_dtypes", "huggingface_hub"} & set(modules)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "--base-is-residual"),
        ({"lora_alpha": None}, "lora_alpha must give a number"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"use_dora": True}, "DoRA magnitudes"),
        ({"layer_replication": [[0, 5]]}, "repeats layer 2"),
    ],
)
def test_config_that_cannot_be_merged(run, changes, words):
    run.configure(**changes)
    assert words in str(refusal(run))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t | {f"{Q}.lora_C.weight": torch.ones(2)}, "lora_C"),
        (lambda t: t | {"base_model.model.v_head.weight": torch.ones(1, 16)}, "v_head.weight"),
        (lambda t: {k: v for k, v in t.items() if k != f"{Q}.lora_B.weight"}, "has no model.layers.0"),
        (lambda t: t | {f"{Q}.lora_B.weight": torch.ones(16, 2)}, "[3, 16] and [16, 2]"),
        (lambda t: t | {f"{Q}.lora_B.bias": torch.ones(16)}, "no bias"),
        (lambda t: t | {f"{Q}.lora_B.weight": torch.ones(0)}, "ZeRO"),
        (lambda t: t | {f"{Q}.lora_B.weight": torch.full((16, 3), torch.nan)}, "holds nan"),
        (lambda t: {}, "no tensors"),
    ],
)
def test_every_tensor_is_used_or_the_merge_fails(run, change, words):
    edit_tensors(run.weights, change)
    assert words in str(refusal(run))


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"hidden_size": 24}, "[16, 16], but the base's is [24, 24]"), ({"num_hidden_layers": 1}, "layers.1.self_attn")],
)
def test_wrong_base(run, settings, words):
    save_base(build(**settings), run.base)
    assert words in refusal(run).message


def test_deeper_base_is_warned_of(run):
    save_base(build(num_hidden_layers=3), run.base)
    assert "fewer layers" in run.merge().warnings[0]


def test_swapped_arguments_and_a_base_that_is_gone(run):
    with pytest.raises(CkptError, match="order of `--base` and `--adapter`"):
        merge_lora(run.base, run.adapter)
    shutil.rmtree(run.base)
    with pytest.raises(CkptError, match=r"no such model here\. Pass `--base`"):
        merge_lora(run.adapter)


@pytest.mark.parametrize("folder", ["base", "adapter"])
def test_sources_are_never_overwritten(run, folder):
    edit_json(run.base / "tokenizer_config.json", model_max_length=9)
    before = fingerprint(run.base.parent)
    with pytest.raises(CkptError):
        merge_lora(run.adapter, run.base, getattr(run, folder), overwrite=True)
    assert fingerprint(run.base.parent) == before


def test_flipped_bit_in_a_factor(run):
    tensors, path = load_file(run.weights), run.adapter / "adapter_model.bin"
    torch.save(tensors, path)
    run.weights.unlink()
    flip_bit(path, offset_of(path, tensors[f"{Q}.lora_A.weight"]))
    assert refusal(run, dtype="bf16").code == "crc_mismatch"


def test_fp16_overflow(run):
    run.configure(lora_alpha=1e9)
    assert refusal(run, dtype="fp16").code == "overflow"


@pytest.mark.parametrize(("factor", "words"), [(0, "lora_B is zero"), (1e-3, "--dtype fp32")])
def test_update_that_will_not_show(tmp_path, factor, words):
    run = fine_tune(tmp_path, lora(), build().bfloat16())
    edit_tensors(run.weights, lambda tensors: {k: t * factor if "lora_B" in k else t for k, t in tensors.items()})
    assert words in run.merge().warnings[0]


def test_base_that_the_initialisation_already_changed(tmp_path):
    run = fine_tune(tmp_path, lora(init_lora_weights="pissa_niter_2"))
    state = {key.replace(".base_layer", ""): t for key, t in run.live.get_base_model().state_dict().items()}
    edit_tensors(run.base / "model.safetensors", lambda tensors: {key: state[key] for key in tensors})
    run.merge_and_check(base_is_residual=True, verify=True)


def test_prompt_tuning_is_refused_by_the_command(tmp_path):
    run = fine_tune(tmp_path, peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    status, report = ckpt_json("merge-lora", "--adapter", run.adapter)
    assert (status, report["error"]["code"]) == (1, "unmergeable")


def test_trained_modules_that_are_not_in_the_file(run):
    run.configure(task_type="SEQ_CLS")
    assert "head for that" in refusal(run).message
    run.configure(task_type=None, modules_to_save=["lm_head", "score"])
    assert "modules_to_save lists lm_head, but" in run.merge().warnings[0]
