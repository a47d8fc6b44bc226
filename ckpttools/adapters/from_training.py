"""A PEFT model's training state dict as the adapter that PEFT would have saved."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ckpttools.errors import MismatchError, NotFoundError, UnsupportedError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import EMBEDDING_NAMES
from ckpttools.models.keys import choose_between, renamed
from ckpttools.models.model import Model, Role
from ckpttools.models.side_files import ADAPTER_CONFIG, GENERATION_CONFIG
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.lazy import Tensors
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
_PEFT_CARD = re.compile(rb"^library_name: *peft\s", re.MULTILINE)
_BORROW_CONFIG = UseOption("or give {} a folder that has the run's adapter_config.json.", "config_from")


def adapter_names(keys: Iterable[str]) -> list[str]:
    """Return the adapters' names, if the keys are those of a PEFT model in training."""
    matches = (_OWNED.fullmatch(key) for key in keys)
    return list(dict.fromkeys(m["adapter"] for m in matches if m and m["adapter"] not in ("weight", "bias")))


def extract_adapter(
    state: Model, log: Log, name: str | None = None, *, keep_embeddings: bool = False, is_for_merge: bool = False
) -> Model:
    """Return the tensors of `adapter_model.safetensors`. What is frozen is left to the base model."""
    name, wrapper = _choose_adapter(state, name), _wrapper_of_peft_model(state)
    left_out: list[str] = []
    foreign: list[str] = []

    def key_in_file(key: str) -> str | None:
        role, owned = state.roles.get(key), _OWNED.fullmatch(key)
        is_trained = role is not Role.FROZEN and (role is not Role.BUFFER or is_running_statistic(key))
        if owned and owned["adapter"] == name:
            return _in_file(_saved_key(owned))
        if wrapper is not None and not key.startswith(f"{wrapper}base_model."):
            (foreign if is_trained else left_out).append(key)
            return None
        is_unused = owned or ".original_module." in key or ".trainable_tokens_original." in key
        is_kept_anyway = _EMBEDDING_OR_HEAD.fullmatch(key) and (keep_embeddings or ".base_layer." in key)
        if not is_unused and (is_trained or is_kept_anyway):
            return _in_file(key)
        left_out.append(key)
        return None

    adapter = replace(renamed(state, key_in_file), is_adapter=True)
    if others := [other for other in adapter_names(state.tensors) if other != name]:
        log.note(f"The adapter {name!r} is read, and not {listed(others)}.")
    if foreign:
        message = f"{state.path} holds {counted(len(foreign), 'tensor')} outside the PEFT model: {listed(foreign, 3)}."
        log.warn(message, "They are left out; `ckpt convert` writes every tensor.", code="unmerged")
    if left_out and not is_for_merge:
        log.note(f"Left to the base model: {counted(len(left_out), 'untrained tensor')}.")
    if any(map(_EMBEDDING_OR_HEAD.fullmatch, left_out)):
        log.note("", UseOption("If the training resized the frozen embeddings, keep them with {}.", "save_embeddings"))
    return adapter


def as_saved_beside(state: Model, *, is_adapter: bool) -> Tensors:
    """Return a training state under the names of the model file or the adapter file that is saved beside it."""
    if not is_adapter:
        return state.tensors
    is_single = len(adapter_names(state.tensors)) == 1 and len(_wrappers(state)) < 2
    return extract_adapter(state, Log()).tensors if is_single else {}


def as_adapter_folder(adapter: Model, lora_alpha: float | None, log: Log) -> Model:
    """Give an adapter the side files that PEFT saves."""
    return with_adapter_config(
        replace(adapter, side_files=adapter.side_files.without(GENERATION_CONFIG)), lora_alpha, log
    )


def without_peft_card(adapter: Model, folder: Folder, log: Log) -> Model:
    """Account for the model card that PEFT writes, which would tell the Hub that the merged model is an adapter."""
    card = folder.path / "README.md"
    if not folder.catalog.status(card) or card.name not in folder.file_names:
        return adapter
    if not _PEFT_CARD.search(folder.file(card.name).head(1 << 16)):
        return adapter
    log.note(f"{card} describes an adapter, and is not copied.")
    return adapter.with_origin(files=(*adapter.origin.files, card))


def lora_config(tensors: Tensors, alpha: float) -> dict[str, Any]:
    """Work out the config of a plain LoRA. Everything but alpha shows in the tensors."""
    ranks, whole = {}, []
    for key, tensor in tensors.items():
        module, _, part = key.removeprefix(PEFT_PREFIX).rpartition(".lora_")
        if part in ("A.weight", "embedding_A") and module:
            ranks[module] = tensor.shape[0]
        elif not module and key.endswith(".weight") and ".base_layer." not in key:
            whole.append(key.removeprefix(PEFT_PREFIX).removesuffix(".weight"))
    if not ranks:
        fix = (UseOption("Leave out {},", "lora_alpha"), _BORROW_CONFIG)
        raise UnsupportedError("unsupported", "An alpha describes a LoRA, and this adapter is none.", fix)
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


def with_adapter_config(adapter: Model, lora_alpha: float | None, log: Log) -> Model:
    """Make sure that the side files have an adapter config, working one out from `lora_alpha` if they must."""
    files = adapter.side_files
    if ADAPTER_CONFIG in files:
        if (stated := files.json(ADAPTER_CONFIG).get("lora_alpha")) == 0:
            return _with_alpha_for_zero(adapter, lora_alpha)
        if lora_alpha not in (None, stated):
            message = f"{files.path(ADAPTER_CONFIG)} says that lora_alpha was {stated}."
            raise UsageError(message, UseOption("Leave out {}.", "lora_alpha"))
        return adapter
    if lora_alpha is None:
        folder = adapter.origin.home.path if adapter.origin.home else adapter.path
        message = f"{folder} has no {ADAPTER_CONFIG}, and the tensors do not record LoRA's alpha."
        fix = (UseOption("Pass {} as in the training script,", "lora_alpha"), _BORROW_CONFIG)
        raise NotFoundError("no_adapter_config", message, fix, folder)
    log.warn(
        f"{ADAPTER_CONFIG} was worked out from the tensors.",
        "If the run set use_rslora, alpha_pattern, task_type or init_lora_weights, that file must say so.",
    )
    return replace(adapter, side_files=files.with_json(ADAPTER_CONFIG, lora_config(adapter.tensors, lora_alpha)))


def _with_alpha_for_zero(adapter: Model, lora_alpha: float | None) -> Model:
    """Replace the alpha that verl's merger writes when it knows none, with which a LoRA changes nothing."""
    files, path = adapter.side_files, adapter.side_files.path(ADAPTER_CONFIG)
    config = files.json(ADAPTER_CONFIG)
    if lora_alpha is None and not config.get("alpha_pattern"):
        message = f"{path} says that lora_alpha was 0, so the adapter would change nothing."
        raise NotFoundError("no_adapter_config", message, UseOption("Pass the training's as {}.", "lora_alpha"), path)
    return replace(adapter, side_files=files.with_json(ADAPTER_CONFIG, config | {"lora_alpha": lora_alpha or 0}))


def _choose_adapter(state: Model, name: str | None) -> str:
    names = adapter_names(state.tensors)
    if not names:
        message = f"{state.path} is not from a PEFT run: none of its keys belongs to an adapter."
        raise NotFoundError("not_peft", message, "Convert it as a whole model.", state.path)
    if any(key.partition("prompt_encoder.")[1] for key in state.tensors):
        message = f"{state.path} is from prompt learning, whose adapter file is computed by running the model."
        raise UnsupportedError("unsupported", message, "Use the adapter that Trainer saved beside it.", state.path)
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    message = f"{state.path} holds the adapters {listed(names)}."
    raise NotFoundError("ambiguous_adapter", message, UseOption("Choose one with {}.", "adapter_name"), state.path)


def _wrappers(state: Model) -> list[str]:
    """Return what stands before PEFT's prefix, once for each PEFT model. One model may be listed under two names."""
    first_names = {tensor: key for key, tensor in reversed(list(state.tensors.items()))}.values()
    owned = (key for key in first_names if PEFT_PREFIX in key and _OWNED.fullmatch(key))
    return sorted({key.partition(PEFT_PREFIX)[0] for key in owned})


def _wrapper_of_peft_model(state: Model) -> str | None:
    """Return the prefix of the one PEFT model in the state, or None for an adapter injected into a bare model."""
    if len(wrappers := _wrappers(state)) < 2:
        return next(iter(wrappers), None)
    names = [wrapper.removesuffix(".") or "base_model" for wrapper in wrappers]
    message = f"{state.path} holds {len(names)} PEFT models, whose keys would get the same names: {listed(names)}."
    raise MismatchError("key_collision", message, choose_between(names), state.path)


def _saved_key(owned: re.Match[str]) -> str:
    module, holder, rest = owned["module"], owned["holder"], owned["rest"] or ""
    if holder == "modules_to_save":
        return module + rest.removeprefix(".")
    return module + holder + ("" if holder == "lora_magnitude_vector" else rest)


def _in_file(key: str) -> str:
    """Return the key without what wrapped the PEFT model. An adapter injected into a bare model gains its prefix."""
    return PEFT_PREFIX + key.split(PEFT_PREFIX, 1)[-1]


def is_running_statistic(key: str) -> bool:
    """Return True for BatchNorm's buffers, which change in training although its module is frozen."""
    return key.endswith((".running_mean", ".running_var", ".num_batches_tracked"))
