"""The base under its unmerged adapter, as transformers and PEFT run it. Both are imported on first use."""

from __future__ import annotations

import copy
import dataclasses
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckpttools.adapters.adapter import TOKEN_ROWS
from ckpttools.adapters.architecture import trained_class
from ckpttools.adapters.draft import Draft
from ckpttools.adapters.embeddings import Rows
from ckpttools.adapters.restate import require_readable_by_peft
from ckpttools.errors import CkptError, MismatchError, UnsupportedError
from ckpttools.formats.safetensors import plan_safetensors
from ckpttools.layouts import ADAPTER_FILES
from ckpttools.models.config import Config
from ckpttools.models.side_files import ADAPTER_CONFIG
from ckpttools.optional import require_package
from ckpttools.output.writer import write_files
from ckpttools.storage.text import json_bytes
from ckpttools.tensors.lazy import Tensors
from ckpttools.tensors.stream import fill_arrays
from ckpttools.tensors.to_torch import empty_like
from ckpttools.wording import listed

Network = Any
"""A model as transformers or PEFT holds it in memory."""

_AUTO_CLASS_BY_ENDING = {
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
}
_UNUSED_COPIES = (".original_module.", ".modules_to_save.", "inv_freq")


@contextmanager
def running_libraries(purpose: str, path: Path, fix: str) -> Iterator[None]:
    """Run the libraries without gradients or their own chatter. Whatever they raise becomes a `CkptError`."""
    for name in ("torch", "transformers", "peft"):
        require_package(name, purpose)
    import torch
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (CkptError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        message = f"{purpose} failed for {path}: {type(error).__name__}: {cause}."
        raise CkptError("library_failed", message, fix, path) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def load_model(
    folder: Path, config: Config, class_name: str, tensors: Tensors | None = None
) -> tuple[Network, dict[str, Any]]:
    """Load a model in fp32, with transformers' report on the keys. No code that came with the model is run.

    `tensors` take the place of the folder's weights.
    """
    import torch
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            "custom_code",
            f"transformers {transformers.__version__} does not know the model type {config.get('model_type')!r} of "
            f"{folder}, and ckpt runs no code from a model.",
            "Upgrade transformers, or merge without `--verify` and `--use-peft`.",
            folder,
        )
    auto = next((auto for ending, auto in _AUTO_CLASS_BY_ENDING.items() if class_name.endswith(ending)), "AutoModel")
    model_class: Network = getattr(transformers, class_name, None)
    if not isinstance(model_class, type) or not hasattr(model_class, "from_pretrained"):
        model_class = getattr(transformers, auto)
    loaded_config = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    if tensors is not None and not issubclass(model_class, transformers.PreTrainedModel):
        model_class = model_class._model_mapping[type(loaded_config)]  # An automatic class needs a folder.
    model, report = model_class.from_pretrained(
        folder if tensors is None else None,
        state_dict=None if tensors is None else _state_dict(tensors),
        config=loaded_config,
        torch_dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        trust_remote_code=False,
    )
    return model.eval(), report


def _state_dict(tensors: Tensors) -> dict[str, Any]:
    made = {name: empty_like(tensor) for name, tensor in tensors.items()}
    fill_arrays((tensors[name], array) for name, (_, array) in made.items())
    return {name: tensor for name, (tensor, _) in made.items()}


def load_live(draft: Draft, base_config: Config, rows: Rows | None, tensors: Tensors | None = None) -> Network:
    """Load the base and the adapter. The draft gives only what PEFT leaves to the user: class, labels and rows."""
    import peft

    adapter, base = draft.adapter, draft.base_path
    require_readable_by_peft(adapter, base_config)
    labels = {key: draft.config[key] for key in ("id2label", "label2id") if key in draft.config}
    model, _ = load_model(base, base_config | labels, trained_class(draft), tensors)
    if getattr(model, "hf_quantizer", None) is not None:
        model = model.dequantize().float().cpu()
    if rows and rows.trained != rows.base:
        resize_with_mean(model, rows.trained)
    fields = adapter.config.fields | ({"init_lora_weights": True} if draft.rules.base_is_residual else {})
    # Staged, so that PEFT also gets adapters from shards, and only through ckpt's own unpickler.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ADAPTER_CONFIG).write_bytes(json_bytes(fields))
        write_files({Path(folder, ADAPTER_FILES[0]): plan_safetensors(adapter.model.tensors)})
        live = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        # Only this way of loading reports the keys that found no place.
        report = live.load_adapter(folder, "default", torch_device="cpu")
    if unused := [key for key in report.unexpected_keys if not _is_duplicate(key, live)]:
        message = f"PEFT finds no place in {base} for {listed(unused, 3)} of {adapter.model.path}."
        fix = "Check `--base`, or install the releases of PEFT and transformers that trained the adapter."
        raise MismatchError("wrong_base", message, fix, adapter.model.path)
    return live.float().eval()


def settings_known_to_peft(peft_type: str) -> set[str]:
    config = require_package("peft", "Running the live adapter").PEFT_TYPE_TO_CONFIG_MAPPING.get(peft_type)
    return {field.name for field in dataclasses.fields(config)} if config else set()


def _is_duplicate(key: str, live: Network) -> bool:
    """Return True for a key that PEFT saves and does not load. A tied head has the embedding's trainable tokens."""
    module, found, _ = key.partition(f".{TOKEN_ROWS}")
    if found:
        return bool(getattr(dict(live.named_modules()).get(module), "tied_adapter", None))
    return any(mark in key for mark in _UNUSED_COPIES)


def resize_with_mean(model: Network, rows: int) -> None:
    """Resize the embeddings, with new rows that are exactly the mean. transformers would add noise."""
    before = {name: tensor.shape[:1] for name, tensor in model.named_parameters(remove_duplicate=False)}
    model.resize_token_embeddings(rows, mean_resizing=False)
    for name, tensor in model.named_parameters():
        if (old := before.get(name)) and old[0] < len(tensor):
            tensor[old[0] :] = tensor[: old[0]].mean(0)
