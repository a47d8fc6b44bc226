"""What the keys of a diffusion LoRA say: the component, the module, the tensor's role, or a kind that is no LoRA."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Literal

Role = Literal["down", "up", "alpha", "magnitude", "bias"]

DENOISER = "diffusion_model"
"""Stands for the UNet or the transformer, where a key does not say which."""

_ROLES: dict[Role, re.Pattern[str]] = {
    "down": re.compile(r"(.+?)(?:\.lora_A(?:\.default)?|\.lora_down|[._]lora\.down|\.lora_linear_layer\.down)\.weight"),
    "up": re.compile(r"(.+?)(?:\.lora_B(?:\.default)?|\.lora_up|[._]lora\.up|\.lora_linear_layer\.up)\.weight"),
    "alpha": re.compile(r"(.+)\.alpha"),
    "magnitude": re.compile(r"(.+)\.lora_magnitude_vector(?:\.weight)?"),
    "bias": re.compile(r"(.+)\.lora_B\.bias"),
}
_PREFIXES = {
    r"lora_unet_|lycoris_|(model\.)?diffusion_model\.": DENOISER,
    r"lora_transformer_": "transformer",
    r"lora_te1?_|text_encoders\.clip_l\.transformer\.": "text_encoder",
    r"lora_te2_|text_encoders\.clip_g\.transformer\.": "text_encoder_2",
    r"lora_te3_|text_encoders\.t5xxl\.transformer\.": "text_encoder_3",
}
_COMPONENT = re.compile(r"((?:unet|transformer|text_encoder)(?:_\d)?)\.(?:base_model\.model\.)?")
# Language models have a `transformer` too, and some have a `text_encoder`.
_ONLY_IN_DIFFUSION = re.compile(
    r"^(lora_(unet|te\d?|transformer|prior)_|lycoris_|unet\.|(model\.)?diffusion_model\.|text_encoders\.)"
)
_BLOCKS = r"(down|up|double|single|(single_)?transformer)_blocks\.|mid_block\."
_ALSO_IN_DIFFUSION = re.compile(rf"^(transformer\.|text_encoder(_\d)?\.|{_BLOCKS})")
_NAMED = ".default.weight"
# The first that matches names the file.
_OTHER_KINDS = {
    r"^lora_controlnet$": "a Control-LoRA of Stability AI",
    r"^lllite_": "a ControlNet-LLLite",
    r"^ip_adapter\.": "an IP-Adapter",
    r"^(emb_params|string_to_param\..*|clip_[lg])$": "a textual inversion",
    r"\.hada_[wt]\d": "a LyCORIS LoHa",
    r"\.lokr_[wt]\d": "a LyCORIS LoKr",
    r"\.(b?oft_(blocks|diag)|b?oft_R(\.weight)?)$": "an OFT or BOFT",
    r"^(lora|lycoris)_\w+\.on_input$": "a LyCORIS (IA)^3",
    r"^(lora|lycoris)_\w+\.[ab][12]\.weight$": "a LyCORIS GLoRA",
    r"\.lora_mid\.weight$": "a LyCORIS LoCon with a Tucker core",
    r"\.dora_scale$": "a DoRA of LyCORIS or OneTrainer, which programs normalise in different ways",
    r"\.[wb]_norm$": "a LyCORIS with trained norms",
    r"\.diff(_b)?$": "a LyCORIS or ComfyUI file with whole differences",
    r"^bundle_emb\.": "a LoRA with a bundled textual inversion",
    r"\.processor\.(qkv|proj)_lora\d?\.": "a Flux LoRA of XLabs",
    r"^(double|single)_blocks\..*_norm\.scale$": "a Flux Control LoRA",
}


def role_of(key: str) -> tuple[str, Role] | None:
    """Return the key's layer, prefix and all, and what the tensor is to that layer."""
    return next(((match[1], role) for role, pattern in _ROLES.items() if (match := pattern.fullmatch(key))), None)


def component_and_module(layer: str) -> tuple[str, str]:
    for prefix, component in _PREFIXES.items():
        if match := re.match(prefix, layer):
            return component, layer[match.end() :]
    return (match[1], layer[match.end() :]) if (match := _COMPONENT.match(layer)) else (DENOISER, layer)


def other_kind(keys: Collection[str]) -> tuple[str, str] | None:
    """Return the name of a kind that is no plain LoRA, and a key that shows it."""
    for pattern, kind in _OTHER_KINDS.items():
        if key := next(filter(re.compile(pattern).search, keys), None):
            return kind, key
    return None


def has_diffusion_factors(keys: Iterable[str], *, beyond_doubt: bool) -> bool:
    factors = [key for key in keys if role_of(key) and not key.endswith((".alpha", _NAMED))]
    patterns = [_ONLY_IN_DIFFUSION] if beyond_doubt else [_ONLY_IN_DIFFUSION, _ALSO_IN_DIFFUSION]
    return any(pattern.match(key) for pattern in patterns for key in factors)


def are_named_diffusion_factors(keys: Collection[str]) -> bool:
    """Return True for a denoiser's factors alone that still have PEFT's name for the adapter."""
    if not all(key.endswith(_NAMED) and role_of(key) for key in keys):
        return False
    return any(_ONLY_IN_DIFFUSION.match(key) or re.match(_BLOCKS, key) for key in keys)
