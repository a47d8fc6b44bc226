"""Each scheme's values, bit for bit, against its library or against an independent packing of known weights."""

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import ckpttools
from ckpttools.tensors import packed
from ckpttools.tensors.dtypes import BY_NAME, FLOAT32
from ckpttools.tensors.lazy import InMemory
from ckpttools.tensors.stream import peek
from tests.lora.runs import build, edit_json, edit_tensors, load, read_json
from tests.quantised import making
from tests.quantised.libraries import their
from tests.support import assert_same_tensors, load_weights


def converted(model, dtype="fp32"):
    output = model.folder.parent / dtype
    assert not ckpttools.convert(model.folder, output, dtype=dtype).warnings
    assert "quantization_config" not in read_json(output / "config.json")
    return output


def check(model):
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        output = converted(model, name)
        # Adding zero makes the two zeros one.
        got, want = ({k: t + 0 for k, t in side.items()} for side in (load_weights(output), model.in_dtype(dtype)))
        assert_same_tensors(got, want)
        assert read_json(output / "config.json")["dtype"] == str(dtype).removeprefix("torch.")
    report = ckpttools.doctor(model.folder)
    assert [*report.findings, *report.warnings] == []
    return load(output)


@pytest.mark.parametrize(
    "options",
    [{}, {"block": None}, {"block": (16, 32), "scale_dtype": torch.bfloat16}, {"scale_dtype": torch.float8_e8m0fnu}],
    ids=["blocks", "one scale", "bf16 scales", "ue8m0"],
)
def test_fp8_is_what_transformers_loads(tmp_path, options):
    model = making.fp8(tmp_path / "fp8", **options)
    check(model)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.LlamaForCausalLM.from_pretrained(model.folder, dtype="float32", quantization_config=config)
    assert_same_tensors(load_weights(tmp_path / "fp32"), theirs.state_dict())


def test_fp8_blocks_at_the_edges_may_be_short(tmp_path):
    """96 rows have two blocks of 64, which dividing the shapes would take for two of 48."""
    check(making.fp8(tmp_path / "fp8", block=(64, 64)))


def test_fused_fp8_experts_come_out_under_their_published_names(tmp_path):
    def chosen(_, tensor):
        return tensor.ndim == 3

    mixtral = build("MixtralForCausalLM", **making.WIDE, **making.EXPERTS)
    model = making.fp8(tmp_path / "fp8", (64, 32), model=mixtral, chosen=chosen, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj_scale_inv" in load_file(model.file)
    output = converted(model)
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in load_weights(output)
    assert_same_tensors(load(output).state_dict(), model.in_dtype(torch.float32))


@pytest.mark.parametrize("scale_name", ["weight_scale_inv", "scale"])
@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_fp4_and_mxfp8_with_powers_of_two_are_transformers_values(tmp_path, dtype, scale_dtype, scale_name):
    torch.manual_seed(0)
    codes = torch.randint(-128, 128, (5, 64)).to(dtype)
    scales = torch.randint(110, 130, (5, 4 if dtype is torch.int8 else 2), dtype=torch.uint8).view(scale_dtype)
    stored = {"w.weight": codes, f"w.{scale_name}": scales, "w.activation_scale": torch.ones(())}
    save_file(stored, tmp_path / "in.safetensors")
    result = ckpttools.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", dtype="fp32")
    want = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), {"w.weight": want})
    assert any("w.activation_scale" in note for note in result.notes)


def test_mxfp4_is_what_transformers_loads(tmp_path):
    model = making.mxfp4(tmp_path / "mxfp4")
    config = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.GptOssForCausalLM.from_pretrained(model.folder, dtype="bfloat16", quantization_config=config)
    assert_same_tensors(check(model).state_dict(), theirs.float().state_dict())


def preset(name, *targets, **changes):
    scheme = preset_name_to_scheme(name, list(targets or ["Linear"])).model_dump()
    return scheme | {"weights": scheme["weights"] | changes}


COMPRESSED = {
    "fp8 tensor": [preset("FP8")],
    "fp8 channel": [preset("FP8_DYNAMIC")],
    "fp8 short blocks": [preset("FP8_BLOCK", block_structure=[64, 64])],
    "int8": [preset("W8A8")],
    "int8 asymmetric": [preset("W8A8", symmetric=False)],
    "int4 in bytes": [preset("W4A8", group_size=32)],
    "4 bits": [preset("W4A16", group_size=32)],
    "4 bits asymmetric": [preset("W4A16_ASYM", group_size=32)],
    "8 bits": [preset("W8A16", strategy="channel", group_size=None, symmetric=False)],
    "2 bits": [preset("W4A16_ASYM", group_size=16, num_bits=2)],
    "nvfp4": [preset("NVFP4")],
    "mxfp4": [preset("MXFP4A16")],
    "mxfp8": [preset("MXFP8A16")],
    "mixed": [
        preset("FP8_DYNAMIC", "re:.*self_attn.*proj"),
        preset("NVFP4A16", "re:.*gate_proj"),
        preset("W4A16", "re:.*up_proj", group_size=32),
        preset("W4A16", "re:.*down_proj", group_size=32, num_bits=8),
    ],
}


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors_has_its_librarys_values(tmp_path, case):
    model = making.compressed(tmp_path / "model", *COMPRESSED[case])
    assert len(model.weights) == 14
    check(model)


@pytest.mark.parametrize("groups", [[], [preset("FP8")]], ids=["alone", "with weights"])
def test_scales_of_the_attention_cache_are_left_out_and_named(tmp_path, groups):
    model = making.compressed(tmp_path / "model", *groups, cache={"num_bits": 8, "type": "float", "strategy": "tensor"})
    assert "model.layers.0.self_attn.k_scale" in load_file(model.file)
    check(model)
    notes = ckpttools.convert(model.folder, tmp_path / "out", dtype="bf16").notes
    assert any("only the quantised model needs" in note for note in notes)


def test_ignored_layers_stay_as_they_are_and_scales_may_lie_in_other_shards(tmp_path):
    model = making.compressed(tmp_path / "whole", preset("W4A16", group_size=32), ignore=["lm_head", "re:.*layers.0.*"])
    assert len(model.weights) == 7
    model.folder = ckpttools.convert(model.folder, tmp_path / "shards", max_shard_size="2kB").output
    check(model)


def test_packed_rows_may_end_within_a_word(tmp_path):
    group = preset("W4A16_ASYM", strategy="channel", group_size=None)
    check(making.compressed(tmp_path / "model", group, intermediate_size=21))


def test_reordered_columns_of_older_compressed_tensors_keep_their_groups(tmp_path):
    def pack(name, weight):
        codes, zeros, scales, groups, values = making.integers(weight, 4, 32, shuffled=True)
        parts = {"packed": making.words(codes.T, 4), "zero_point": making.words(zeros, 4).T, "scale": scales.T}
        parts |= {"g_idx": groups, "shape": torch.tensor(weight.shape)}
        return {f"{name}_{key}": tensor for key, tensor in parts.items()}, values

    group = {"weights": {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}}
    stated = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}
    check(making.quantised(tmp_path / "model", stated, pack))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bits": 2, "desc_act": True},
        {"bits": 8, "group_size": -1},
        {"group_size": 64, "checkpoint_format": "gptq_v2"},
    ],
    ids=str,
)
def test_gptq_has_the_values_of_gptqmodel(tmp_path, options):
    model = making.gptq(tmp_path / "gptq", **options)
    check(model)
    stated = read_json(model.folder / "config.json")["quantization_config"]
    theirs = their("gptqmodel.utils.model_dequant").convert_gptq_file(model.file, torch.float32, stated, "cpu")
    assert_same_tensors(load_weights(tmp_path / "fp32"), theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"sym": False, "meta": {"quantizer": ["optimum:2.0.0", "gptqmodel:2.2.0"]}},
        {"format": "gptq_v2", "dynamic": {".*down_proj": {"bits": 8}}},
    ],
    ids=["zeros that borrow", "other bits in some layers"],
)
def test_gptq_has_the_values_that_were_packed(tmp_path, options):
    check(making.gptq(tmp_path / "gptq", **options))


def test_gptq_gives_gpt2_its_inputs_first_again(tmp_path):
    gpt2 = build("GPT2LMHeadModel", sizes={"vocab_size": 40, "n_embd": 32, "n_layer": 1, "n_head": 2})
    check(making.gptq(tmp_path / "gptq", model=gpt2, is_conv1d=True))


def test_autogptqs_settings_file_and_empty_biases_are_used_up(tmp_path):
    model = making.gptq(tmp_path / "gptq")
    (model.folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    edit_json(model.folder / "config.json", quantization_config=None)
    biases = {name.replace("weight", "bias"): torch.zeros(len(model.plain[name])) for name in model.weights}
    edit_tensors(model.file, lambda tensors: tensors | biases)
    check(model)
    assert not (tmp_path / "bf16/quantize_config.json").exists()


def test_awq_has_the_values_of_autoawq(tmp_path):
    check(making.awq(tmp_path / "awq"))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_any_run_of_scaled_fields_is_that_of_the_whole(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    rng, bits = np.random.default_rng(draw(0, 9)), 1 << draw(0, 3)
    words = rng.integers(-(2**31), 2**31, (draw(1, 3), draw(1, 7), draw(1, 3)), np.int32)
    fields = (words[..., None] >> np.arange(0, 32, bits) & (1 << bits) - 1).reshape(*words.shape[:2], -1)
    table, block = rng.random(256, np.float32), (draw(1, 8), draw(1, 20))
    scales, zeros = rng.random((2, *packed.grid_shape(fields.shape, block)), np.float32)
    groups = rng.integers(0, scales.shape[-1], fields.shape[-1]) if draw(0, 1) else None
    columns = np.arange(fields.shape[-1]) // block[1] if groups is None else groups
    scale, zero = (grid[:, np.arange(fields.shape[1]) // block[0]][..., columns] for grid in (scales, zeros))
    want = ((table[fields] - zero) * scale).reshape(-1)
    values = packed.LookedUp(packed.Unpacked(InMemory(words, BY_NAME["int32"]), bits), table)
    tensor = packed.BlockScaled(values, InMemory(scales, FLOAT32), block, InMemory(zeros, FLOAT32), groups)
    start = draw(0, len(want) - 1)
    count = draw(1, len(want) - start)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "_STEP_ELEMENTS", draw(1, 200))
        assert peek(tensor, start, count).tobytes() == want[start : start + count].tobytes()
