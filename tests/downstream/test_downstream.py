"""transformers 4 and llama.cpp's converter take what ckpt makes of trainings under transformers 5."""

import io
import os
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import transformers

import ckpttools
from tests.lora.runs import EMBEDDING_AND_HEAD, SIZES, build, edit_tensors, fine_tune, load, lora, shake

INSTALLED = Path(sys.prefix, "downstream")
pytestmark = pytest.mark.skipif(
    not any(INSTALLED.glob("complete-*")), reason=f"needs `tests/downstream/install {INSTALLED}`"
)

PIECES, ADDED = 320, ["<|user|>", "<|eot|>"]
TEXT = "<|user|>abc<|eot|>"
WIDE = SIZES | {"vocab_size": PIECES, "hidden_size": 32, "intermediate_size": 64, "num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 512}


def run_apart(*arguments):
    environment = os.environ | {"PYTHONPATH": str(INSTALLED / "libraries"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def publish(model, folder):
    """Save a base with a real SentencePiece model, which llama.cpp takes without knowing it by a hash."""
    generator, pieces = random.Random(0), io.BytesIO()
    lines = (" ".join("".join(generator.choices("abcdefgh", k=4)) for _ in range(8)) for _ in range(200))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=pieces, vocab_size=PIECES, model_type="bpe", byte_fallback=True
    )
    model.save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())
    transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def merged_with_tokens(folder):
    base = publish(build(sizes=WIDE, rope_parameters=YARN), folder / "base")
    config = lora("all-linear", modules_to_save=EMBEDDING_AND_HEAD)
    run = fine_tune(folder, config, base, load_as=transformers.LlamaForCausalLM, added=ADDED)
    run.merge()
    model = run.live.merge_and_unload()
    return run.output, model, run.inputs, {"token_embd.weight": model.model.embed_tokens.weight}


def converted_experts(folder):
    model = build("MixtralForCausalLM", sizes=WIDE, num_local_experts=4, rope_parameters={"rope_theta": 10_000.0})
    base = publish(model, folder / "base")
    shake(model.parameters(), 0.05)
    torch.save(model.state_dict(), folder / "trained.pt")
    ckpttools.convert(folder / "trained.pt", folder / "out", config_from=base)
    experts = model.model.layers[1].mlp.experts
    gate, up = experts.gate_up_proj.chunk(2, dim=1)
    wanted = {f"blk.1.ffn_{n}_exps.weight": t for n, t in {"gate": gate, "up": up, "down": experts.down_proj}.items()}
    return folder / "out", model, {"input_ids": torch.arange(3, 40)[None]}, wanted


def converted_vision_language(folder):
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
    text = WIDE | {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"], "rope_parameters": rope}
    settings = {"text_config": text, "vision_config": vision | {"image_size": 16, "patch_size": 8}}
    model = build("Gemma3ForConditionalGeneration", sizes=settings, mm_tokens_per_image=4, image_token_index=7)
    base = publish(model, folder / "base")
    # The published models were saved by transformers 4, whose tower has one more level.
    old_name = partial(re.sub, r"^vision_tower\.", "vision_tower.vision_model.")
    edit_tensors(base / "model.safetensors", lambda tensors: {old_name(name): t for name, t in tensors.items()})
    shake(model.parameters(), 0.05)
    torch.save(model.state_dict(), folder / "trained.pt")
    ckpttools.convert(folder / "trained.pt", folder / "out", config_from=base)
    inputs = {"input_ids": torch.tensor([[1, 7, 7, 7, 7, *range(20, 40)]]), "pixel_values": torch.randn(1, 3, 16, 16)}
    return (
        folder / "out",
        model,
        inputs,
        {"blk.1.ffn_up.weight": model.model.language_model.layers[1].mlp.up_proj.weight},
    )


@pytest.fixture(scope="module", params=[merged_with_tokens, converted_experts, converted_vision_language])
def case(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("case"))


def test_transformers_4_and_5_compute_the_same(case, tmp_path):
    output, model, inputs, _ = case
    torch.save((TEXT, inputs), tmp_path / "inputs.pt")

    run_apart(Path(__file__).with_name("old_transformers.py"), output, tmp_path / "inputs.pt", tmp_path / "result.pt")

    old, wanted = torch.load(tmp_path / "result.pt"), model(**inputs).logits
    assert old["release"].startswith("4.57")
    assert old["faults"] == []
    torch.testing.assert_close(old["logits"], wanted, atol=2e-4, rtol=0)
    torch.testing.assert_close(load(output, type(model))(**inputs).logits, wanted, atol=2e-4, rtol=0)
    assert old["ids"] == transformers.AutoTokenizer.from_pretrained(output).encode(TEXT, add_special_tokens=False)


def test_llama_cpp_converts_it(case, tmp_path, monkeypatch):
    output, model, _, wanted = case
    monkeypatch.syspath_prepend(INSTALLED / "llama.cpp/gguf-py")
    import gguf

    run_apart(
        INSTALLED / "llama.cpp/convert_hf_to_gguf.py", output, "--outtype", "f32", "--outfile", tmp_path / "m.gguf"
    )

    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    tensors, tokens = {t.name: t.data for t in reader.tensors}, reader.fields["tokenizer.ggml.tokens"].contents()
    for name, tensor in wanted.items():
        np.testing.assert_allclose(tensors[name], tensor.detach(), atol=1e-5)
    assert len(tokens) == len(model.get_input_embeddings().weight)
    assert tokens[PIECES:] == ADDED[: len(tokens) - PIECES]
