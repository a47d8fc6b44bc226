"""DeepSpeed-Chat's own LoRA, restated as a PEFT adapter. Its state dict is the whole model, with factors added."""

from __future__ import annotations

from dataclasses import replace

from ckpttools.adapters.from_training import PEFT_PREFIX, lora_config
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.model_config import EMBEDDING, HEAD, HEAD_BIAS
from ckpttools.layouts.side_files import ADAPTER_CONFIG, SideFiles
from ckpttools.tensors.lazy import TensorMap
from ckpttools.tensors.matrices import transposed

DEFAULT_ALPHA = 1.0
"""Its `lora_scaling`, which no file records and which its own scripts never set."""

_FACTORS = {"lora_right_weight": "lora_A.weight", "lora_left_weight": "lora_B.weight"}


def is_deepspeed_chat(tensors: TensorMap) -> bool:
    return any(key.endswith(".lora_right_weight") for key in tensors)


def from_deepspeed_chat(checkpoint: Checkpoint, files: SideFiles, alpha: float) -> tuple[Checkpoint, TensorMap]:
    """The adapter, and the frozen weights that it leaves to the base. Its config goes into `files`."""
    tensors: TensorMap = {}
    frozen: TensorMap = {}
    for key, tensor in checkpoint.tensors.items():
        module, _, parameter = key.rpartition(".")
        is_adapted = f"{module}.lora_right_weight" in checkpoint.tensors
        may_be_resized = any(pattern.fullmatch(key) for pattern in (EMBEDDING, HEAD, HEAD_BIAS))
        if parameter in _FACTORS:
            tensors[f"{PEFT_PREFIX}{module}.{_FACTORS[parameter]}"] = transposed(tensor) if tensor.numel else tensor
        elif is_adapted and parameter == "weight" and not may_be_resized:
            # Its export adds the update to this weight and keeps the factors, so only the base's is surely without.
            frozen[key] = tensor
        elif may_be_resized or key not in checkpoint.frozen | checkpoint.buffers:
            tensors[PEFT_PREFIX + (f"{module}.base_layer.{parameter}" if is_adapted else key)] = tensor
    files.set_json(ADAPTER_CONFIG, lora_config(tensors, alpha) | {"modules_to_save": None})
    note = f"This is DeepSpeed-Chat's LoRA, merged with lora_scaling {alpha:g}; `--lora-alpha` sets another."
    return replace(checkpoint, tensors=tensors, notes=[*checkpoint.notes, note]), frozen
