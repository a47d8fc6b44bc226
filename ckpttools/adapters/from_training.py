"""A PEFT model's training state dict as the adapter that PEFT would have saved."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ckpttools.errors import NotFoundError, UnsupportedError, UsageError
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.model_config import EMBEDDING_NAMES
from ckpttools.layouts.side_files import ADAPTER_CONFIG, SideFiles
from ckpttools.tensors.lazy import TensorMap
from ckpttools.wording import counted, listed

PEFT_PREFIX = "base_model.model."

# In memory each adapter's tensors sit in a dict under its name; files hold one adapter and leave the name out.
_HOLDER = (
    r"lora_(?:[ABE]|embedding_[AB]|magnitude_vector)|ia3_l|modules_to_save|trainable_tokens_delta|prompt_encoder"
    r"|(?:hada|lokr|oft|boft|vera|vblora|fourierft|hra|bone|miss|shira|road|c3a|randlora|delora)_\w+"
)
_OWNED = re.compile(rf"(?P<module>(?:.+\.)?)(?P<holder>{_HOLDER})\.(?P<adapter>[^.]+)(?P<rest>\..+)?")
_EMBEDDING_OR_HEAD = re.compile(
    rf".*\.({'|'.join(EMBEDDING_NAMES)}|embed_out|lm_head)\.(token_adapter\.)?(base_layer\.)?\w+"
)


def adapter_names(keys: Iterable[str]) -> list[str]:
    """Empty unless the keys are those of a PEFT model in training."""
    matches = (_OWNED.fullmatch(key) for key in keys)
    return list(dict.fromkeys(m["adapter"] for m in matches if m and m["adapter"] not in ("weight", "bias")))


def extract_adapter(
    checkpoint: Checkpoint, name: str | None = None, *, keep_embeddings: bool = False
) -> tuple[TensorMap, list[str]]:
    """The tensors of `adapter_model.safetensors`, and notes on what was left to the base model."""
    name = _choose_adapter(checkpoint, name)
    tensors: TensorMap = {}
    left_out = []
    for key, tensor in checkpoint.tensors.items():
        if (owned := _OWNED.fullmatch(key)) and owned["adapter"] == name:
            tensors[_in_file(_saved_key(owned))] = tensor
        elif owned or ".original_module." in key or ".trainable_tokens_original." in key:
            left_out.append(key)
        elif _EMBEDDING_OR_HEAD.fullmatch(key) and (keep_embeddings or ".base_layer." in key):
            tensors[_in_file(key)] = tensor
        elif key in checkpoint.frozen or (key in checkpoint.buffers and not _is_running_statistic(key)):
            left_out.append(key)
        else:
            tensors[_in_file(key)] = tensor
    notes = [f"Left to the base model: {counted(len(left_out), 'untrained tensor')}."] if left_out else []
    if any(_EMBEDDING_OR_HEAD.fullmatch(key) for key in left_out):
        notes.append("If the training resized the frozen embeddings, keep them with `--save-embeddings`.")
    return tensors, notes


def lora_config(tensors: TensorMap, alpha: float) -> dict[str, Any]:
    """The config of a plain LoRA. Everything but alpha shows in the tensors."""
    ranks, whole = {}, []
    for key, tensor in tensors.items():
        module, _, part = key.removeprefix(PEFT_PREFIX).rpartition(".lora_")
        if part in ("A.weight", "embedding_A") and module:
            ranks[module] = tensor.shape[0]
        elif not module and key.endswith(".weight") and ".base_layer." not in key:
            whole.append(key.removeprefix(PEFT_PREFIX).removesuffix(".weight"))
    if not ranks:
        fix = "Pass `--config-from` a folder with the run's adapter_config.json."
        raise UnsupportedError("unsupported", "`--lora-alpha` describes a LoRA, and this adapter is none.", fix)
    rank = Counter(ranks.values()).most_common(1)[0][0]
    biases = [key for key in tensors if key.endswith(".bias") and ".lora_" not in key]
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": int(alpha) if float(alpha).is_integer() else alpha,
        "target_modules": list(ranks),
        "rank_pattern": {module: other for module, other in ranks.items() if other != rank},
        "modules_to_save": whole or None,
        "use_dora": any(key.endswith(".lora_magnitude_vector") for key in tensors),
        "lora_bias": any(key.endswith(".lora_B.bias") for key in tensors),
        "bias": "all" if any(key.removeprefix(PEFT_PREFIX)[:-5] not in whole for key in biases) else "none",
        "inference_mode": True,
    }


def settle_adapter_config(adapter: Checkpoint, side_files: SideFiles, lora_alpha: float | None) -> None:
    """Make sure that `side_files` has an adapter config, working one out from `lora_alpha` if it must."""
    if ADAPTER_CONFIG in side_files:
        stated = side_files.json(ADAPTER_CONFIG).get("lora_alpha")
        if lora_alpha not in (None, stated):
            message = f"{side_files.origins[ADAPTER_CONFIG]} says that lora_alpha was {stated}."
            raise UsageError(message, "Leave out `--lora-alpha`.")
    elif lora_alpha is not None:
        side_files.set_json(ADAPTER_CONFIG, lora_config(adapter.tensors, lora_alpha))
        adapter.warnings.append(
            f"{ADAPTER_CONFIG} was worked out from the tensors. "
            "If the run set use_rslora, alpha_pattern, task_type or init_lora_weights, that file must say so."
        )
    else:
        raise NotFoundError(
            "no_adapter_config",
            f"{adapter.folder} has no {ADAPTER_CONFIG}, and the tensors do not record LoRA's alpha.",
            "Pass `--lora-alpha` as in the training script, or `--config-from` a folder that has that file.",
            adapter.folder,
        )


def _choose_adapter(checkpoint: Checkpoint, name: str | None) -> str:
    names = adapter_names(checkpoint.tensors)
    if not names:
        message = f"{checkpoint.path} is not from a PEFT run: none of its keys belongs to an adapter."
        raise NotFoundError("not_peft", message, "Convert it as a whole model.", checkpoint.path)
    if any(key.partition("prompt_encoder.")[1] for key in checkpoint.tensors):
        message = f"{checkpoint.path} is from prompt learning, whose adapter file is computed by running the model."
        raise UnsupportedError("unsupported", message, "Use the adapter that Trainer saved beside it.", checkpoint.path)
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    message = f"{checkpoint.path} holds the adapters {listed(names)}."
    raise NotFoundError("ambiguous_adapter", message, "Choose one with `--adapter-name`.", checkpoint.path)


def _saved_key(owned: re.Match[str]) -> str:
    module, holder, rest = owned["module"], owned["holder"], owned["rest"] or ""
    if holder == "modules_to_save":
        return module + rest.removeprefix(".")
    return module + holder + ("" if holder == "lora_magnitude_vector" else rest)


def _in_file(key: str) -> str:
    """Whatever wrapped the PEFT model is dropped; an adapter injected into a bare model gains PEFT's prefix."""
    return PEFT_PREFIX + key.split(PEFT_PREFIX, 1)[-1]


def _is_running_statistic(key: str) -> bool:
    """BatchNorm's buffers change in training although its module is frozen."""
    return key.endswith((".running_mean", ".running_var", ".num_batches_tracked"))
