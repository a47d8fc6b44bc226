"""Published names and the other facts about families, held against transformers itself."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckpttools
from tests.lora.runs import (
    EMBEDDING_AND_HEAD,
    NEW_TOKENS,
    SIZES,
    VOCAB,
    build,
    edit_tensors,
    fine_tune,
    load,
    lora,
    read_json,
    save_base,
)
from tests.support import ROOT, assert_same_tensors, load_weights

TEXT = SIZES | {"num_key_value_heads": 2}
EXPERTS = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "linear_key_head_dim": 4}
LINEAR_ATTENTION |= {"linear_value_head_dim": 6, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
ERNIE = {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": [12, 8], "mlp_layer_types": ["dense", "sparse"]}
ERNIE |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
INKLING = EXPERTS | {"unpadded_vocab_size": VOCAB - 3, "n_routed_experts": 3, "head_dim": 8}
PROPHETNET = {"vocab_size": VOCAB, "hidden_size": 16, "num_encoder_layers": 1, "num_decoder_layers": 1}
PROPHETNET |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
GEMMA_3N = TEXT | {"head_dim": 8, "hidden_size_per_layer_input": 4, "laurel_rank": 2, "num_kv_shared_layers": 0}
GEMMA_3N |= {"vocab_size_per_layer_input": VOCAB - 4, "activation_sparsity_pattern": [0.0, 0.0]}
FAMILIES = {
    "MixtralForCausalLM": TEXT | {"num_local_experts": 12},
    "Qwen3MoeForCausalLM": EXPERTS | {"num_experts": 3},
    "DeepseekV3ForCausalLM": EXPERTS
    | LATENT
    | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "GraniteMoeForCausalLM": TEXT | {"num_local_experts": 3},
    "GPTNeoXForCausalLM": SIZES,
    "LlavaForConditionalGeneration": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER},
    "ViTForImageClassification": TOWER,
    "LaraMiniForCausalLM": EXPERTS | LINEAR_ATTENTION | {"num_experts": 3, "shared_expert_intermediate_size": 8},
    "Ernie4_5_VLMoeForConditionalGeneration": {
        "text_config": TEXT | ERNIE,
        "vision_config": TOWER | {"depth": 1, "num_heads": 2},
    },
    "Inkling2ForCausalLM": INKLING,
    "DoryForCausalLM": TEXT | {"head_dim": 8, "num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
}


def trained(name, folder, **settings):
    """Save a family's base and its state dict as a trainer does, and return the model."""
    model = build(name, sizes=json.loads(json.dumps(FAMILIES[name])), **settings)
    model.save_pretrained(folder / "base")
    model.config.save_pretrained(folder / "config")
    torch.save(model.state_dict(), folder / "state.pt")
    return model


def test_the_table_is_what_the_installed_transformers_gives(tmp_path):
    command = [sys.executable, "-m", "tools.generate_families", tmp_path / "table.json"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)

    shipped, made = read_json(ROOT / "ckpttools/models/families/table.json"), read_json(tmp_path / "table.json")
    assert [
        key for key in made["classes"] | shipped["classes"] if made["classes"].get(key) != shipped["classes"].get(key)
    ] == []
    assert [part for part in made | shipped if made.get(part) != shipped.get(part)] == []


@pytest.mark.parametrize("guide", ["base", "config"])
@pytest.mark.parametrize("name", FAMILIES)
def test_convert_writes_what_save_pretrained_does(tmp_path, name, guide):
    trained(name, tmp_path)

    result = ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=tmp_path / guide)
    ckpttools.convert(tmp_path / "out", tmp_path / "again")

    assert not result.warnings
    assert_same_tensors(load_weights(tmp_path / "out"), load_weights(tmp_path / "base"))
    assert_same_tensors(load_weights(tmp_path / "again"), load_weights(tmp_path / "base"))


def test_the_state_dicts_names_stay_in_one_file_and_on_request(tmp_path):
    model = trained("MixtralForCausalLM", tmp_path)

    ckpttools.convert(tmp_path / "state.pt", tmp_path / "one.safetensors")
    ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=tmp_path / "base", names="state-dict")

    assert_same_tensors(load_weights(tmp_path / "one.safetensors"), model.state_dict())
    assert_same_tensors(load_weights(tmp_path / "out"), model.state_dict())


def test_state_dict_names_of_a_published_folder_stay_with_a_warning(tmp_path):
    trained("MixtralForCausalLM", tmp_path)

    result = ckpttools.convert(tmp_path / "base", tmp_path / "out", names="state-dict")

    assert_same_tensors(load_weights(tmp_path / "out"), load_weights(tmp_path / "base"))
    assert ["has the published names" in warning for warning in result.warnings] == [True]


@pytest.mark.parametrize("has_weights", [True, False])
def test_the_bases_own_spelling_wins_even_from_its_index_alone(tmp_path, has_weights):
    model = trained("LlavaForConditionalGeneration", tmp_path)
    base = tmp_path / "base"
    old = {k.replace("vision_tower.", "vision_tower.vision_model."): t for k, t in load_weights(base).items()}
    (base / "model.safetensors").unlink()
    (base / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(old, "model-1.safetensors")})
    )
    if has_weights:
        save_file(old, base / "model-1.safetensors")

    guided = ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=base)
    unguided = ckpttools.convert(tmp_path / "state.pt", tmp_path / "new", config_from=tmp_path / "config")

    assert_same_tensors(load_weights(tmp_path / "out"), old)
    assert_same_tensors(load(tmp_path / "out", type(model)).state_dict(), model.state_dict())
    assert [any("transformers 4" in note for note in result.notes) for result in (guided, unguided)] == [False, True]


def test_tensors_that_only_the_base_has_are_named_and_can_be_carried(tmp_path):
    trained("Qwen3MoeForCausalLM", tmp_path)
    edit_tensors(tmp_path / "base/model.safetensors", lambda tensors: tensors | {"mtp.fc.weight": torch.randn(2, 3)})
    source, base = tmp_path / "state.pt", tmp_path / "base"

    (warning,) = ckpttools.convert(source, tmp_path / "without", config_from=base).warnings
    ckpttools.convert(source, tmp_path / "with", config_from=base, fill_from_base=True)

    assert "mtp.fc.weight" in warning
    assert "--fill-from-base" in warning
    assert_same_tensors(load_weights(tmp_path / "with"), load_weights(base))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_routers_bias_stays_fp32_as_in_transformers(tmp_path, dtype):
    model = trained("DeepseekV3ForCausalLM", tmp_path)

    ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=tmp_path / "base", dtype=dtype)

    type(model).from_pretrained(tmp_path / "base", dtype=dtype).save_pretrained(tmp_path / "theirs")
    ours = load_weights(tmp_path / "out")
    assert_same_tensors(ours, load_weights(tmp_path / "theirs"))
    assert ours["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32


@pytest.mark.parametrize("name", [name for name in FAMILIES if name.startswith(("Mix", "Qwen", "Deep", "Granite"))])
def test_a_lora_on_all_linear_layers_and_experts_keeps_the_bases_names(tmp_path, name):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    targets = ["q_proj", "o_proj"] if name.startswith("Granite") else "all-linear"
    run = fine_tune(tmp_path, lora(targets, target_parameters=experts), build(name, sizes=FAMILIES[name]))

    run.merge_and_check()

    assert load_weights(run.output).keys() == load_weights(run.base).keys()


def test_a_lora_on_parts_of_a_fused_projection(tmp_path):
    model = build(name := "LaraMiniForCausalLM", sizes=FAMILIES[name])
    run = fine_tune(tmp_path, lora(["in_proj_z", "in_proj_a"]), model)

    run.merge_and_check()

    assert "model.layers.0.linear_attn.in_proj.weight" in load_weights(run.output)


def test_a_head_that_peft_stripped_of_its_scales_is_refused(tmp_path):
    model = build("DoryForCausalLM", sizes=dict(FAMILIES["DoryForCausalLM"]), tie_word_embeddings=True)
    run = fine_tune(tmp_path, lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), model)

    with pytest.raises(ckpttools.UnsupportedError, match=r"lacks lm_head\.logit_scale"):
        run.merge_and_check()


def test_files_that_count_each_half_of_a_layer(tmp_path):
    model = trained("DoryForCausalLM", tmp_path)

    def halved(name):
        if found := re.search(r"layers\.(\d)\.(self_attn|mlp|lambda_1|lambda_2)\b", name):
            module = {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}.get(found[2], "mixer")
            return name.replace(found[0], f"layers.{2 * int(found[1]) + (found[2] in ('mlp', 'lambda_2'))}.{module}")
        return name

    edit_tensors(tmp_path / "base/model.safetensors", lambda tensors: {halved(k): t for k, t in tensors.items()})
    assert_same_tensors(load(tmp_path / "base").state_dict(), model.state_dict())

    ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=tmp_path / "base")

    assert_same_tensors(load_weights(tmp_path / "out"), load_weights(tmp_path / "base"))


@pytest.mark.parametrize("added", [0, 3])
def test_vocab_size_counts_no_spare_rows(tmp_path, added):
    sizes = TEXT | {"cross_attention_layers": [1], "pad_token_id": 0}
    build("MllamaForCausalLM", sizes=sizes).config.save_pretrained(tmp_path / "config")
    config = read_json(tmp_path / "config/config.json") | {"architectures": ["MllamaForCausalLM"]}
    (tmp_path / "config/config.json").write_text(json.dumps(config))
    state = build("MllamaForCausalLM", sizes=sizes, vocab_size=VOCAB + added).state_dict()
    assert len(state["model.embed_tokens.weight"]) == VOCAB + added + 8
    torch.save(state, tmp_path / "state.pt")

    result = ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=tmp_path / "config")

    assert read_json(tmp_path / "out/config.json")["vocab_size"] == VOCAB + added
    assert len(result.warnings) == bool(added)


def test_a_resized_model_gets_its_spare_rows_back(tmp_path):
    model = build("MllamaForCausalLM", sizes=TEXT | {"cross_attention_layers": [1], "pad_token_id": 0})
    model.config.architectures = ["MllamaForCausalLM"]
    model.config.save_pretrained(tmp_path / "config")
    model.resize_token_embeddings(VOCAB + 3)
    torch.save(model.state_dict(), tmp_path / "state.pt")

    ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=tmp_path / "config")

    inputs = torch.arange(3, VOCAB + 3)[None]
    torch.testing.assert_close(load(tmp_path / "out", type(model))(inputs).logits, model(inputs).logits)


@pytest.mark.parametrize(
    ("name", "sizes", "saved"),
    [
        ("MoshiForCausalLM", TEXT | {"ffn_dim": 24}, EMBEDDING_AND_HEAD),
        (
            "UltrabertForMaskedLM",
            SIZES | {"pad_token_id": 0, "tie_word_embeddings": False},
            ["embed_tokens", "decoder"],
        ),
        ("ProphetNetForConditionalGeneration", PROPHETNET, ["lm_head"]),
    ],
)
def test_added_tokens_where_the_family_names_or_sizes_its_tables_apart(tmp_path, name, sizes, saved):
    model, ids = build(name, sizes=sizes), torch.arange(VOCAB + len(NEW_TOKENS) - 1, 3, -1)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    config = lora("all-linear", modules_to_save=saved)
    run = fine_tune(tmp_path, config, model, load_as=type(model), added=NEW_TOKENS, inputs=inputs)

    run.merge_and_check()


@pytest.mark.parametrize("added", [[], NEW_TOKENS])
def test_a_short_per_layer_table_grows_only_with_the_vocabulary(tmp_path, added):
    config = lora(modules_to_save=[*EMBEDDING_AND_HEAD, "embed_tokens_per_layer"])
    inputs = {"input_ids": torch.arange(VOCAB + len(added) - 1 if added else VOCAB - 5, 3, -1)[None]}
    run = fine_tune(tmp_path, config, build("Gemma3nForCausalLM", sizes=GEMMA_3N), added=added, inputs=inputs)

    merged = run.merge_and_check()

    assert merged.config.vocab_size_per_layer_input == (VOCAB + len(added) if added else VOCAB - 4)


def test_resizing_grows_a_short_per_layer_table(tmp_path):
    base = save_base(build("Gemma3nForCausalLM", sizes=GEMMA_3N), tmp_path / "base")

    ckpttools.resize_embeddings(base, tmp_path / "out", add_tokens=NEW_TOKENS)

    assert load(tmp_path / "out")(torch.tensor([[1, VOCAB + 2]])).logits.isfinite().all()


def test_a_classifier_on_a_tied_encoder_gets_no_language_head(tmp_path):
    config = lora(["query"], task_type="SEQ_CLS", modules_to_save=["word_embeddings"])
    run = fine_tune(tmp_path, config, build("BertForSequenceClassification"))

    run.merge_and_check()

    assert load_file(run.output / "model.safetensors").keys() == load_file(run.base / "model.safetensors").keys()


@pytest.mark.parametrize("indices", [[3, 7], {"embed_tokens": [3, 7]}])
def test_trainable_tokens_reach_a_tied_head(tmp_path, indices):
    run = fine_tune(tmp_path, lora(trainable_token_indices=indices), build(tie_word_embeddings=True))

    assert run.merge_and_check().config.tie_word_embeddings


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (build, {"init_lora_weights": "pissa"}),
        (build, {"init_lora_weights": "olora"}),
        (lambda: build("DeepseekV3ForCausalLM", sizes=FAMILIES["DeepseekV3ForCausalLM"]), {}),
    ],
)
def test_layer_replication_with_changed_bases_and_dense_first_layers(tmp_path, base, settings):
    config = lora(["o_proj"], layer_replication=[(0, 1), (0, 2)], **settings)
    run = fine_tune(tmp_path, config, base(), load_as=transformers.AutoModelForCausalLM)
    run.inputs["use_cache"] = False

    run.merge()

    assert run.check().config.num_hidden_layers == 3
