"""The merge for adapters that have no streaming form: the whole model in memory, and PEFT's own arithmetic."""

from __future__ import annotations

from pathlib import Path

from ckpttools.adapters.draft import Draft
from ckpttools.adapters.embeddings import Rows
from ckpttools.adapters.live import Model, resize_with_mean
from ckpttools.layouts.model_config import text_config
from ckpttools.layouts.model_folder import MODEL_FILES, read_model_folder
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.to_torch import torch_dtype


def merge_through_peft(live: Model, draft: Draft, rows: Rows | None, dtype: DType, scratch: Path) -> None:
    """Make `draft` the merged model, whose tensors then lie in `scratch`."""
    import torch

    was_tied = _separate_head(live.get_base_model())
    model = live.merge_and_unload(safe_merge=True)
    if rows and (head := model.get_output_embeddings()) is not None and was_tied:
        is_tied = torch.equal(head.weight, model.get_input_embeddings().weight)
        if is_tied:
            head.weight = model.get_input_embeddings().weight
        else:
            draft.config["tie_word_embeddings"] = text_config(draft.config)["tie_word_embeddings"] = False
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    if rows and rows.final != rows.trained:
        resize_with_mean(model, rows.final)
    # Its own generation config is not used, and one that transformers finds invalid would stop the save.
    if model.can_generate():
        model.generation_config = type(model.generation_config)()
    model.to(torch_dtype(dtype)).save_pretrained(scratch)
    draft.tensors, draft.changes = read_model_folder(scratch, MODEL_FILES).tensors, {}


def _separate_head(model: Model) -> bool:
    """PEFT adds updates in place, so a tied head would receive the embedding's too. Returns whether it was tied."""
    import torch

    head = model.get_output_embeddings()
    if head is None:
        return False
    while hasattr(head, "base_layer"):
        head = head.base_layer
    if isinstance(head, torch.nn.Linear):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return bool(getattr(model.config, "tie_word_embeddings", False))
