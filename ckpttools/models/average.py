"""The weighted mean of several models."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ckpttools.errors import MismatchError, UnsupportedError
from ckpttools.log import Log
from ckpttools.models.config import HEAD, Config, embedding_name, ties_embeddings, without_tied_head
from ckpttools.models.config_changes import changed_settings, describe_changes
from ckpttools.models.families.family import Family
from ckpttools.models.families.publish import with_published_names
from ckpttools.models.families.spellings import spelled_alike
from ckpttools.models.gather import config_of, loaded_files
from ckpttools.models.model import Model, placeholder_names
from ckpttools.models.parts import listed_parts
from ckpttools.models.quantised.signs import is_quantised
from ckpttools.models.side_files import CONFIG
from ckpttools.models.tokenizer import token_ids
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import LazyTensor, Tensors, cast
from ckpttools.tensors.stream import same_bits
from ckpttools.tensors.weighted import WeightedSum
from ckpttools.wording import listed

# As PEFT, loralib, MLX, torchtune, kohya, diffusers, DeepSpeed-Chat and LyCORIS name a factor.
_FACTOR = re.compile(
    r"(^|[._])(lora(_linear_layer)?[._]([AaBb]|down|up|embedding_[AB]|(left|right)_weight)|(hada|lokr)_w\d(_[ab])?)(\.|$)"
)


def averaged(
    models: Sequence[Model], weights: Sequence[float], dtype: DType | None, log: Log, *, publish: bool
) -> Model:
    """Return the mean, with the last model's side files. Given a `dtype`, the rounding is left to the writer."""
    inner = {}
    for name in dict.fromkeys(name for model in models for name in model.parts):
        if lacking := [model.path for model in models if name not in model.parts]:
            message = f"{lacking[0]} has no {name}, which another of the models has."
            raise MismatchError("different_models", message, "Average one subfolder of each.", lacking[0])
        inner[name] = averaged([model.parts[name] for model in models], weights, dtype, log, publish=publish)
    config = config_of(models[-1]) or next(filter(None, map(config_of, models)), {})
    for model in models:
        _require_plain_weights(model)
        _warn_of_differences(model, models[-1], config, log)
        _warn_of_other_modules(model, models[-1], log)
    if publish or any(model.tensors.keys() != models[-1].tensors.keys() for model in models):
        published = (
            with_published_names(model, config, None, log if model is models[-1] else Log()) for model in models
        )
        models = [replace(model, tensors=_without_copied_head(config, model.tensors)) for model in published]
        alike = spelled_alike([model.tensors for model in models], Family(config), log)
        models = [replace(model, tensors=tensors) for model, tensors in zip(models, alike, strict=True)]
    last, shares = models[-1], [weight / sum(weights) for weight in weights]
    for model in models:
        _require_same_tensors(model, last)
    means: dict[tuple[LazyTensor, ...], LazyTensor] = {}
    tensors, uneven = {}, []
    for name, own in last.tensors.items():
        parts = tuple(model.tensors[name] for model in models)
        if not all(part.dtype.is_float for part in parts):
            uneven += [] if all(part.dtype is own.dtype and same_bits(part, own) for part in parts) else [name]
        elif parts not in means:  # Names that are tied in every model stay tied.
            mean = WeightedSum(list(zip(shares, parts, strict=True)))
            keeps_dtype = not (dtype or last.origin.dtype) and all(part.dtype is own.dtype for part in parts)
            means[parts] = cast(mean, own.dtype) if keeps_dtype else mean
        tensors[name] = means.get(parts, own)
    if uneven:
        log.warn(f"Only floating-point tensors are averaged, so these are {last.path}'s: {listed(uneven)}.")
    files = tuple(path for model in models for path in model.origin.files)
    details = {"sources": [str(model.path) for model in models], "weights": shares}
    mean_model = replace(last, tensors=tensors, missing=tuple(name for model in models for name in model.missing))
    return replace(mean_model, parts=inner).with_origin(files=files, details=details)


def _without_copied_head(config: Config, tensors: Tensors) -> Tensors:
    """Drop a tied head, also where it is stored as a second tensor, as FSDP stores it."""
    if not ties_embeddings(config) or (embedding := tensors.get(embedding_name(tensors) or "")) is None:
        return tensors
    heads = (name for name, tensor in tensors.items() if HEAD.fullmatch(name) and tensor.shape == embedding.shape)
    return without_tied_head(config, {**tensors, **{n: embedding for n in heads if same_bits(tensors[n], embedding)}})


def _require_plain_weights(model: Model) -> None:
    if model.is_adapter or any(map(_FACTOR.search, model.tensors)):
        message = f"{model.path} holds an adapter, and the mean of factors is not the mean of their products."
        fix = "Give each to `ckpt merge-lora` as an adapter, with weights that add up to 1."
        raise UnsupportedError("unsupported", message, fix, model.path)
    if is_quantised(model.tensors, config_of(model)):
        fix = "Turn it into a floating-point model first, with `ckpt convert --dtype bf16`."
        raise UnsupportedError("quantised", f"{model.path} is quantised, so it cannot be averaged.", fix, model.path)
    if empty := placeholder_names(model.tensors):
        message = f"{model.path} holds empty placeholders, such as {empty[0]!r}, instead of weights."
        raise MismatchError("placeholders", message, "Pass the checkpoint that has the shards.", model.path)


def _warn_of_differences(model: Model, last: Model, config: Config, log: Log) -> None:
    if (own := config_of(model)) and (changes := changed_settings(config, own)):
        log.warn(f"In the config of {model.path}, which is not used, {describe_changes(changes)}.")
    if (labels := own.get("id2label")) and config.get("id2label", labels) != labels:
        log.warn(f"{model.path} has another id2label than {last.path}, so the mean may mix different classes.")
    if model is not last and model.origin.home and (ids := token_ids(last.side_files)):
        own_ids = token_ids(loaded_files(model.origin.home))
        if moved := [token for token, index in own_ids.items() if ids.get(token) != index]:
            log.warn(f"{model.path} gives other ids than {last.path} to {listed(map(repr, moved), 3)}.")


def _warn_of_other_modules(model: Model, last: Model, log: Log) -> None:
    """Compare the settings of the parts that have no weights, such as a scheduler's or a pooling's."""
    if model is last or (home := model.origin.home) is None:
        return
    for entry in listed_parts(home.names, home.file):
        for file in (CONFIG, "scheduler_config.json") if entry.name not in model.parts else ():
            name = f"{entry.name}/{file}"
            if name not in last.side_files or not home.has_folder(entry.name) or file not in home.child(entry.name):
                continue
            own = read_json_object(home.child(entry.name).file(file))
            if changes := changed_settings(last.side_files.json(name), own):
                log.warn(f"In {home.path / name}, which is not used, {describe_changes(changes)}.")


def _require_same_tensors(model: Model, last: Model) -> None:
    fix = "Average only checkpoints of one architecture and one vocabulary."
    if odd := sorted(model.tensors.keys() ^ last.tensors.keys()):
        message = f"Only one of {model.path} and {last.path} has {listed(odd, 3)}."
        raise MismatchError("different_models", message, fix, model.path)
    for name, tensor in model.tensors.items():
        if tensor.shape != (shape := last.tensors[name].shape):
            message = f"{name} has shape {list(tensor.shape)} in {model.path}, and {list(shape)} in {last.path}."
            raise MismatchError("different_models", message, fix, model.path)
