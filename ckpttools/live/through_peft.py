"""The merge for adapters that have no streaming form: the whole model in memory, and PEFT's own arithmetic."""

from __future__ import annotations

from pathlib import Path

from ckpttools.adapters.draft import Draft
from ckpttools.adapters.embeddings import Rows
from ckpttools.layouts import ReadOptions
from ckpttools.live.loading import Network, resize_with_mean
from ckpttools.log import Log
from ckpttools.models.config import set_untied
from ckpttools.runs.open import open_model
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.to_torch import torch_dtype


def merge_through_peft(live: Network, draft: Draft, rows: Rows | None, dtype: DType, scratch: Path) -> None:
    """Make `draft` the merged model, whose tensors then lie in `scratch`."""
    import torch

    was_tied = getattr(live.get_base_model().config, "tie_word_embeddings", False)
    _separate_shared_weights(live.get_base_model())
    model = live.merge_and_unload(safe_merge=True)
    if rows and (head := model.get_output_embeddings()) is not None and was_tied:
        is_tied = torch.equal(head.weight, model.get_input_embeddings().weight)
        if is_tied:
            head.weight = model.get_input_embeddings().weight
        else:
            set_untied(draft.config)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    if rows and rows.final != rows.trained:
        resize_with_mean(model, rows.final)
    # Its own generation config is not used, and one that transformers finds invalid would stop the save.
    if model.can_generate():
        model.generation_config = type(model.generation_config)()
    model.to(torch_dtype(dtype)).save_pretrained(scratch)
    saved = open_model(draft.adapter.folder.catalog.fresh().folder(scratch), ReadOptions(), Log())
    draft.tensors, draft.changes = dict(saved.tensors), {}


def _separate_shared_weights(model: Network) -> None:
    """Give each module its own weights. PEFT adds updates in place, so a tied one would get another's too."""
    import torch

    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    seen = {module.weight for module in embeddings}
    for module in (module for module in model.modules() if module not in embeddings):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:
                module.register_parameter(name, torch.nn.Parameter(parameter.detach().clone()))
            seen.add(parameter)
