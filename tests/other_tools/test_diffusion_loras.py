"""diffusers saves the LoRAs or loads kohya's, and its own `fuse_lora` gives the right weights."""

import json
import re
import shutil

import bitsandbytes
import diffusers
import peft
import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya
from safetensors.torch import load_file, save_file

from ckpttools import CkptError, DamagedError, MismatchError, UnsupportedError, UsageError, doctor, merge_lora
from ckpttools.adapters.diffusion.original_names import ORIGINAL_NAMES
from tests.lora.runs import build, edit_json, lora, save_base, shake
from tests.other_tools.pipelines import flux, load_pipeline, models_of, sdxl, stable_diffusion, unet, wan, weights_of
from tests.support import assert_same_tensors, ckpt_json

MAKERS = {"sd": stable_diffusion, "sdxl": sdxl, "flux": flux}
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
CONVOLUTIONS = ["conv1", "conv_shortcut", "conv", "proj_in", "conv_in"]
CLIP = ["q_proj", "out_proj", "fc1"]
TO_Q = "down_blocks_1_attentions_0_transformer_blocks_0_attn1_to_q"
FILE = "pytorch_lora_weights.safetensors"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for name, make in MAKERS.items():
        make().save_pretrained(root / name)
    return root


def trained(model, targets, **settings):
    model.add_adapter(lora(list(targets), **settings))
    shake(parameter for parameter in model.parameters() if parameter.requires_grad)
    return peft.get_peft_model_state_dict(model)


def train(family, folder, targets=(*ATTENTION, *CONVOLUTIONS), *, with_metadata=True, saving=None, **settings):
    """Save a LoRA of the denoiser and the CLIP encoders as diffusers' scripts do, and return the live pipeline."""
    pipeline, arguments = MAKERS[family](), {}
    for name, model in models_of(pipeline).items():
        if name != "vae" and "T5" not in type(model).__name__:
            layers = trained(model, CLIP if "text" in name else targets, **settings)
            arguments[f"{name}_lora_layers"] = layers if with_metadata else convert_state_dict_to_diffusers(layers)
            if with_metadata:
                arguments[f"{name}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
    pipeline.save_lora_weights(folder, **arguments, **saving or {})
    return pipeline


def fused(family, *files, weights=None):
    pipeline, names = MAKERS[family](), [f"lora{number}" for number in range(len(files))]
    for name, file in zip(names, files, strict=True):
        pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=name)
    pipeline.set_adapters(names, weights)
    return fuse(pipeline)


def fuse(pipeline):
    pipeline.fuse_lora(components=list(pipeline.get_list_adapters()))  # By default Flux fuses no text encoder.
    pipeline.unload_lora_weights()
    return weights_of(pipeline)


def assert_merges_to(want, adapter, base, output, **options):
    result = merge_lora(adapter, base, output, **options)
    assert not result.warnings
    torch.testing.assert_close(weights_of(load_pipeline(output)), want, atol=2e-6, rtol=1e-5)
    return result


def kohya(shapes, alpha=1.5):
    """Random layers for weights of those shapes, of several ranks."""
    tensors = {}
    for number, (name, (rows, *rest)) in enumerate(shapes.items()):
        rank = 2 + number % 2
        tensors[f"{name}.lora_down.weight"] = 0.2 * torch.randn(rank, *rest)
        tensors[f"{name}.lora_up.weight"] = 0.2 * torch.randn(rows, rank, *[1] * len(rest[1:]))
        tensors[f"{name}.alpha"] = torch.tensor(alpha or float(rank))
    return tensors


def saved(tensors, path, metadata=None):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    return path


def matrices(model):
    weights = model.state_dict().items()
    return {k.removesuffix(".weight"): t.shape for k, t in weights if k.endswith(".weight") and t.ndim > 1}


def original_shapes(model):
    shapes = matrices(model)
    pairs = [pair for pair in ORIGINAL_NAMES[type(model).__name__](shapes) if shapes.keys() >= set(pair[1])]
    return {old: (sum(shapes[name][0] for name in new), *shapes[new[0]][1:]) for old, new in pairs}


def flat(prefix, shapes, pattern=""):
    return {prefix + name.replace(".", "_"): shape for name, shape in shapes.items() if re.search(pattern, name)}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd", {"use_dora": True}),
        ("sdxl", {"use_rslora": True, "rank_pattern": {"to_k": 2}, "alpha_pattern": {"to_v": 9, "fc1": 1}}),
        ("flux", {"lora_bias": True}),
    ],
)
def test_a_lora_that_diffusers_saved_is_merged_with_its_settings(bases, tmp_path, family, settings):
    pipeline = train(family, folder := tmp_path / "lora", **settings)
    assert doctor(folder).findings == doctor(folder / FILE).findings == []

    assert_merges_to(fuse(pipeline), folder, bases / family, tmp_path / "out")


@pytest.mark.parametrize("name", [FILE, "pytorch_lora_weights.bin"])
def test_without_metadata_alpha_is_the_rank_unless_it_is_given(bases, tmp_path, name):
    train(
        "sd", folder := tmp_path / "lora", ATTENTION, with_metadata=False, saving={"safe_serialization": name == FILE}
    )

    result = assert_merges_to(fused("sd", folder / name), folder, bases / "sd", tmp_path / "out")

    assert any("records no alpha" in note for note in result.notes)
    want = fused("sd", folder / name, weights=[2.0])
    assert_merges_to(want, folder, bases / "sd", tmp_path / "twice", lora_alpha=6)


def test_the_attention_processors_of_early_diffusers_are_placed(bases, tmp_path):
    pipeline, tensors = stable_diffusion(), {}
    layers = {f"unet.{k}": s for k, s in matrices(pipeline.unet).items() if ".to_" in k}
    layers |= {f"text_encoder.text_model.{k}": s for k, s in matrices(pipeline.text_encoder).items() if "_proj" in k}
    for name, (rows, columns) in layers.items():
        name = re.sub(r"\.(\w+)_proj$", r".to_\1", name.removesuffix(".0").replace(".to_", ".processor.to_"))
        tensors |= {f"{name}_lora.down.weight": torch.randn(2, columns), f"{name}_lora.up.weight": torch.randn(rows, 2)}
    file = saved(tensors, tmp_path / "old.safetensors")

    assert_merges_to(fused("sd", file), file, bases / "sd", tmp_path / "out")


def test_kohya_loras_are_weighted_and_summed_with_others(bases, tmp_path):
    pipeline = stable_diffusion()
    encoder = flat("lora_te_text_model_", matrices(pipeline.text_encoder), "layers")
    file = saved(kohya(flat("lora_unet_", matrices(pipeline.unet), "_block") | encoder), tmp_path / "style.safetensors")
    train("sd", tmp_path / "lora")
    other = tmp_path / "lora" / FILE

    want = fused("sd", file, other, weights=[0.5, -1.25])
    assert_merges_to(want, [file, other], bases / "sd", tmp_path / "out", weight=[0.5, -1.25])


def test_each_layer_has_its_own_alpha(bases, tmp_path):
    pipeline = stable_diffusion()
    state = {f"unet.{key}": tensor for key, tensor in trained(pipeline.unet, ATTENTION + CONVOLUTIONS).items()}
    tensors = convert_state_dict_to_kohya(state)
    for number, (name, layer) in enumerate(pipeline.unet.named_modules()):
        if hasattr(layer, "lora_A"):
            tensors[f"lora_unet_{name.replace('.', '_')}.alpha"] = torch.tensor(number % 7 + 1)
            layer.scaling["default"] = (number % 7 + 1) / 3

    assert_merges_to(fuse(pipeline), saved(tensors, tmp_path / "a.safetensors"), bases / "sd", tmp_path / "out")


def test_a_kohya_lora_of_sdxl_has_the_names_of_the_original_unet(bases, tmp_path):
    pipeline = sdxl()
    shapes = flat("lora_unet_", original_shapes(pipeline.unet), "_block")
    shapes |= flat("lora_te1_text_model_", matrices(pipeline.text_encoder), "layers")
    shapes |= flat("lora_te2_", matrices(pipeline.text_encoder_2), "layers")
    file = saved(kohya(shapes), tmp_path / "style.safetensors", {"ss_network_dim": "2"})

    result = assert_merges_to(fused("sdxl", file), file, bases / "sdxl", tmp_path / "out")

    assert any("ss_network_dim" in note for note in result.notes)


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_every_matrix_of_a_unet_is_placed_as_diffusers_converts_a_checkpoint(bases, tmp_path, family):
    model = MAKERS[family]().unet
    tensors = kohya({f"diffusion_model.{name}": shape for name, shape in original_shapes(model).items()}, alpha=None)
    checkpoint = {f"model.{name}.weight": update for name, update in updates_of(tensors).items()}
    checkpoint |= {name.replace(".weight", ".bias"): torch.zeros(1) for name in checkpoint}
    updates = single_file_utils.convert_ldm_unet_checkpoint(checkpoint, model.config)

    merge_lora(saved(tensors, tmp_path / "a.safetensors"), bases / family / "unet", tmp_path / "out")

    want = model.state_dict()
    want |= {f"{name}.weight": want[f"{name}.weight"] + updates[f"{name}.weight"] for name in matrices(model)}
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "out").state_dict(), want)


def updates_of(tensors, down=".lora_down.weight", up=".lora_up.weight"):
    downs = {name.removesuffix(down): tensor for name, tensor in tensors.items() if name.endswith(down)}
    return {name: torch.tensordot(tensors[name + up].flatten(1), a, 1) for name, a in downs.items()}


def test_a_kohya_lora_of_flux_has_its_fused_projections_split(bases, tmp_path):
    pipeline = flux()
    shapes = flat("lora_unet_", original_shapes(pipeline.transformer), r"_blocks\.(?!.*linear1)")
    shapes |= flat("lora_te1_text_model_", matrices(pipeline.text_encoder), "layers")
    file = saved(kohya(shapes), tmp_path / "style.safetensors")

    assert_merges_to(fused("flux", file), file, bases / "flux", tmp_path / "out")


def test_every_matrix_of_flux_is_placed_as_diffusers_renames_it(tmp_path):
    """diffusers splits a single block only at the real height, so this base has that, and four columns."""
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    model.save_config(base := tmp_path / "base")
    weights = {f"{name}.weight": torch.randn(shape[0], 4) for name, shape in matrices(model).items()}
    saved(weights, base / "diffusion_pytorch_model.safetensors")
    tensors = kohya(flat("lora_unet_", {k: (s[0], 4) for k, s in original_shapes(model).items()}), alpha=None)

    merge_lora(saved(tensors, tmp_path / "a.safetensors"), base, tmp_path / "out")

    renamed = {k.removeprefix("transformer."): t for k, t in diffusers.FluxPipeline.lora_state_dict(tensors).items()}
    updates = updates_of(renamed, ".lora_A.weight", ".lora_B.weight")
    want = {name: weight + updates[name.removesuffix(".weight")] for name, weight in weights.items()}
    torch.testing.assert_close(load_file(tmp_path / "out/diffusion_pytorch_model.safetensors"), want)


def test_the_t5_of_flux_is_the_third_encoder_to_kohya(bases, tmp_path):
    want, module = weights_of(flux()), "encoder.block.0.layer.0.SelfAttention.q"
    tensors = kohya(flat("lora_te3_", {module: (8, 8)}), alpha=None)
    want[f"text_encoder_2.{module}.weight"] += next(iter(updates_of(tensors).values()))

    assert_merges_to(want, saved(tensors, tmp_path / "a.safetensors"), bases / "flux", tmp_path / "out")


def test_a_lora_of_wan_goes_into_one_transformer_and_never_into_a_guessed_one(tmp_path):
    model = wan()
    absent = dict.fromkeys(["tokenizer", "text_encoder", "vae", "scheduler"])
    diffusers.WanPipeline(**absent, transformer=model, transformer_2=model).save_pretrained(base := tmp_path / "base")
    shapes = {f"diffusion_model.{name}": shape for name, shape in original_shapes(model).items()}
    file = saved(kohya(shapes), tmp_path / "a.safetensors")

    with pytest.raises(UnsupportedError, match="does not say which"):
        merge_lora(file, base, tmp_path / "out")
    merge_lora(file, base / "transformer_2", tmp_path / "out")

    model.load_lora_adapter(diffusers.WanPipeline.lora_state_dict(load_file(file)))
    model.fuse_lora()
    model.unload_lora()
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


@pytest.mark.parametrize("by_peft", [False, True])
def test_an_adapter_that_one_model_saved_is_merged_into_its_folder(bases, tmp_path, by_peft):
    model = stable_diffusion().unet
    if by_peft:
        wrapped = peft.get_peft_model(model, lora(ATTENTION + CONVOLUTIONS, init_lora_weights=False))
        wrapped.save_pretrained(tmp_path / "lora")
        wrapped.merge_and_unload()
        with pytest.raises(MismatchError, match="belongs to one model"):
            merge_lora(tmp_path / "lora", bases / "sd", tmp_path / "out")
    else:
        trained(model, ATTENTION + CONVOLUTIONS)
        model.save_lora_adapter(tmp_path / "lora")
        model.fuse_lora()
        model.unload_lora()

    assert not merge_lora(tmp_path / "lora", bases / "sd/unet", tmp_path / "out").warnings

    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


def test_a_component_takes_its_own_layers_once_the_others_are_left_out(bases, tmp_path):
    pipeline, base = train("sdxl", folder := tmp_path / "lora"), bases / "sdxl/text_encoder_2"
    with pytest.raises(MismatchError, match="no component for") as caught:
        merge_lora(folder, base, tmp_path / "out")
    assert "text_encoder.*" in caught.value.fix

    merge_lora(folder, base, tmp_path / "out", exclude=["text_encoder.*", "unet.*"])

    want = {k.partition(".")[2]: t for k, t in fuse(pipeline).items() if k.startswith(base.name)}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), want)


def test_a_half_precision_base_is_rounded_once_and_the_output_is_named_after_the_file(tmp_path):
    stable_diffusion().to(torch.float16).save_pretrained(base := tmp_path / "base", variant="fp16")
    file = saved(kohya({f"lora_unet_{TO_Q}": (8, 8)}), tmp_path / "style.safetensors")

    status, report = ckpt_json("merge-lora", "--adapter", file, "--base", base)
    merge_lora(file, base, tmp_path / "exact", dtype="fp32")

    assert (status, report["dtype"], report["layers"]) == (0, "float16", {"unet": 1})
    want = weights_of(load_pipeline(tmp_path / "exact"))
    assert any((tensor != tensor.half()).any() for tensor in want.values())
    got = weights_of(load_pipeline(tmp_path / "merged-style"))
    assert_same_tensors(got, {name: tensor.half().float() for name, tensor in want.items()})


def test_a_quantised_component_is_dequantised_for_the_merge(bases, tmp_path):
    base = shutil.copytree(bases / "flux", tmp_path / "base")
    file, name = base / "transformer/diffusion_pytorch_model.safetensors", "transformer_blocks.0.ff.net.2"
    weights, want = load_file(file), weights_of(flux())
    codes, state = bitsandbytes.functional.quantize_4bit(weights[f"{name}.weight"], quant_type="nf4")
    packed = {f"{name}.weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
    saved(weights | packed | {f"{name}.weight": codes}, file, {"format": "pt"})
    settings = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    edit_json(base / "transformer/config.json", quantization_config=settings)
    tensors = kohya({f"transformer.{name}": state.shape}, alpha=None)
    shape, state.shape = state.shape, (1, state.shape.numel())  # The CPU kernel needs rows of whole blocks.
    plain = bitsandbytes.functional.dequantize_4bit(codes, state).view(shape)
    want[f"transformer.{name}.weight"] = plain + updates_of(tensors)[f"transformer.{name}"]

    assert_merges_to(want, saved(tensors, tmp_path / "a.safetensors"), base, tmp_path / "out")


def test_a_linear_layer_and_a_1x1_convolution_take_the_same_update(bases, tmp_path):
    want, module = weights_of(stable_diffusion()), "mid_block.attentions.0.proj_in"
    tensors = kohya(flat("lora_unet_", {module: (8, 8)}), alpha=None)
    want[f"unet.{module}.weight"][:, :, 0, 0] += next(iter(updates_of(tensors).values()))

    assert_merges_to(want, saved(tensors, tmp_path / "a.safetensors"), bases / "sd", tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "name"), [(peft.LoHaConfig, "LoHa"), (peft.LoKrConfig, "LoKr"), (peft.BOFTConfig, "BOFT")]
)
def test_an_adapter_of_another_arithmetic_is_refused_by_its_name(bases, tmp_path, config, name):
    model = peft.inject_adapter_in_model(config(target_modules=["to_q"]), unet())
    file = saved({f"unet.{k}": t for k, t in peft.get_peft_model_state_dict(model).items()}, tmp_path / "a.safetensors")

    with pytest.raises(UnsupportedError, match=name):
        merge_lora(file, bases / "sd", tmp_path / "out")


LAYER = f"lora_unet_{TO_Q}"
ODD_KEYS = {
    f"{LAYER}.dora_scale": (UnsupportedError, "DoRA"),
    f"{LAYER}.lora_mid.weight": (UnsupportedError, "Tucker"),
    f"{LAYER}.diff_b": (UnsupportedError, "differences"),
    f"{LAYER}.gate": (UnsupportedError, "no part of a LoRA layer"),
    "bundle_emb.toy.emb_params": (UnsupportedError, "textual inversion"),
    "double_blocks.0.processor.qkv_lora1.down.weight": (UnsupportedError, "XLabs"),
    f"{LAYER}.alpha": (DamagedError, "not one finite number"),
    f"{LAYER}.lora_up.weight": (DamagedError, "factors of shapes"),
    f"{LAYER}.lora_A.weight": (DamagedError, "two spellings"),
    "lora_unet_conv_in.lora_up.weight": (DamagedError, "lacks a factor"),
}


@pytest.mark.parametrize("key", ODD_KEYS)
def test_no_tensor_is_passed_over(bases, tmp_path, key):
    file = saved(kohya({LAYER: (8, 8)}) | {key: torch.ones(8, 5)}, tmp_path / "a.safetensors")

    with pytest.raises(ODD_KEYS[key][0], match=ODD_KEYS[key][1]):
        merge_lora(file, bases / "sd", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("shapes", "settings", "words"),
    [
        ({LAYER: (8, 9)}, None, r"needs a weight of shape \[8, 9\]"),
        ({"lora_unet_double_blocks_0_img_mlp_0": (8, 8)}, None, "which the base does not have"),
        ({LAYER: (8, 8), "lora_te2_text_projection": (8, 8)}, None, "no component for lora_te2"),
        ({"lora_unet_conv_out": (4, 4, 3, 3), "lora_unet_out_2": (4, 4, 3, 3)}, None, "conv_out twice"),
        ({LAYER: (8, 8)}, {"lora_alpha": 4}, "two scales"),
        ({LAYER: (8, 8)}, {"lora_alpha": 1.5, "init_lora_weights": "pissa"}, "changed the base"),
        ({LAYER: (8, 8)}, {"lora_alpha": 1.5, "use_dora": True}, "lacks the DoRA"),
        ({LAYER: (8, 8)}, [], "no JSON object"),
    ],
)
def test_what_does_not_fit_is_refused(bases, tmp_path, shapes, settings, words):
    metadata = None if settings is None else {"lora_adapter_metadata": json.dumps(settings)}

    with pytest.raises(CkptError, match=words):
        merge_lora(saved(kohya(shapes), tmp_path / "a.safetensors", metadata), bases / "sd", tmp_path / "out")


def test_a_wrong_base_or_option_is_named(bases, tmp_path):
    file, output = saved(kohya({LAYER: (8, 8)}), tmp_path / "a.safetensors"), tmp_path / "out"
    single = saved({"model.diffusion_model.out.2.weight": torch.ones(4, 4)}, tmp_path / "sd.safetensors")

    for base in (None, single, save_base(build(), tmp_path / "llama")):
        with pytest.raises(CkptError, match="is a diffusion LoRA"):
            merge_lora(file, base, output)
    for option in ({"verify": True}, {"lora_alpha": 2}):
        with pytest.raises(UsageError, match=next(iter(option)).replace("_", "-")):
            merge_lora(file, bases / "sd", output, **option)


def test_tokens_that_were_trained_with_the_lora_are_not_forgotten(bases, tmp_path):
    (folder := tmp_path / "toy").mkdir()
    saved(kohya({LAYER: (8, 8)}), folder / FILE)
    saved({"clip_l": torch.ones(2, 8)}, folder / "toy_emb.safetensors")

    assert "toy_emb.safetensors" in merge_lora(folder, bases / "sd", tmp_path / "out").warnings[0]
    with pytest.raises(UnsupportedError, match="textual inversion"):
        merge_lora(folder / "toy_emb.safetensors", bases / "sd", tmp_path / "other")


def test_of_several_files_in_a_folder_none_is_chosen(bases, tmp_path):
    (folder := tmp_path / "epochs").mkdir()
    file = saved(kohya({LAYER: (8, 8)}), folder / "style.safetensors")
    assert merge_lora(folder, bases / "sd", tmp_path / "one").source == file
    shutil.copy(file, folder / "style-000001.safetensors")

    with pytest.raises(CkptError, match=r"style(-000001)?\.safetensors"):
        merge_lora(folder, bases / "sd", tmp_path / "out")


def test_factors_that_kept_the_name_of_the_adapter_are_merged(bases, tmp_path):
    pipeline, file = flux(), tmp_path / "epoch-0.safetensors"
    trained(pipeline.transformer, ATTENTION, lora_alpha=3)
    save_file({name: t for name, t in pipeline.transformer.state_dict().items() if "lora_" in name}, file)

    merge_lora(file, bases / "flux", tmp_path / "out")

    torch.testing.assert_close(weights_of(load_pipeline(tmp_path / "out")), fuse(pipeline))
