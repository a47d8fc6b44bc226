"""The step of `ckpt merge-lora` that works out the base's Hub id, and gives the result a card."""

from __future__ import annotations

from fnmatch import fnmatchcase

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.open import named_hub_id
from ckpttools.jobs.options import excluded_files
from ckpttools.jobs.writing import Writing
from ckpttools.models.card import CARD, with_card
from ckpttools.models.model import Model
from ckpttools.storage.stores.hub import hub_id_of


def carded(merged: Model, base: Model, adapter: Adapter | None, out: Writing) -> Model:
    """Add a card, unless README.md is excluded. A base that is not from the Hub goes by the adapter's name for it."""
    if any(fnmatchcase(CARD, pattern) for pattern in excluded_files(out.options)):
        return merged
    base_id = hub_id_of(base.path) or (named_hub_id(adapter, base.path) if adapter else None)
    return with_card(merged, base, base_id, out.output.folder, out.job.log)
