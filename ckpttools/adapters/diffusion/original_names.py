"""What a model's original code calls the modules that diffusers renamed. kohya and ComfyUI use those names."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from itertools import count

Original = tuple[str, tuple[str, ...]]
"""An original module, and the modules of diffusers that hold its rows, in order."""

SWAPPED_HALVES = ("final_layer.adaLN_modulation.1",)
"""Flux computes a shift and then a scale, and diffusers a scale and then a shift."""

_UNET_ENDS = {
    "input_blocks.0.0": "conv_in",
    "out.2": "conv_out",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
}
_RESNET = {
    "in_layers.2": "conv1",
    "out_layers.3": "conv2",
    "emb_layers.1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
_FLUX_EMBEDDERS = {"time_in": "timestep", "vector_in": "text", "guidance_in": "guidance"}
_FLUX_ENDS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    **{
        f"{old}.{layer}_layer": f"time_text_embed.{new}_embedder.linear_{number}"
        for old, new in _FLUX_EMBEDDERS.items()
        for layer, number in (("in", 1), ("out", 2))
    },
}
_FLUX_DOUBLE = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
}
_FLUX_SINGLE = {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
}
_WAN = {
    **{
        f"{old}.{matrix}": f"{new}.{module}"
        for old, new in (("self_attn", "attn1"), ("cross_attn", "attn2"))
        for matrix, module in (("q", "to_q"), ("k", "to_k"), ("v", "to_v"), ("o", "to_out.0"))
    },
    "cross_attn.k_img": "attn2.add_k_proj",
    "cross_attn.v_img": "attn2.add_v_proj",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
}


def _numbered(modules: Collection[str], holder: str) -> list[str]:
    """Return the members of a module list, in order."""
    matches = map(re.compile(rf"{re.escape(holder)}\.(\d+)\.").match, modules)
    return [f"{holder}.{number}" for number in sorted({int(match[1]) for match in matches if match})]


def _within(old: str, new: str, table: dict[str, str]) -> Iterator[Original]:
    for name, pieces in table.items():
        yield f"{old}{name}", tuple(f"{new}{piece}" for piece in pieces.split())


def _blocks(modules: Collection[str], old: str, new: str, table: dict[str, str]) -> Iterator[Original]:
    for block in _numbered(modules, new):
        yield from _within(f"{old}{block.removeprefix(new)}.", f"{block}.", table)


def _unet(modules: Collection[str]) -> Iterator[Original]:
    """The original numbers its steps straight through, where diffusers groups them by resolution."""

    def attention(old: str, new: str) -> list[Original]:
        return [(old + module.removeprefix(new), (module,)) for module in modules if module.startswith(new)]

    yield from _within("", "", _UNET_ENDS)
    yield from _within("middle_block.0.", "mid_block.resnets.0.", _RESNET)
    yield from attention("middle_block.1.", "mid_block.attentions.0.")
    yield from _within("middle_block.2.", "mid_block.resnets.1.", _RESNET)
    for old, new, steps in (("input_blocks", "down_blocks", count(1)), ("output_blocks", "up_blocks", count(0))):
        for block in _numbered(modules, new):
            for resnet in _numbered(modules, f"{block}.resnets"):
                step = f"{old}.{next(steps)}"
                yield from _within(f"{step}.0.", f"{resnet}.", _RESNET)
                yield from (attended := attention(f"{step}.1.", f"{resnet.replace('resnets', 'attentions')}."))
                upsampler = f"{step}.{2 if attended else 1}.conv"
            if f"{block}.downsamplers.0.conv" in modules:
                yield f"{old}.{next(steps)}.0.op", (f"{block}.downsamplers.0.conv",)
            if f"{block}.upsamplers.0.conv" in modules and _numbered(modules, f"{block}.resnets"):
                yield upsampler, (f"{block}.upsamplers.0.conv",)


def _flux(modules: Collection[str]) -> Iterator[Original]:
    yield from _within("", "", _FLUX_ENDS)
    yield from _blocks(modules, "double_blocks", "transformer_blocks", _FLUX_DOUBLE)
    yield from _blocks(modules, "single_blocks", "single_transformer_blocks", _FLUX_SINGLE)


def _wan(modules: Collection[str]) -> Iterator[Original]:
    return _blocks(modules, "blocks", "blocks", _WAN)


ORIGINAL_NAMES: dict[str, Callable[[Collection[str]], Iterator[Original]]] = {
    "UNet2DConditionModel": _unet,
    "FluxTransformer2DModel": _flux,
    "WanTransformer3DModel": _wan,
}
"""By the class in diffusers. Each takes the modules of a model, and may yield some that it lacks."""
