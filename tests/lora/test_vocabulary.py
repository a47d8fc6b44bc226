"""Added tokens: the number of rows, where they come from, tying, and the tokenizer that goes with them."""

import shutil

import peft
import pytest
import torch
import transformers

from ckpttools import CkptError
from tests.lora.runs import (
    EMBEDDING_AND_HEAD,
    NEW_TOKENS,
    VOCAB,
    build,
    edit_json,
    edit_tensors,
    fine_tune,
    load,
    lora,
    make_tokenizer,
    read_json,
    save_base,
)
from tests.support import load_weights

GROWN = VOCAB + len(NEW_TOKENS)
NEW_IDS = [VOCAB + 2, 5, VOCAB, VOCAB + 1]
NOT_SAVED = {"save_embedding_layers": False}
T5 = {
    "vocab_size": VOCAB,
    "d_model": 16,
    "d_kv": 4,
    "d_ff": 24,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}

# How the embeddings were trained, and whether a tied base is still tied afterwards.
TRAININGS = {
    "frozen": ({}, True),
    "both-saved": ({"modules_to_save": EMBEDDING_AND_HEAD}, False),
    "embedding-saved": ({"modules_to_save": ["embed_tokens"]}, False),
    "head-saved": ({"modules_to_save": ["lm_head"]}, False),
    "saved-and-kept-tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "lora-on-embedding": ({"target_modules": ["embed_tokens"]}, False),
    "lora-on-head": ({"target_modules": ["lm_head"]}, False),
    "dora-on-both": ({"target_modules": EMBEDDING_AND_HEAD, "use_dora": True}, False),
    "lora-kept-tied": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "trainable-tokens": ({"trainable_token_indices": NEW_IDS}, True),
    "trainable-tokens-by-name": ({"trainable_token_indices": {"embed_tokens": NEW_IDS}}, True),
}


def is_tied(model):
    shared = model.get_output_embeddings().weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    assert model.config.tie_word_embeddings == shared
    return shared


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("training", TRAININGS)
def test_rows_and_tying_follow_the_training(tmp_path, training, tied):
    settings, stays_tied = TRAININGS[training]
    run = fine_tune(tmp_path, lora(**settings), build(tie_word_embeddings=tied), added=NEW_TOKENS)
    if training.startswith("lora-") and not tied:
        # PEFT saves only the side that it targets.
        assert "untrained" in run.merge().warnings[0]
        untouched = run.live.get_input_embeddings() if training == "lora-on-head" else run.live.get_output_embeddings()
        untouched.weight[VOCAB:] = untouched.weight[:VOCAB].mean(0)
        merged = run.check()
    else:
        merged = run.merge_and_check(require_trained_rows=True)
    assert merged.config.vocab_size == len(transformers.AutoTokenizer.from_pretrained(run.output)) == GROWN
    assert is_tied(merged) == (tied and stays_tied)


@pytest.mark.parametrize(
    ("model", "settings", "stays_tied"),
    [
        ("BloomForCausalLM", {"target_modules": ["word_embeddings"]}, False),
        ("BloomForCausalLM", {"target_modules": ["dense"], "modules_to_save": ["word_embeddings"]}, False),
        ("BloomForCausalLM", {"target_modules": ["dense"], "modules_to_save": ["lm_head"]}, True),
        ("BloomForCausalLM", {"target_modules": ["lm_head"]}, True),
        ("PhiForCausalLM", {"modules_to_save": ["embed_tokens"]}, True),
        ("LlamaForCausalLM", {"target_modules": r".*\.embed_tokens"}, False),
    ],
)
def test_ensure_weight_tying_counts_only_where_peft_obeyed_it(tmp_path, model, settings, stays_tied):
    run = fine_tune(tmp_path, lora(ensure_weight_tying=True, **settings), build(model, tie_word_embeddings=True))
    assert is_tied(run.merge_and_check()) == stays_tied


def test_trainable_tokens_as_the_whole_adapter_are_the_only_source_of_rows(tmp_path):
    config = peft.TrainableTokensConfig(token_indices=NEW_IDS)
    run = fine_tune(tmp_path, config, build(tie_word_embeddings=True), added=NEW_TOKENS, save=NOT_SAVED)
    assert is_tied(run.merge_and_check(require_trained_rows=True))


@pytest.mark.parametrize(("base_rows", "rows"), [(VOCAB, 48), (56, 56), (56, GROWN)], ids=["padded", "roomy", "shrunk"])
def test_size_comes_from_the_adapter_not_the_tokenizer(tmp_path, base_rows, rows):
    run = fine_tune(tmp_path, lora(), build(vocab_size=base_rows), added=NEW_TOKENS, rows=rows)
    assert run.merge_and_check().config.vocab_size == rows


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("PhiForCausalLM", {}),
        ("PhiForCausalLM", {"modules_to_save": ["lm_head"]}),
        ("GPTNeoXForCausalLM", {"modules_to_save": ["embed_in", "lm_head"]}),
        ("BertForMaskedLM", {"bias": "all"}),
        ("BertForMaskedLM", {"modules_to_save": ["word_embeddings", "decoder"]}),
        ("RobertaForMaskedLM", {"modules_to_save": ["lm_head"]}),
        ("BloomForCausalLM", {"modules_to_save": ["word_embeddings"]}),
    ],
)
def test_heads_with_biases_and_other_names(tmp_path, model, settings):
    config = lora(r".*\.(q_proj|query|query_key_value)", **settings)
    assert fine_tune(tmp_path, config, build(model), added=NEW_TOKENS).merge_and_check().config.vocab_size == GROWN


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": NEW_IDS}])
@pytest.mark.parametrize("model", ["T5", "Bart"])
def test_encoder_decoder_shares_one_embedding(tmp_path, model, settings):
    bart = {
        "vocab_size": VOCAB,
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    base = build(f"{model}ForConditionalGeneration", sizes=T5 if model == "T5" else bart)
    run = fine_tune(tmp_path, lora(r".*\.(q|q_proj)", **settings), base, added=NEW_TOKENS)
    assert run.merge_and_check().config.vocab_size == GROWN


def test_encoder_and_decoder_embeddings_trained_apart_are_refused(tmp_path):
    run = fine_tune(tmp_path, lora(["embed_tokens"]), build("T5ForConditionalGeneration", sizes=T5))
    with pytest.raises(CkptError, match="encoder's and the decoder's embedding apart"):
        run.merge()


def test_rows_that_nobody_saved_are_the_mean_with_a_warning_or_a_refusal(tmp_path):
    run = fine_tune(tmp_path, lora(), build("PhiForCausalLM"), added=NEW_TOKENS, save=NOT_SAVED)
    with pytest.raises(CkptError, match="rows of 3 tokens") as caught:
        run.merge(require_trained_rows=True)
    assert caught.value.code == "untrained_rows"
    assert not run.output.exists()

    (warning,) = run.merge(verify=True).warnings
    assert all(word in warning for word in (str(VOCAB), str(GROWN), "untrained", "modules_to_save"))
    base, merged = load_weights(run.base), load_weights(run.output)
    for name in ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"):
        torch.testing.assert_close(merged[name], torch.cat([base[name], *[base[name].mean(0, keepdim=True)] * 3]))


def test_warning_names_the_one_side_that_was_not_saved(tmp_path):
    run = fine_tune(tmp_path, lora(modules_to_save=["embed_tokens"]), added=NEW_TOKENS, save=NOT_SAVED)
    assert "(from id 40) in the head." in run.merge().warnings[0]


def test_tokens_beyond_the_adapters_rows_are_added_after_its_update(tmp_path):
    run = fine_tune(tmp_path, lora(["embed_tokens", "lm_head"]), added=NEW_TOKENS[:1])
    make_tokenizer(GROWN).save_pretrained(run.adapter)
    assert "2 tokens (from id 41)" in run.merge(verify=True).warnings[0]
    assert load(run.output).config.vocab_size == GROWN


def test_tokens_that_the_base_never_had_rows_for_do_not_grow_it(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    base = save_base(build(), tmp_path / "base", tokenizer)
    run = fine_tune(
        tmp_path, lora(), base, load_as=transformers.LlamaForCausalLM, inputs={"input_ids": torch.tensor([[4]])}
    )
    assert "base's own tokenizer" in run.merge(require_trained_rows=True).warnings[0]
    run.check()


def test_pad_id_follows_the_tokenizer_in_both_configs(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "w5"
    base = save_base(build(pad_token_id=0), tmp_path / "base", tokenizer)
    merged = fine_tune(tmp_path, lora(), base, load_as=transformers.LlamaForCausalLM).merge_and_check()
    assert merged.config.pad_token_id == merged.generation_config.pad_token_id == 5


def test_gemma_4s_second_table_grows_too(tmp_path):
    sizes = {"num_key_value_heads": 1, "head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 4}
    base = build("Gemma4ForCausalLM", vocab_size_per_layer_input=VOCAB, **sizes)
    config = lora(["q_proj"], modules_to_save=[*EMBEDDING_AND_HEAD, "embed_tokens_per_layer"])
    run = fine_tune(tmp_path, config, base, added=NEW_TOKENS)
    run.merge_and_check()
    run.configure(modules_to_save=EMBEDDING_AND_HEAD)
    edit_tensors(run.weights, lambda tensors: {key: t for key, t in tensors.items() if "per_layer" not in key})
    assert "in the model.embed_tokens_per_layer.weight" in run.merge(overwrite=True, verify=True).warnings[0]


def test_new_tokens_for_an_embedding_of_unknown_name_are_refused(run):
    edit_tensors(run.base / "model.safetensors", lambda t: {key.replace("embed_tokens", "own"): t[key] for key in t})
    make_tokenizer(GROWN).save_pretrained(run.adapter)
    with pytest.raises(CkptError, match="no embedding that ckpt knows"):
        run.merge()


def test_tokenizer_saved_elsewhere(tmp_path):
    run = fine_tune(tmp_path, lora(modules_to_save=EMBEDDING_AND_HEAD), added=NEW_TOKENS)
    (tmp_path / "elsewhere").mkdir()
    for path in run.adapter.glob("tokenizer*"):
        shutil.move(path, tmp_path / "elsewhere")
    assert "--tokenizer" in run.merge(dry_run=True).warnings[0]
    run.merge_and_check(tokenizer=tmp_path / "elsewhere")
    assert len(transformers.AutoTokenizer.from_pretrained(run.output)) == GROWN


def test_old_releases_save_each_trained_matrix_once_in_a_bin_file(tmp_path):
    config = lora(modules_to_save=EMBEDDING_AND_HEAD)
    save = NOT_SAVED | {"safe_serialization": False}
    run = fine_tune(tmp_path, config, build(tie_word_embeddings=True), added=NEW_TOKENS, save=save)
    (run.adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 3, "lora_alpha": 5}')
    run.configure(modules_to_save=EMBEDDING_AND_HEAD)
    assert not is_tied(run.merge_and_check())


def test_chat_template_and_special_tokens_reach_every_config(tmp_path):
    run = fine_tune(tmp_path, lora(), added=NEW_TOKENS)
    (run.base / "chat_template.jinja").write_text("the base's")
    (run.base / "vocab.json").write_text("{}")
    (run.adapter / "chat_template.jinja").write_text("the adapter's")
    edit_json(
        run.adapter / "tokenizer_config.json",
        eos_token="<|eot|>",
        pad_token={"__type": "AddedToken", "content": "<|pad|>"},
    )
    merged = run.merge_and_check()
    assert (merged.config.eos_token_id, merged.config.pad_token_id) == (VOCAB + 1, VOCAB + 2)
    assert (merged.generation_config.eos_token_id, merged.generation_config.pad_token_id) == ([VOCAB + 1, 2], VOCAB + 2)
    assert transformers.AutoTokenizer.from_pretrained(run.output).chat_template == "the adapter's"
    assert not (run.output / "vocab.json").exists()


def test_eos_token_option_and_the_bases_template_when_the_adapter_has_none(tmp_path):
    run = fine_tune(tmp_path, lora(), added=NEW_TOKENS)
    edit_json(run.base / "tokenizer_config.json", chat_template="the base's")
    run.merge(eos_token="<|user|>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.output)
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<|user|>", "the base's")
    assert read_json(run.output / "generation_config.json")["eos_token_id"] == [VOCAB, 2]


def test_frozen_copy_exposes_another_base_of_the_same_shape(tmp_path):
    run = fine_tune(tmp_path, lora(modules_to_save=EMBEDDING_AND_HEAD), added=NEW_TOKENS)
    save_base(build(seed=1), run.base)
    with pytest.raises(CkptError, match=r"frozen copy of model.embed_tokens.weight.*--trust-base"):
        run.merge()
    assert run.merge(trust_base=True).details["vocab_size"] == GROWN


def test_embedding_and_head_of_different_sizes_are_refused(tmp_path):
    run = fine_tune(tmp_path, lora(), added=NEW_TOKENS)
    edit_tensors(run.weights, lambda tensors: {k: t[:-1] if "lm_head" in k else t for k, t in tensors.items()})
    with pytest.raises(CkptError, match=r"43 rows for model.embed_tokens.weight but 42 rows for lm_head"):
        run.merge()
