"""Each kind of update, on each kind of layer, against the live adapter."""

import peft
import pytest
import torch
import transformers

from ckpttools import CkptError
from tests.lora.runs import SIZES, VOCAB, build, edit_json, edit_tensors, fine_tune, load, lora, read_json, save_base
from tests.support import bits, fingerprint, load_weights

GPT2 = {"vocab_size": VOCAB, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
MOE = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
BOTH_EXPERTS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]

VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {"0.mlp.up_proj": 2, "c_fc": 1}, "alpha_pattern": {r"1\..*_proj": 11, "none": 1}},
    "all-biases": {"bias": "all"},
    "lora-bias": {"lora_bias": True, "bias": "lora_only"},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora", "use_rslora": True},
    "pissa-dora": {"init_lora_weights": "pissa", "use_dora": True},
    "orthogonal": {"init_lora_weights": "orthogonal", "r": 4},
    "mica": {"init_lora_weights": "mica"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_lora_on_linear_layers(tmp_path, variant):
    base = build(attention_bias=True, mlp_bias=True)
    fine_tune(tmp_path, lora("all-linear", **VARIANTS[variant]), base).merge_and_check()


@pytest.mark.parametrize("variant", ["plain", "dora", "pissa", "olora", "lora-bias"])
def test_lora_on_gpt2s_transposed_layers(tmp_path, variant):
    fine_tune(tmp_path, lora("all-linear", **VARIANTS[variant]), build("GPT2LMHeadModel", sizes=GPT2)).merge_and_check()


def test_gpt2_without_its_prefix_gains_it_along_with_an_untied_head(tmp_path):
    base = save_base(build("GPT2Model", sizes=GPT2), tmp_path / "base")
    config = lora(["c_proj", "lm_head"], task_type="CAUSAL_LM")
    run = fine_tune(tmp_path, config, base, load_as=transformers.GPT2LMHeadModel)
    assert run.merge_and_check(verify=True).config.architectures == ["GPT2LMHeadModel"]
    assert {"lm_head.weight", "transformer.wte.weight"} <= load_weights(run.output).keys()


def test_bigcode_has_gpt2s_names_but_linear_layers(tmp_path):
    fine_tune(tmp_path, lora(["c_proj"]), build("GPTBigCodeForCausalLM", sizes=GPT2)).merge_and_check()


def test_adapter_of_the_bare_model_merges_into_the_base_with_its_head(tmp_path):
    fine_tune(tmp_path, lora(task_type="FEATURE_EXTRACTION"), build(), load_as=transformers.LlamaModel).merge(
        verify=True
    )
    assert load_weights(tmp_path / "merged").keys() == load_weights(tmp_path / "base").keys()


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_on_convolutions(tmp_path, use_dora):
    base = build("ResNetForImageClassification", sizes={"embedding_size": 4, "hidden_sizes": [8], "depths": [1]})
    config = lora(["convolution"], use_dora=use_dora)
    fine_tune(tmp_path, config, base, inputs={"pixel_values": torch.randn(1, 3, 16, 16)}).merge_and_check()


@pytest.mark.parametrize(
    ("model", "settings", "targets"),
    [
        ("LlamaForCausalLM", SIZES | {"attention_bias": True}, ["k_proj", "down_proj"]),
        ("GPT2LMHeadModel", GPT2, ["c_attn", "c_proj"]),
    ],
)
def test_ia3(tmp_path, model, settings, targets):
    config = peft.IA3Config(target_modules=targets, feedforward_modules=targets[1:])
    fine_tune(tmp_path, config, build(model, sizes=settings)).merge_and_check()


# With a width of 16, an MLP of 8 makes gate_up_proj square, and one of 16 down_proj.
@pytest.mark.parametrize("intermediate_size", [8, 12, 16])
@pytest.mark.parametrize("targets", [BOTH_EXPERTS, BOTH_EXPERTS[:1], BOTH_EXPERTS[1:]], ids=["both", "down", "up"])
@pytest.mark.parametrize("model", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_fused_experts(tmp_path, model, targets, intermediate_size):
    base = build(model, num_local_experts=3, intermediate_size=intermediate_size, head_dim=8, **MOE)
    config = lora(["q_proj"], target_parameters=targets, alpha_pattern={"experts.down_proj": 2})
    fine_tune(tmp_path, config, base).merge_and_check()


@pytest.mark.parametrize(
    ("model", "settings", "targets"),
    [
        ("Qwen3MoeForCausalLM", {"num_experts": 3, "moe_intermediate_size": 12}, [*BOTH_EXPERTS, "mlp.gate.weight"]),
        ("GraniteMoeForCausalLM", {"num_local_experts": 3}, ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
def test_experts_and_routers_of_other_families(tmp_path, model, settings, targets):
    fine_tune(tmp_path, lora(target_parameters=targets), build(model, **settings, **MOE)).merge_and_check()


def test_square_experts_from_peft_018_are_the_other_way_round(tmp_path):
    base = build("MixtralForCausalLM", num_local_experts=3, intermediate_size=16, **MOE)
    run = fine_tune(tmp_path, lora([], target_parameters=BOTH_EXPERTS[:1]), base)

    def exchange(tensors):
        for key in [key for key in tensors if "lora_A" in key]:
            a, b = tensors[key].view(3, 3, 16), tensors[key.replace("lora_A", "lora_B")].view(16, 3, 3)
            tensors[key] = b.permute(2, 1, 0).reshape(9, 16)
            tensors[key.replace("lora_A", "lora_B")] = a.permute(2, 1, 0).reshape(16, 9)
        return tensors

    edit_tensors(run.weights, exchange)
    run.configure(peft_version="0.18.1")
    run.merge_and_check()


def test_layer_replication_renumbers_layers_and_their_types(tmp_path):
    types = ["full_attention", "sliding_attention"]
    base = build(
        "Qwen2ForCausalLM", num_key_value_heads=2, use_sliding_window=True, sliding_window=64, layer_types=types
    )
    run = fine_tune(tmp_path, lora(layer_replication=[[1, 2], [0, 2]]), base)
    run.live.config.layer_types = [types[1], *types]
    assert run.merge_and_check(file_format="torch").config.layer_types == [types[1], *types]


@pytest.mark.parametrize(
    ("base", "head", "task"),
    [
        ("LlamaForCausalLM", "LlamaForSequenceClassification", "SEQ_CLS"),
        ("BertForPreTraining", "BertForSequenceClassification", "SEQ_CLS"),
        ("BertModel", "BertForTokenClassification", "TOKEN_CLS"),
        ("RobertaForMaskedLM", "RobertaForSequenceClassification", "SEQ_CLS"),
        ("DistilBertForMaskedLM", "DistilBertForSequenceClassification", "SEQ_CLS"),
        ("ElectraForPreTraining", "ElectraForSequenceClassification", "SEQ_CLS"),
        ("BertForSequenceClassification", "BertForSequenceClassification", "SEQ_CLS"),
    ],
)
def test_classifier_follows_the_adapter(tmp_path, base, head, task):
    config = lora(r".*\.(q_proj|query|q_lin)", task_type=task)
    loading = {"load_as": getattr(transformers, head), "num_labels": 5, "ignore_mismatched_sizes": True}
    run = fine_tune(tmp_path, config, build(base), **loading)
    merged = run.merge_and_check(verify=True)
    assert (merged.config.architectures, merged.config.num_labels) == ([head], 5)
    assert not (run.output / "generation_config.json").exists()


@pytest.mark.parametrize(
    ("base", "head"),
    [("BertForMaskedLM", "BertForSequenceClassification"), ("DebertaV2Model", "DebertaV2ForSequenceClassification")],
)
def test_pooler_that_the_base_lacks_comes_from_the_adapter_or_is_missed(tmp_path, base, head):
    config = lora(r".*\.query(_proj)?", task_type="SEQ_CLS", modules_to_save=["pooler"])
    run = fine_tune(tmp_path, config, build(base), load_as=getattr(transformers, head))
    run.merge_and_check()
    edit_tensors(run.weights, lambda tensors: {key: t for key, t in tensors.items() if "pooler" not in key})
    with pytest.raises(CkptError, match="needs a pooler"):
        run.merge(overwrite=True)


def test_label_names_come_from_a_config_beside_the_adapter(tmp_path):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    loading = {"load_as": transformers.LlamaForSequenceClassification, "id2label": labels}
    run = fine_tune(tmp_path, lora(task_type="SEQ_CLS"), **loading)
    run.live.config.save_pretrained(run.adapter)
    assert run.merge_and_check().config.id2label == labels


def test_vit_whose_layers_transformers_renames(tmp_path):
    base = build("ViTModel", image_size=8, patch_size=4)
    config = lora("all-linear", modules_to_save=["classifier"])
    loading = {"load_as": transformers.ViTForImageClassification, "num_labels": 3}
    run = fine_tune(tmp_path, config, base, inputs={"pixel_values": torch.randn(1, 3, 8, 8)}, **loading)
    assert run.merge_and_check(verify=True).config.architectures == ["ViTForImageClassification"]


def test_towers_of_a_vision_language_model_are_told_apart(tmp_path):
    vision = SIZES | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    text = SIZES | {"model_type": "llama", "tie_word_embeddings": True}
    settings = {"vision_config": vision, "text_config": text, "image_token_index": 3, "tie_word_embeddings": True}
    inputs = {"input_ids": torch.tensor([[3, 3, 3, 3, 7, VOCAB]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    config = lora(modules_to_save=["embed_tokens", "lm_head"])
    run = fine_tune(
        tmp_path, config, build("LlavaForConditionalGeneration", sizes=settings), added=["<x>"], inputs=inputs
    )
    text_config = run.merge_and_check(verify=True).config.text_config
    assert (text_config.vocab_size, text_config.tie_word_embeddings) == (VOCAB + 1, False)


def test_gemma_embedding_update_from_before_peft_scaled_it(tmp_path):
    base = build("Gemma3ForCausalLM", num_key_value_heads=2, head_dim=8)
    run = fine_tune(tmp_path, lora(["embed_tokens"]), base)
    edit_tensors(run.weights, lambda tensors: {k: t * 4 if k.endswith("_B") else t for k, t in tensors.items()})
    run.configure(peft_version=None)
    assert "divided by 4" in run.merge().warnings[0]
    run.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_update_is_rounded_once_and_other_tensors_keep_their_bits(tmp_path, dtype):
    run = fine_tune(tmp_path, lora(), build().to(dtype))
    run.merge(dtype="fp32")
    run.check()
    exact, base = load_weights(run.output), load_weights(run.base)
    result = run.merge(overwrite=True)
    assert 0 < result.details["rounding_loss"] < 0.05
    for name, tensor in load_weights(run.output).items():
        assert bits(tensor) == bits(exact[name].to(dtype))
        assert (bits(tensor) == bits(base[name])) != ("q_proj" in name or "v_proj" in name)


def test_output_does_not_depend_on_threads_or_block_size(tmp_path, monkeypatch):
    base = build(hidden_size=96, intermediate_size=200)
    run = fine_tune(
        tmp_path,
        lora(r".*(_proj|embed_tokens)", use_dora=True),
        base,
        added=["<x>"],
        save={"save_embedding_layers": False},
    )
    prints = []
    for threads, block in ((1, 1 << 22), (7, 4096)):
        monkeypatch.setenv("CKPT_THREADS", str(threads))
        monkeypatch.setattr("ckpttools.tensors.stream.BLOCK_BYTES", block)
        run.merge(overwrite=True)
        prints.append(fingerprint(run.output))
    assert prints[0] == prints[1]


def test_other_config_fields_stay_and_custom_code_is_copied_unrun(run):
    auto_map = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_json(run.base / "config.json", model_type="own", auto_map=auto_map, rope_scaling={"type": "odd", "factor": 2})
    (run.base / "modeling_own.py").write_text("raise SystemExit('this ran')")
    run.merge()
    assert read_json(run.output / "config.json") == read_json(run.base / "config.json") | {"torch_dtype": "float32"}
    assert (run.output / "modeling_own.py").read_text() == "raise SystemExit('this ran')"


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_initialisation_of_a_tied_head_changes_the_embedding_too(tmp_path, init, saved):
    config, base = lora(["lm_head"], init_lora_weights=init), build(tie_word_embeddings=True)
    fine_tune(tmp_path, config, base, save={"save_embedding_layers": saved}).merge_and_check()


@pytest.mark.parametrize("release", [None, "0.21.0"])
def test_multihead_attention(tmp_path, release):
    base = build("SiglipVisionModel", image_size=8, patch_size=4)
    run = fine_tune(tmp_path, lora(["head.attention"]), base, inputs={"pixel_values": torch.randn(1, 3, 8, 8)})
    if release:
        edit_tensors(
            run.weights, lambda tensors: {k: t / 2 if "out_proj.lora_B" in k else t for k, t in tensors.items()}
        )
        run.configure(peft_version=release)
    run.merge()
    torch.testing.assert_close(
        load(run.output, type(base))(**run.inputs).pooler_output, run.live(**run.inputs).pooler_output
    )


def test_overlapping_alpha_patterns_are_doubted_only_where_peft_sorted_them(tmp_path):
    run = fine_tune(tmp_path, lora(alpha_pattern={"q_proj": 2, "0.self_attn.q_proj": 9}))
    run.merge_and_check()
    run.configure(peft_version="0.21.0")
    assert "alpha_pattern" in run.merge(dry_run=True, overwrite=True).warnings[0]
