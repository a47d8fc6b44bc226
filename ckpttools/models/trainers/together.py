"""Bringing several models to one form, to compare or to average them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ckpttools.errors import MismatchError
from ckpttools.log import Log
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model
from ckpttools.models.trainers.publish import published


def all_published(models: Sequence[Model], log: Log) -> list[Model]:
    """Publish each. One without a config takes that of another, the last first, unless its arguments say otherwise."""
    configs = [config_of(model) for model in models] if any(model.native for model in models) else []
    shared = next(filter(None, reversed(configs)), None)

    def publish(model: Model) -> Model:
        if shared and model.native and model.native.is_described and not config_of(model):
            with suppress(MismatchError):
                return published(model, log, shared)
            return published(model, log)
        return published(model, log, shared)

    return [publish(model) for model in models]


def alike(models: Sequence[Model], log: Log) -> list[Model]:
    """Leave the models as they are if they have the same names and order, and otherwise publish each."""
    orders = {(m.native.qkv, m.native.rotary, m.native.has_norms_minus_one) for m in models if m.native}
    is_alike = len(orders) <= 1 and all(model.tensors.keys() == models[0].tensors.keys() for model in models)
    return list(models) if is_alike else all_published(models, log)
