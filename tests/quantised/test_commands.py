"""What each command does with a quantised model: merging, keeping the codes, and never casting a scale alone."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckpttools
from tests.lora.runs import NEW_TOKENS, build, edit_json, edit_tensors, fine_tune, load, lora, read_json, save_base
from tests.quantised import making
from tests.quantised.test_schemes import preset
from tests.support import assert_same_tensors, load_weights

UP = "model.layers.0.mlp.up_proj"
MAKERS = {
    "fp8": making.fp8,
    "gptq": making.gptq,
    "awq": making.awq,
    "nvfp4": lambda folder: making.compressed(folder, preset("NVFP4")),
}


def trained_on(model, config, load_as=transformers.AutoModelForCausalLM, **options):
    folder = model.folder.parent
    run = fine_tune(folder, config, making.plain_folder(model, folder / "plain"), load_as=load_as, **options)
    run.base = model.folder
    return run


def settings_of(folder):
    return read_json(folder / "config.json").get("quantization_config")


def assert_codes_are_kept(model, output, changed):
    before, after = load_file(model.file), load_weights(output)
    assert_same_tensors(
        *({k: t for k, t in side.items() if not any(map(k.count, changed))} for side in (after, before))
    )
    assert settings_of(output) == settings_of(model.folder)


@pytest.mark.parametrize("scheme", MAKERS)
def test_a_merge_is_computed_in_fp32_and_rounded_once(tmp_path, scheme):
    model = MAKERS[scheme](tmp_path / "base")
    run = trained_on(model, lora(["q_proj", "down_proj"]))
    run.merge_and_check(dtype="fp32", verify=scheme == "gptq")
    assert settings_of(run.output) is None
    ckpttools.merge_lora(run.adapter, run.base, tmp_path / "usual")
    usual = model.plain["model.norm.weight"].dtype
    assert_same_tensors(load_weights(tmp_path / "usual"), {k: t.to(usual) for k, t in load_weights(run.output).items()})


def test_peft_merges_other_kinds_of_adapter_into_the_dequantised_base(tmp_path):
    run = trained_on(making.awq(tmp_path / "base"), peft.LoHaConfig(r=2, target_modules=["q_proj"]))
    run.merge_and_check(dtype="fp32")


@pytest.mark.parametrize("scheme", ["fp8", "gptq", "awq"])
def test_a_lora_on_fused_experts_reaches_quantised_experts_that_are_stored_apart(tmp_path, scheme):
    qwen = build("Qwen3MoeForCausalLM", **making.WIDE, **making.EXPERTS, moe_intermediate_size=32)
    model = MAKERS[scheme](tmp_path / "base", model=qwen)
    run = trained_on(model, lora([], target_parameters=["experts.gate_up_proj", "experts.down_proj"]))
    run.merge_and_check(dtype="fp32")
    assert load_weights(run.output).keys() == model.plain.keys()


def test_a_lora_on_attention_alone_leaves_quantised_experts_as_they_are(tmp_path):
    mixtral = build("MixtralForCausalLM", **making.WIDE, **making.EXPERTS)
    model = making.fp8(tmp_path / "base", model=mixtral, chosen=lambda name, _: ".experts." in name)
    run = trained_on(model, lora())
    run.merge(dtype="fp32")
    assert_codes_are_kept(model, run.output, ["self_attn", "norm", "embed_tokens", "lm_head", ".gate."])
    run.output = ckpttools.convert(run.output, tmp_path / "plain-merge", dtype="fp32").output
    run.check()


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        lora(["lm_head"], modules_to_save=["up_proj"]),
        lora(["lm_head"], layer_replication=[(0, 2), (1, 2)]),
    ],
    ids=["DoRA", "a saved module", "copied layers"],
)
def test_every_kind_of_change_to_a_quantised_layer_dequantises(tmp_path, config):
    run = trained_on(making.gptq(tmp_path / "base", desc_act=True), config)
    run.merge_and_check(dtype="fp32")
    assert settings_of(run.output) is None


def test_a_head_that_a_merge_unties_is_not_taken_for_quantised(tmp_path):
    tied = build(**making.WIDE, tie_word_embeddings=True)
    model = making.fp8(tmp_path / "base", model=tied)
    run = trained_on(model, lora(["embed_tokens"]))
    run.merge(dtype="fp32")
    assert settings_of(run.output) == settings_of(model.folder)
    run.check()


def test_a_lora_on_gpt_oss_experts_dequantises_them(tmp_path):
    run = trained_on(making.mxfp4(tmp_path / "base"), lora(target_parameters=["1.mlp.experts.down_proj"]))
    run.merge_and_check(dtype="fp32")
    assert settings_of(run.output) is None


def test_gpt_oss_keeps_its_blocks_under_loras_on_attention_and_new_tokens(tmp_path):
    model = making.mxfp4(tmp_path / "base")
    run = trained_on(model, lora(), added=NEW_TOKENS)
    assert run.merge(verify=True).details["verified"]
    changed = ["q_proj.weight", "v_proj.weight", "embed_tokens", "lm_head"]
    assert_codes_are_kept(model, run.output, changed)
    ckpttools.merge_lora([run.adapter] * 2, run.base, tmp_path / "sum", weight=[0.5, 0.5])
    assert_codes_are_kept(model, tmp_path / "sum", changed)


@pytest.mark.parametrize("scheme", MAKERS)
def test_a_dtype_does_not_reach_the_scales_that_a_merge_keeps(tmp_path, scheme):
    model = MAKERS[scheme](tmp_path / "base")
    run = trained_on(model, lora(["lm_head"]))
    run.merge(dtype="bf16")
    assert_codes_are_kept(model, run.output, ["lm_head", "norm", "embed_tokens"])
    ckpttools.merge_lora(run.adapter, run.base, tmp_path / "kept", dtype="fp32")
    run.output = ckpttools.convert(tmp_path / "kept", tmp_path / "plain-merge", dtype="fp32").output
    run.check()


def test_a_new_head_that_a_loader_would_take_for_quantised_dequantises_the_base(tmp_path):
    config = lora(["embed_tokens"], task_type="SEQ_CLS")
    run = trained_on(making.fp8(tmp_path / "base"), config, transformers.LlamaForSequenceClassification)
    run.merge(dtype="fp32")
    assert settings_of(run.output) is None
    run.check()


def test_without_a_dtype_convert_and_resize_copy_the_codes(tmp_path):
    model = making.gptq(tmp_path / "base")
    ckpttools.convert(model.folder, tmp_path / "copy", max_shard_size="20kB")
    assert_codes_are_kept(model, tmp_path / "copy", [])
    ckpttools.resize_embeddings(model.folder, tmp_path / "resized", vocab_size=48)
    assert_codes_are_kept(model, tmp_path / "resized", ["embed_tokens", "lm_head"])


def test_a_packed_head_is_resized_only_with_a_dtype(tmp_path):
    model = making.compressed(tmp_path / "base", preset("W4A16", group_size=32), ignore=[])
    with pytest.raises(ckpttools.UnsupportedError, match=r"lm_head.*--dtype bf16"):
        ckpttools.resize_embeddings(model.folder, tmp_path / "out", vocab_size=48)
    ckpttools.resize_embeddings(model.folder, tmp_path / "out", vocab_size=48, dtype="fp32")
    assert torch.equal(load(tmp_path / "out").lm_head.weight[:40], model.plain["lm_head.weight"])


def test_without_a_config_names_stay_and_only_plain_schemes_are_cast(tmp_path):
    model = making.fp8(tmp_path / "fp8")
    ckpttools.convert(model.file, tmp_path / "fp8.safetensors", dtype="bf16")
    assert_same_tensors(load_file(tmp_path / "fp8.safetensors"), model.in_dtype(torch.bfloat16))
    for scheme in ("gptq", "nvfp4"):
        model = MAKERS[scheme](tmp_path / scheme)
        with pytest.raises(ckpttools.UnsupportedError, match=r"no config\.json"):
            ckpttools.convert(model.file, tmp_path / "out", dtype="bf16")
        with pytest.raises(ckpttools.UnsupportedError, match="cannot be averaged"):
            ckpttools.average([model.file, model.file], tmp_path / "out")
        ckpttools.convert(model.folder, tmp_path / f"{scheme}.safetensors", dtype="bf16")
        assert load_file(tmp_path / f"{scheme}.safetensors").keys() == model.plain.keys()


def test_experts_are_not_renamed_apart_from_their_scales(tmp_path):
    mixtral = build("MixtralForCausalLM", **making.WIDE, **making.EXPERTS)
    model = making.fp8(tmp_path / "base", model=mixtral, save_original_format=False)
    edit_json(model.folder / "config.json", quantization_config=None)
    ckpttools.convert(model.folder, tmp_path / "out")
    assert_codes_are_kept(model, tmp_path / "out", [])


def test_a_weight_is_excluded_whole_or_not_at_all(tmp_path):
    model = making.gptq(tmp_path / "base")
    with pytest.raises(ckpttools.MismatchError, match=r"without .*g_idx"):
        ckpttools.convert(model.folder, tmp_path / "out", dtype="bf16", exclude=["*.g_idx"])
    ckpttools.convert(model.folder, tmp_path / "out", dtype="bf16", exclude=["*.mlp.*"])
    assert set(load_weights(tmp_path / "out")) == {name for name in model.plain if ".mlp." not in name}


@pytest.mark.parametrize("scale", ["w.weight_scale_inv", "w.scale_weight", "w.weight._scale"])
def test_a_scale_that_nothing_explains_is_not_cast(tmp_path, scale):
    codes = {} if "inv" in scale else {"w.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}
    save_file(codes | {scale: torch.rand(1, 1)}, tmp_path / "in.safetensors")
    with pytest.raises(ckpttools.UnsupportedError, match=scale):
        ckpttools.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", dtype="bf16")


def test_a_borrowed_config_does_not_call_trained_weights_quantised(tmp_path):
    model = making.fp8(tmp_path / "base")
    torch.save(model.plain, tmp_path / "trained.pt")
    ckpttools.convert(tmp_path / "trained.pt", tmp_path / "out", config_from=model.folder)
    assert settings_of(tmp_path / "out") is None


@pytest.mark.parametrize("bits", [4, 8])
def test_convert_dequantises_bitsandbytes_as_transformers_does(tmp_path, bits):
    gpt2 = build("GPT2LMHeadModel", sizes={"vocab_size": 40, "n_embd": 64, "n_layer": 1, "n_head": 2})
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = type(gpt2).from_pretrained(
        save_base(gpt2, tmp_path / "plain"), quantization_config=config, device_map="cpu"
    )
    ckpttools.convert(save_base(model, tmp_path / "base"), tmp_path / "out", dtype="fp32")
    got = load(tmp_path / "out").transformer.h[0].attn.c_proj.weight
    torch.testing.assert_close(got.T, model.dequantize(torch.float32).transformer.h[0].attn.c_proj.weight)


@pytest.mark.parametrize(
    ("scheme", "settings", "named"),
    [
        ("fp8", {"quant_method": "modelopt"}, "with modelopt"),
        ("gptq", {"quant_method": None}, "with MLX"),
        ("gptq", {"bits": 3}, "3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin layout"),
        ("awq", {"version": "gemv"}, "gemv layout"),
        ("nvfp4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("nvfp4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("nvfp4", {"config_groups": {"group_0": {"format": "lut-b"}}}, "lut-b"),
    ],
)
def test_other_schemes_and_variants_are_refused_by_name(tmp_path, scheme, settings, named):
    model = MAKERS[scheme](tmp_path / "base")
    edit_json(model.folder / "config.json", quantization_config=settings_of(model.folder) | settings)
    with pytest.raises(ckpttools.UnsupportedError, match=named):
        ckpttools.convert(model.folder, tmp_path / "out", dtype="bf16")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("scheme", "name", "tensor"),
    [
        ("fp8", "weight_scale_inv", None),
        ("fp8", "weight_scale_inv", torch.ones(5, 2)),
        ("fp8", "pre_quant_scale", torch.ones(64)),
        ("gptq", "qzeros", None),
        ("gptq", "g_idx", torch.full([64], 2, dtype=torch.int32)),
        ("awq", "act.scales", torch.ones(96)),
        ("nvfp4", "weight_global_scale", None),
        ("nvfp4", "weight_scale", None),
    ],
)
def test_a_missing_misshapen_or_unknown_part_names_its_layer(tmp_path, scheme, name, tensor):
    model = MAKERS[scheme](tmp_path / "base")
    edit_tensors(model.file, lambda old: {k: t for k, t in (old | {f"{UP}.{name}": tensor}).items() if t is not None})
    with pytest.raises(ckpttools.CkptError, match=UP):
        ckpttools.convert(model.folder, tmp_path / "out", dtype="bf16")
    (finding,) = ckpttools.doctor(model.folder).findings
    assert UP in finding.message


@pytest.mark.parametrize(
    ("make", "name", "code"),
    [
        (MAKERS["fp8"], f"{UP}.weight", 0xFF),
        (MAKERS["nvfp4"], f"{UP}.weight_scale", 0x7F),
        (making.mxfp4, "model.layers.1.mlp.experts.down_proj_scales", 0xFF),
    ],
    ids=["fp8", "nvfp4", "mxfp4"],
)
def test_a_byte_that_stands_for_nan_is_found(tmp_path, make, name, code):
    model = make(tmp_path / "base")
    tensors = load_file(model.file)
    tensors[name].view(torch.uint8).view(-1)[-1] = code
    edit_tensors(model.file, lambda _: tensors)
    (finding,) = ckpttools.doctor(model.folder).findings
    assert (finding.code, name in finding.message) == ("non_finite", True)
    with pytest.raises(ckpttools.CkptError, match="holds nan"):
        ckpttools.convert(model.folder, tmp_path / "out", dtype="bf16")


def test_inspect_diff_and_load_show_what_is_stored(tmp_path):
    model = making.fp8(tmp_path / "base")
    plain = ckpttools.convert(model.folder, tmp_path / "plain", dtype="bf16").output
    for result in (ckpttools.inspect(model.folder), ckpttools.diff(plain, model.folder)):
        assert ["quantised (fp8)" in note for note in result.notes] == [True]
    assert not ckpttools.inspect(plain).notes
    assert_same_tensors(ckpttools.load(model.folder), load_file(model.file))
