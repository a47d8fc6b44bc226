"""Merging into what bitsandbytes makes of a 16-bit base, against bitsandbytes and transformers themselves."""

import copy

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpttools
from ckpttools.models.quantised.linear_layers import table
from ckpttools.models.quantised.qlora import KINDS, round_trip
from ckpttools.tensors.stream import peek
from tests.lora.runs import build, edit_json, fine_tune, load, lora, save_base, shake
from tests.lora.test_quantised import lazy
from tests.quantised import making
from tests.support import assert_same_tensors
from tools import generate_linear_layers


def dequantised(codes, state):
    """Blocks run on from row to row. On a processor, bitsandbytes reads them back so only from a single row."""
    flat = copy.copy(state)
    flat.shape = torch.Size([1, state.shape.numel()])
    return bnb.dequantize_4bit(codes, flat).reshape(state.shape)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((700, 256), torch.bfloat16), ((260, 96), torch.float16), ((33, 34), torch.bfloat16)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_any_run_has_the_values_of_bitsandbytes(kind, shape, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * 0.02).to(dtype)
    weight[3] = 0
    codes, state = bnb.quantize_4bit(weight, quant_type=kind[:3], compress_statistics="double" in kind)
    want, tensor = dequantised(codes, state).reshape(-1), round_trip(lazy(weight), kind)

    def read(start, count):
        return torch.frombuffer(bytearray(peek(tensor, start, count).tobytes()), dtype=dtype)

    # fp4 has two codes for zero, which differ in their sign alone.
    assert torch.equal(read(0, len(want)), want)

    @settings(max_examples=15, derandomize=True, deadline=None)
    @given(st.integers(0, len(want) - 1), st.integers(1, 40_000))
    def check(start, count):
        part = want[start : start + count]
        assert torch.equal(read(start, len(part)), part)

    check()


def loaded_in_4_bits(folder, model_class, kind, skipped=None):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind[:3],
        bnb_4bit_use_double_quant="double" in kind,
        llm_int8_skip_modules=skipped,
    )
    return model_class.from_pretrained(folder, quantization_config=config, device_map="cpu", dtype=torch.bfloat16)


GPT2 = {"vocab_size": 40, "n_embd": 64, "n_layer": 1, "n_head": 2}
T5 = {"vocab_size": 40, "d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
QWEN = making.WIDE | {"num_key_value_heads": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


@pytest.mark.parametrize(
    ("class_name", "sizes", "skipped"),
    [
        ("LlamaForCausalLM", making.WIDE, None),
        ("LlamaForCausalLM", making.WIDE, ["down_proj", "model.layers.1"]),
        ("LlamaForSequenceClassification", making.WIDE, None),
        ("Qwen2MoeForCausalLM", QWEN | {"num_experts": 4}, None),
        ("GPT2LMHeadModel", {"sizes": GPT2}, None),
        ("BertForMaskedLM", making.WIDE, None),
        ("T5ForConditionalGeneration", {"sizes": T5}, None),
    ],
)
def test_the_weights_that_transformers_quantises_go_through_4_bits(tmp_path, class_name, sizes, skipped):
    model = build(class_name, **sizes).bfloat16()
    base = save_base(model, tmp_path / "base")
    want = model.state_dict()
    for name, module in loaded_in_4_bits(base, type(model), "nf4-double", skipped).named_modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            values = dequantised(module.weight.data, state)
            want[f"{name}.weight"] = values.T if class_name.startswith("GPT2") else values
    target = next(name for name, tensor in want.items() if ".0." in name and tensor.ndim == 2).removesuffix(".weight")
    peft.get_peft_model(load(base, type(model)), lora([target])).save_pretrained(tmp_path / "untrained")
    result = ckpttools.merge_lora(
        tmp_path / "untrained", base, tmp_path / "out", qlora="nf4-double", qlora_skip=skipped or ()
    )
    assert ["Every lora_B is zero" in warning for warning in result.warnings] == [True]
    assert_same_tensors(load(tmp_path / "out", type(model)).bfloat16().state_dict(), want)


def test_the_merge_computes_what_the_qlora_training_did(tmp_path):
    base = save_base(build(hidden_size=64, intermediate_size=128).bfloat16(), tmp_path / "base")
    seen = loaded_in_4_bits(base, transformers.LlamaForCausalLM, "nf4").dequantize(torch.bfloat16).float()
    run = fine_tune(tmp_path, lora(), base, load_as=transformers.LlamaForCausalLM)
    run.live = peft.get_peft_model(seen, lora()).eval()
    shake(parameter for parameter in run.live.parameters() if parameter.requires_grad)
    run.live.save_pretrained(run.adapter)
    run.merge_and_check(qlora="nf4", dtype="fp32", verify=True)
    run.merge(dtype="fp32", overwrite=True)
    with pytest.raises(AssertionError):
        run.check(atol=0.05)


def test_layers_of_an_unknown_family_are_named(tmp_path):
    run = fine_tune(tmp_path, lora())
    edit_json(run.base / "config.json", model_type="home_made", architectures=["HomeMadeForCausalLM"])
    (warning,) = run.merge(qlora="fp4").warnings
    assert "up_proj" in warning.partition("Not:")[0]
    assert warning.endswith("Not: embed_tokens.")


def test_options_that_cannot_apply_are_refused(tmp_path):
    run = fine_tune(tmp_path, lora())
    for options in ({"qlora": "int4"}, {"qlora_skip": ["lm_head"]}, {"qlora": "nf4", "qlora_skip": ["("]}):
        with pytest.raises(ckpttools.UsageError, match="--qlora"):
            run.merge(**options)
    run.base = making.fp8(tmp_path / "fp8").folder
    with pytest.raises(ckpttools.UsageError, match="quantised already"):
        run.merge(qlora="nf4")


def test_the_table_is_what_the_installed_libraries_say():
    assert table()["values"] == generate_linear_layers.describe_values()
    layers = generate_linear_layers.describe_layers(["DeepseekV3ForCausalLM", "GptOssForCausalLM", "OPTForCausalLM"])
    assert len(layers) == 3
    for model_type, kinds in layers.items():
        for kind, names in kinds.items():
            assert set() < set(names.split()) <= set(table()["layers"][model_type][kind].split())
