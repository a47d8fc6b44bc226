"""DeepSpeed-Chat's own LoRA, restated as a PEFT adapter. Its state dict is the whole model, with factors added."""

from __future__ import annotations

from dataclasses import replace

from ckpttools.adapters.from_training import PEFT_PREFIX, lora_config
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import EMBEDDING, HEAD, HEAD_BIAS
from ckpttools.models.model import Model, Role
from ckpttools.models.side_files import ADAPTER_CONFIG
from ckpttools.tensors.lazy import TensorMap, Tensors
from ckpttools.tensors.matrices import transposed

DEFAULT_ALPHA = 1.0
"""Its `lora_scaling`, which no file records and which its own scripts never set."""

_FACTORS = {"lora_right_weight": "lora_A.weight", "lora_left_weight": "lora_B.weight"}


def is_deepspeed_chat(tensors: Tensors) -> bool:
    return any(key.endswith(".lora_right_weight") for key in tensors)


def from_deepspeed_chat(state: Model, alpha: float, log: Log) -> tuple[Model, TensorMap]:
    """Return the adapter with a config for it, and the frozen weights that it leaves to the base."""
    tensors: TensorMap = {}
    frozen: TensorMap = {}
    for key, tensor in state.tensors.items():
        module, _, parameter = key.rpartition(".")
        is_adapted = f"{module}.lora_right_weight" in state.tensors
        may_be_resized = any(pattern.fullmatch(key) for pattern in (EMBEDDING, HEAD, HEAD_BIAS))
        if parameter in _FACTORS:
            tensors[f"{PEFT_PREFIX}{module}.{_FACTORS[parameter]}"] = transposed(tensor) if tensor.numel else tensor
        elif is_adapted and parameter == "weight" and not may_be_resized:
            # Its export adds the update to this weight and keeps the factors, so only the base's is surely without.
            frozen[key] = tensor
        elif may_be_resized or state.roles.get(key) not in (Role.FROZEN, Role.BUFFER):
            tensors[PEFT_PREFIX + (f"{module}.base_layer.{parameter}" if is_adapted else key)] = tensor
    files = state.side_files.with_json(ADAPTER_CONFIG, lora_config(tensors, alpha) | {"modules_to_save": None})
    log.note(
        f"This is DeepSpeed-Chat's LoRA, merged with lora_scaling {alpha:g}.",
        UseOption("{} sets another.", "lora_alpha"),
    )
    return replace(state, tensors=tensors, roles={}, side_files=files), frozen
