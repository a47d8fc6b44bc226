"""Quantised bases, against bitsandbytes itself."""

from pathlib import Path

import bitsandbytes.functional as bnb
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ckpttools import CkptError
from ckpttools.models.model import Model, Origin
from ckpttools.models.quantised.dequantise import dequantised
from ckpttools.tensors.dtypes import BY_NAME
from ckpttools.tensors.lazy import InMemory
from ckpttools.tensors.stream import peek
from tests.lora.runs import build, edit_json, edit_tensors, fine_tune, lora, read_json, save_base
from tests.support import bits, load_weights


def lazy(tensor):
    dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    return InMemory(tensor.reshape(-1).view(torch.uint8).numpy().view(dtype.carrier).reshape(tensor.shape), dtype)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_any_run_of_4_bit_weights_has_bitsandbytes_values(kind, nested, storage):
    torch.manual_seed(0)
    weight = torch.randn(130, 192, dtype=torch.bfloat16)
    codes, state = bnb.quantize_4bit(weight, quant_type=kind, compress_statistics=nested, quant_storage=storage)
    saved = {"w.weight": codes} | {f"w.weight.{key}": t for key, t in state.as_dict(packed=True).items()}
    model = Model({key: lazy(tensor) for key, tensor in saved.items()}, Origin("model", Path("base"), ()))
    tensors = dequantised(model).model.tensors
    # FP4 has a second zero, whose sign differs between bitsandbytes' kernels. Its saved table has +0.
    want = bnb.dequantize_4bit(codes, state).reshape(-1) + 0.0
    assert list(tensors) == ["w.weight"]
    assert peek(tensors["w.weight"], 0, len(want)).tobytes() == bits(want)[2]

    @given(st.integers(0, len(want) - 1), st.integers(1, 300))
    def check(start, count):
        part = want[start : start + count]
        assert peek(tensors["w.weight"], start, len(part)).tobytes() == bits(part)[2]

    check()


@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["4-bit", "8-bit"],
)
def test_qlora_merges_into_the_dequantised_base(tmp_path, settings):
    plain = save_base(build(hidden_size=64, intermediate_size=128), tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(**settings)
    quantised = transformers.LlamaForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
    save_base(quantised, tmp_path / "quantised")
    state = quantised.dequantize(torch.float32).state_dict()
    edit_tensors(plain / "model.safetensors", lambda tensors: {key: state[key].float() for key in tensors})
    run = fine_tune(tmp_path, lora(), plain, load_as=transformers.LlamaForCausalLM)
    run.base = tmp_path / "quantised"
    run.merge_and_check(verify=True)
    assert "quantization_config" not in read_json(run.output / "config.json")
    assert load_weights(run.output).keys() == load_weights(plain).keys()


def test_other_schemes_are_refused_by_config_or_by_tensors(run):
    path = run.base / "model.safetensors"
    edit_tensors(path, lambda tensors: {key: t.to(torch.float8_e4m3fn) for key, t in tensors.items()})
    with pytest.raises(CkptError, match=r"quantised \(.*full-precision"):
        run.merge()
    edit_json(run.base / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(CkptError, match=r"with hqq.*full-precision"):
        run.merge()
