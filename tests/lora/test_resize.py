"""`ckpt resize-embeddings`, and reading and editing tokenizers without the tokenizers library."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from ckpttools import CkptError, resize_embeddings
from ckpttools.models.gather import loaded_files
from ckpttools.models.side_files import SideFiles
from ckpttools.models.tokenizer import token_ids
from tests.lora.runs import NEW_TOKENS, VOCAB, build, load, make_tokenizer, read_json, save_base
from tests.support import ckpt, ckpt_json, load_weights, opened

BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


@pytest.fixture
def base(tmp_path):
    return save_base(build(), tmp_path / "base")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", {}),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("PhiForCausalLM", {}),
        ("GPTNeoXForCausalLM", {}),
        ("BertForMaskedLM", {}),
        ("RobertaForMaskedLM", {}),
        ("DistilBertForMaskedLM", {}),
        ("BertForSequenceClassification", {}),
        ("ElectraForMaskedLM", {}),
        ("MambaForCausalLM", {}),
        ("RwkvForCausalLM", {}),
        ("BartForConditionalGeneration", BART),
    ],
)
def test_result_is_transformers_own_resize_with_exact_means(tmp_path, name, settings):
    model = build(name, **settings)
    base = save_base(model, tmp_path / "base", max_shard_size="8KB")
    resize_embeddings(base, tmp_path / "out", add_tokens=NEW_TOKENS, pad_to_multiple_of=16)
    old = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    model.resize_token_embeddings(VOCAB + 3, pad_to_multiple_of=16, mean_resizing=False)
    want = model.state_dict()
    for key, tensor in want.items():
        if len(tensor) != len(old[key]):
            tensor[VOCAB:] = old[key].mean(0)
    torch.testing.assert_close(load(tmp_path / "out", type(model)).state_dict(), want)
    assert load_weights(tmp_path / "out").keys() == load_weights(base).keys()


@pytest.mark.parametrize("spelling", [["<a>", "w5", "é b"], ["<a>", "--add-token", "w5", "--add-token", "é b"]])
def test_command_adds_tokens_in_order(base, tmp_path, spelling):
    status, report = ckpt_json("resize-embeddings", base, "--output", tmp_path / "out", "--add-token", *spelling)
    assert (status, report["vocab_size"]) == (0, VOCAB + 2)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("é b w5 <a>") == [VOCAB + 1, 5, VOCAB]


def test_command_needs_a_size(base, tmp_path):
    assert ckpt("resize-embeddings", base, "--output", tmp_path / "out").returncode == 2


def test_new_tokenizer_brings_its_special_tokens(base, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|eot|>", "pad_token": "<|pad|>"})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert resize_embeddings(base, tmp_path / "out", tokenizer=tmp_path / "tokenizer").warnings == []
    model = load(tmp_path / "out")
    assert (model.config.vocab_size, model.config.pad_token_id) == (VOCAB + 2, tokenizer.pad_token_id)
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id, 2]


def test_unrelated_tokenizer_is_warned_of(base, tmp_path):
    make_tokenizer(VOCAB - 4).save_pretrained(tmp_path / "tokenizer")
    assert "4 tokens" in resize_embeddings(base, tmp_path / "out", tokenizer=tmp_path / "tokenizer").warnings[0]


def test_spare_rows_are_used_and_cut_only_on_request(tmp_path):
    base = save_base(build(vocab_size=56), tmp_path / "base")
    assert resize_embeddings(base, tmp_path / "same", add_tokens=["<a>"]).details["vocab_size"] == 56
    with pytest.raises(CkptError, match="41 tokens"):
        resize_embeddings(tmp_path / "same", tmp_path / "cut", vocab_size=VOCAB)
    resize_embeddings(tmp_path / "same", tmp_path / "cut", vocab_size=VOCAB + 1)
    assert torch.equal(load(tmp_path / "cut").lm_head.weight, load(base).lm_head.weight[: VOCAB + 1])


def test_pad_id_whose_row_is_cut_is_dropped(tmp_path):
    base = save_base(build(vocab_size=48, pad_token_id=47), tmp_path / "base")
    model = load(resize_embeddings(base, tmp_path / "out", vocab_size=VOCAB).output)
    assert model.config.pad_token_id is model.generation_config.pad_token_id is None
    with pytest.raises(CkptError, match="no multiple"):
        resize_embeddings(base, tmp_path / "other", vocab_size=41, pad_to_multiple_of=8)


def test_bpe_merges_pass_through_unparsed(tmp_path):
    vocab = {token: index for index, token in enumerate(["a", "b", "ab", "merges", '"merges": [', "Ġ"])}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, [("a", "b")])))
    base = save_base(build(), tmp_path / "base", tokenizer)
    assert token_ids(loaded_files(opened(base))) == vocab
    resize_embeddings(base, tmp_path / "out", add_tokens=["<x>"], special=True)
    result = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert result.encode("ab<x>") == [2, 6]
    assert result.decode([2, 6], skip_special_tokens=True) == "ab"
    assert read_json(tmp_path / "out/tokenizer.json")["model"] == read_json(base / "tokenizer.json")["model"]

    (base / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes()[:-20])
    with pytest.raises(CkptError, match=r"tokenizer\.json is not valid JSON"):
        token_ids(loaded_files(opened(base)))


def test_sentencepiece_model_is_counted_and_a_tiktoken_file_is_not():
    short, long = b"\x0a\x0a\x0a\x03<s>\x15\0\0\0\0", b"\x0a\xcb\x01\x0a\xc8\x01" + b"x" * 200
    files = SideFiles({"tokenizer.model": short + long + b"\x12\x01\0", "added_tokens.json": b'{"<x>": 2}'})
    assert token_ids(files) == {"<s>": 0, "x" * 200: 1, "<x>": 2}
    assert token_ids(SideFiles({"tokenizer.model": b"IQ== 0\nIg== 1\n"})) == {}
