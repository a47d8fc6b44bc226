"""Tinker's adapters. They have PEFT's files, but name and cut the model's matrices in a way of their own."""

from __future__ import annotations

import re
from collections import defaultdict

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.foreign.restatement import Factors, Restatement, joined_by_rows
from ckpttools.adapters.from_training import PEFT_PREFIX
from ckpttools.errors import damaged
from ckpttools.log import Log
from ckpttools.models.config import Config, text_config
from ckpttools.tensors.lazy import TensorMap, Tensors

# The family, or None for any; the end of a module's name in Tinker; and what the base calls it.
_RENAMED = (
    (None, r"^(model\.)?unembed_tokens", "lm_head"),
    ("nemotron_h", r"^model\.lm_head", "lm_head"),
    ("gpt_oss", r"\.attn\.(\w+)", r".self_attn.\1"),
)
# One matrix of the base, and the modules that Tinker trains for its first rows, in their order.
_CUT = {
    "linear_attn.in_proj_qkv": ("linear_attn.in_proj_q", "linear_attn.in_proj_k", "linear_attn.in_proj_v"),
    "mixer.in_proj": ("mixer.gate_proj", "mixer.x_proj"),
}
_EXPERT_ROLES = {"w1": "gate", "w3": "up", "w2": "down"}
_EXPERTS = re.compile(r"(?P<block>.+\.experts)\.(?P<matrix>w[123])")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")


def from_tinker(adapter: Adapter, base: Tensors, config: Config, log: Log) -> Adapter:
    """Restate the adapter if it has any of Tinker's names. Without those it is an ordinary one."""
    modules: dict[str, TensorMap] = defaultdict(dict)
    others = {}
    for key, tensor in adapter.model.tensors.items():
        if match := _FACTOR.fullmatch(key.removeprefix(PEFT_PREFIX)):
            modules[match["module"]][match["factor"]] = tensor
        else:
            others[key.removeprefix(PEFT_PREFIX)] = tensor
    family = str(text_config(config).get("model_type"))
    telling = [m for m in modules if _renamed(m, family) != m or _EXPERTS.fullmatch(m) or _whole_of(m)]
    if not telling:
        return adapter
    new = Restatement(adapter, "Tinker", "tinker_cookbook.weights.build_hf_model", base, config)
    # Some families have such names themselves, as Mamba has mixer.x_proj.
    if not (telling := [m for m in telling if _renamed(m, family) != m or not new.names.find(f"{m}.weight")]):
        return adapter
    if others:
        raise new.unsupported(f"{min(others)}, which is no factor of a LoRA")
    cut: dict[str, dict[str, Factors]] = defaultdict(dict)
    for module, parts in modules.items():
        if len(parts) < 2:
            raise damaged(adapter.model.path, f"has only one of the two factors of {module}")
        factors = Factors(parts["A"], parts["B"])
        if match := _EXPERTS.fullmatch(module):
            _add_experts(match["block"], _EXPERT_ROLES[match["matrix"]], factors, new)
        elif (whole := _whole_of(module)) and not new.names.find(f"{module}.weight"):
            cut[whole][module] = factors
        elif (name := _renamed(module, family)) == "lm_head" and not new.names.find("lm_head.weight"):
            new.add_factors(name, factors)  # A tied base has no such tensor.
        else:
            new.add_factors(new.require(f"{name}.weight").removesuffix(".weight"), factors)
    for whole, pieces in cut.items():
        _add_cut(whole, pieces, new)
    rank = adapter.config.fields.get("r")
    if type(rank) is not int or rank < 1:
        raise adapter.config.invalid("r", "must give the rank")
    log.note(f"This is an adapter from Tinker, as {telling[0]} shows.")
    return new.adapter(adapter.config.scale("", rank))


def _renamed(module: str, family: str) -> str:
    for wanted, pattern, replacement in _RENAMED:
        module = re.sub(f"{pattern}$", replacement, module) if wanted in (None, family) else module
    return module


def _whole_of(module: str) -> str | None:
    found = ((whole, piece) for whole, pieces in _CUT.items() for piece in pieces if module.endswith(f".{piece}"))
    return next((module.removesuffix(piece) + whole for whole, piece in found), None)


def _add_experts(block: str, role: str, factors: Factors, new: Restatement) -> None:
    # Where experts have no gate, w1 is their up projection and w3 is saved empty.
    if not new.has_experts(block, "gate"):
        if role == "up" and not (factors.a.numel or factors.b.numel):
            return
        role = "up" if role == "gate" else role
    new.add_expert_factors(block, role, factors.a, factors.b)


def _add_cut(whole: str, pieces: dict[str, Factors], new: Restatement) -> None:
    ending = next(ending for ending in _CUT if whole.endswith(ending))
    order = [whole.removesuffix(ending) + piece for piece in _CUT[ending]][: len(pieces)]
    if absent := [piece for piece in order if piece not in pieces]:
        raise new.unsupported(f"no {absent[0]}, whose size shows where the later rows of {whole} begin")
    name, blocks = new.require(f"{whole}.weight"), [pieces[piece] for piece in order]
    if any(len(f.a.shape) != 2 or f.b.shape[1:] != f.a.shape[:1] or not f.a.numel for f in blocks):
        raise new.misfit(f"the factors of {whole} do not fit each other")
    rows, shape = sum(factors.shape[0] for factors in blocks), new.base[name].shape
    if rows > shape[0] or any(factors.shape[1:] != shape[1:] for factors in blocks):
        raise new.misshapen(name, (rows, blocks[0].shape[1]))
    new.add_factors(name.removesuffix(".weight"), joined_by_rows([*blocks, shape[0] - rows]))
