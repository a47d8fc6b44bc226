"""`--fill-from-base` adds what a training dropped, and never changes what the trained model computes."""

import json

import pytest
import torch
import transformers

import ckpttools
from tests.lora.runs import build, edit_tensors, load, read_json, save_base, shake
from tests.support import assert_same_tensors, load_weights

T5 = {"vocab_size": 40, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
STORES_ITS_TIES = {
    "qwen": lambda: build("Qwen3ForCausalLM", tie_word_embeddings=True, num_key_value_heads=2),
    "t5": lambda: build("T5ForConditionalGeneration", sizes=T5),
    "bert": lambda: build("BertForMaskedLM"),
}


def train(model, folder):
    shake(model.parameters())
    model.save_pretrained(folder / "trained")
    return folder / "trained"


@pytest.mark.parametrize("is_stated", [True, False])
@pytest.mark.parametrize("family", STORES_ITS_TIES)
def test_the_bases_copy_of_a_tied_weight_is_not_missed(tmp_path, family, is_stated):
    model = STORES_ITS_TIES[family]()
    base = save_base(model, tmp_path / "base")
    edit_tensors(base / "model.safetensors", lambda _: model.state_dict())
    trained = train(model, tmp_path)
    for file in () if is_stated else (base / "config.json", trained / "config.json"):
        file.write_text(json.dumps({k: v for k, v in read_json(file).items() if k != "tie_word_embeddings"}))

    plain = ckpttools.convert(trained, tmp_path / "plain", config_from=base)
    ckpttools.convert(trained, tmp_path / "filled", config_from=base, fill_from_base=True)

    assert "--fill-from-base" not in " ".join(plain.warnings)
    assert_same_tensors(load_weights(tmp_path / "filled"), load_weights(trained))


def test_a_head_of_its_own_is_copied(tmp_path):
    base = save_base(build(), tmp_path / "base")

    ckpttools.convert(base, tmp_path / "out", exclude=["lm_head.*"], config_from=base, fill_from_base=True)

    assert_same_tensors(load_weights(tmp_path / "out"), load_weights(base))


def test_a_base_without_its_head_fills_under_the_models_prefix(tmp_path):
    model = build("GPT2LMHeadModel")
    base = save_base(model.transformer, tmp_path / "base")
    shake(model.transformer.h.parameters())
    model.save_pretrained(tmp_path / "trained")

    ckpttools.convert(
        tmp_path / "trained", tmp_path / "out", exclude=["*.wpe.*"], config_from=base, fill_from_base=True
    )

    assert_same_tensors(load(tmp_path / "out").state_dict(), model.state_dict())


def test_a_model_without_its_head_keeps_its_trained_weights(tmp_path):
    base = save_base(build("BertForMaskedLM"), tmp_path / "base")
    model = transformers.BertModel.from_pretrained(base)

    ckpttools.convert(train(model, tmp_path), tmp_path / "out", config_from=base, fill_from_base=True)

    assert_same_tensors(transformers.BertModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


@pytest.mark.parametrize(("prefix", "settings"), [("policy.", {}), ("", {"intermediate_size": 32})])
def test_a_base_that_does_not_line_up_is_refused(tmp_path, prefix, settings):
    base = save_base(build(), tmp_path / "base")
    torch.save({prefix + name: t for name, t in build(**settings).state_dict().items()}, tmp_path / "state.pt")

    with pytest.raises(ckpttools.MismatchError, match="cannot complete"):
        ckpttools.convert(tmp_path / "state.pt", tmp_path / "out", config_from=base, fill_from_base=True)


def test_a_classifier_does_not_miss_the_language_head(tmp_path):
    base = save_base(build(), tmp_path / "base")
    trained = train(transformers.LlamaForSequenceClassification.from_pretrained(base), tmp_path)

    assert not ckpttools.convert(trained, tmp_path / "out", config_from=base).warnings
