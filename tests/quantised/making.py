"""Tiny quantised models, each with the fp32 weights that it stands for."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.lora.runs import build, edit_json, save_base
from tests.quantised.libraries import their

WIDE = {"hidden_size": 64, "intermediate_size": 96}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 2}


@dataclass
class Quantised:
    folder: Path
    plain: dict
    """By the names of an unquantised model's files. The weights that were quantised are fp32."""
    weights: list

    @property
    def file(self):
        return self.folder / "model.safetensors"

    def in_dtype(self, dtype):
        return {name: tensor.to(dtype) for name, tensor in self.plain.items()}


def quantised(folder, settings, pack, model=None, chosen=lambda name, t: "_proj" in name and t.ndim > 1, **saving):
    """Save a bf16 model with `pack(name, weight)`, which gives stored tensors and their values, for chosen weights."""
    save_base((model or build(**WIDE)).bfloat16(), folder, **saving)
    plain = load_file(folder / "model.safetensors")
    weights = [name for name, tensor in plain.items() if chosen(name, tensor)]
    stored = {name: tensor for name, tensor in plain.items() if name not in weights}
    for name in weights:
        parts, plain[name] = pack(name, plain[name].float())
        stored |= parts
    save_file({name: t.contiguous().clone() for name, t in stored.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return Quantised(folder, plain, weights)


def spread(scales, block, shape):
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def fp8(folder, block=(32, 32), scale_dtype=torch.float32, model=None, **options):
    def pack(name, weight):
        size = block or weight.shape[-2:]
        grid = (*weight.shape[:-2], -(-weight.shape[-2] // size[0]), -(-weight.shape[-1] // size[1]))
        stored = ((torch.rand(grid) * 4 + 1) / 200).to(scale_dtype)
        scales = spread(stored.float(), size, weight.shape)
        codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": stored if block else stored.squeeze()}, codes.float() * scales

    return quantised(folder, {"quant_method": "fp8", "weight_block_size": block}, pack, model, **options)


def mxfp4(folder):
    def pack(name, weight):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    model = build("GptOssForCausalLM", hidden_size=64, intermediate_size=64, head_dim=8, **EXPERTS)
    return quantised(folder, {"quant_method": "mxfp4"}, pack, model, lambda _, tensor: tensor.ndim == 3)


def words(fields, bits):
    """Pack the last axis into int32, lowest bits first."""
    shifted = fields.unflatten(-1, (-1, 32 // bits)).long() << torch.arange(0, 32, bits)
    return shifted.sum(-1).to(torch.int32)


def integers(weight, bits, size, shuffled=False):
    """Return codes [in, out], zeros and scales [groups, out], each input's group, and the values [out, in]."""
    outputs, inputs = weight.shape
    groups = torch.arange(inputs) // (size if size > 0 else inputs)
    groups = groups[torch.randperm(inputs)] if shuffled else groups
    zeros = torch.randint(1 << bits, (int(groups.max()) + 1, outputs))
    scales = ((torch.rand(zeros.shape) + 0.5) / (1 << bits)).half()
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, (1 << bits) - 1).long()
    return codes, zeros, scales, groups.int(), ((codes - zeros[groups]) * scales[groups].float()).T


def gptq(folder, bits=4, group_size=32, model=None, is_conv1d=False, **settings):
    def pack(name, weight):
        own_bits = 8 if "dynamic" in settings and "down_proj" in name else bits
        weight = weight.T if is_conv1d else weight
        codes, zeros, scales, groups, values = integers(weight, own_bits, group_size, settings.get("desc_act"))
        if "gptq_v2" in settings.values():
            zeros = words(zeros, own_bits)
        elif "meta" in settings:  # As GPTQModel saves: a zero of 0 borrows from the next field.
            zeros = words(zeros, own_bits) - words(torch.ones_like(zeros), own_bits)
        else:
            zeros = words((zeros - 1) % (1 << own_bits), own_bits)
        parts = {"qweight": words(codes.T, own_bits).T, "qzeros": zeros, "scales": scales, "g_idx": groups}
        return {name.replace("weight", k): t for k, t in parts.items()}, values.T if is_conv1d else values

    stated = {"quant_method": "gptq", "bits": bits, "group_size": group_size} | settings
    return quantised(folder, stated, pack, model, lambda name, t: t.ndim == 2 and (".h." in name or "_proj" in name))


def awq(folder, model=None):
    """Have AutoAWQ pack the weights. The values are those of its own dequantisation."""
    gemm = their("awq.modules.linear.gemm")

    def pack(name, weight):
        _, zeros, scales, _, values = integers(weight, 4, 32)
        linear = SimpleNamespace(weight=values, bias=None, in_features=values.shape[1], out_features=len(values))
        parts = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.float(), zeros=zeros).state_dict()
        values = gemm.dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32).T
        return {name.replace("weight", key): tensor for key, tensor in parts.items()}, values

    return quantised(folder, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, pack, model)


def compressed(folder, *groups, ignore=("lm_head",), cache=None, **sizes):
    """Have compressed-tensors quantise and save an fp32 model. The values are those of its own fake quantisation."""
    model = build(**WIDE | sizes)
    plain = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    named = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, ignore=list(ignore), kv_cache_scheme=cache)
    apply_quantization_config(model, config, show_progress=False)
    for name, tensor in model.named_parameters():
        if name.endswith(("k_scale", "v_scale")):
            tensor.data.fill_(0.3)
    modules = {f"{name}.weight": m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    for name, module in modules.items():
        plain[name] = _calibrated(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_base(model, folder)
    compressor.update_config(folder)
    return Quantised(folder, plain, list(modules))


@torch.no_grad()
def _calibrated(module):
    arguments, weight = module.quantization_scheme.weights, module.weight
    shape = module.weight_scale.shape
    sizes = torch.rand(shape) * 0.5 + 0.5
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(-sizes * torch.rand(shape), sizes, arguments, global_scale=overall)
    module.weight_scale.data = scales.float()
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zeros
    for name, tensor in module.named_parameters():
        if name.startswith("input_"):
            tensor.fill_(1)
    return fake_quantize(weight, module.weight_scale, zeros, arguments, global_scale=overall).float()


def plain_folder(model, folder):
    """Save the weights that a training on the quantised model saw, as an ordinary fp32 model."""
    config = transformers.AutoConfig.from_pretrained(model.folder)
    del config.quantization_config
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model.folder).save_pretrained(folder)
    tensors = {name: tensor.contiguous() for name, tensor in model.in_dtype(torch.float32).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
