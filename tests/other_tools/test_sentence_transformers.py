"""sentence-transformers writes the folders, and loads what each command makes of them."""

import os
import shutil

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import ckpttools
from ckpttools import average, convert, diff, doctor, inspect, merge_lora, resize_embeddings
from tests.lora.runs import VOCAB, build, lora, make_tokenizer, save_base, shake
from tests.support import assert_same_tensors

TEXTS = ["w4 w5 w6", "w7 w8 w9"]


def make(folder, kind="dense", seed=0):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "<unk>"
    encoder = modules.Transformer(str(save_base(build("BertModel", seed=seed), folder / f"bert-{seed}", tokenizer)))
    width = encoder.auto_model.config.hidden_size
    chain = [encoder, modules.Pooling(width), modules.Dense(width, 6), modules.Normalize()]
    if kind == "router":
        chain[2] = modules.Router.for_query_document([modules.Dense(width, 6)], [modules.Dense(width, 6)])
    elif kind == "static":
        chain = [modules.StaticEmbedding(tokenizer, embedding_dim=width), chain[2]]
    model = SentenceTransformer(modules=chain, device="cpu")
    model.save(str(folder / f"model-{seed}"), create_model_card=False)
    return model.eval(), folder / f"model-{seed}"


def load(folder):
    return SentenceTransformer(str(folder), device="cpu").float()


@pytest.mark.parametrize("kind", ["dense", "router", "static"])
def test_every_module_is_inspected_cast_compared_and_averaged(tmp_path, kind):
    (model, folder), (other, other_folder) = make(tmp_path, kind), make(tmp_path, kind, seed=1)
    want = model.state_dict()

    convert(folder, tmp_path / "half", dtype="fp16", max_shard_size="2KB")
    average([folder, other_folder], tmp_path / "mean")

    assert len(inspect(folder).tensors) == len(ckpttools.load(folder)) == len(want)
    assert len(diff(folder, other_folder).different) == len(want)
    assert doctor(folder).findings == doctor(tmp_path / "half").findings == []
    assert_same_tensors(load(tmp_path / "half").state_dict(), {name: t.half().float() for name, t in want.items()})
    mean = {name: (want[name] + tensor) / 2 for name, tensor in other.state_dict().items()}
    assert_same_tensors(load(tmp_path / "mean").state_dict(), mean)


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda module: os.truncate(module / "model.safetensors", 200)])
def test_doctor_finds_damage_to_a_later_module(tmp_path, harm):
    folder = make(tmp_path)[1]
    harm(folder / "2_Dense")
    assert any(found.severity == "error" and "2_Dense" in found.message for found in doctor(folder).findings)


def test_a_resized_model_keeps_its_modules(tmp_path):
    model, folder = make(tmp_path)

    resize_embeddings(folder, tmp_path / "out", add_tokens=["<new>"])

    resized = load(tmp_path / "out")
    assert resized[0].auto_model.get_input_embeddings().num_embeddings == VOCAB + 1
    assert (resized.encode(TEXTS) == model.encode(TEXTS)).all()


@pytest.mark.parametrize("base", ["bert-0", "model-0"])
def test_a_merge_has_the_modules_that_were_trained_with_the_adapter(tmp_path, base):
    model = make(tmp_path)[0]
    model.add_adapter(lora(["query", "value"]))
    shake(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save(str(tmp_path / "adapter"), create_model_card=False)

    merge_lora(tmp_path / "adapter", tmp_path / base, tmp_path / "out")

    torch.testing.assert_close(load(tmp_path / "out").encode(TEXTS), model.encode(TEXTS), atol=1e-5, rtol=0)
