"""A pipeline, or one of its components, with diffusion LoRAs added to its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpttools.adapters.checks import measured_rounding, warn_if_untrained
from ckpttools.adapters.diffusion.placement import WHOLE, Modules, by_component
from ckpttools.adapters.diffusion.read import DiffusionLora, Layer
from ckpttools.adapters.quantised_base import plain_base
from ckpttools.errors import UnsupportedError, damaged
from ckpttools.log import Log
from ckpttools.models.config import main_dtype
from ckpttools.models.model import Model
from ckpttools.models.parts import all_tensors
from ckpttools.models.quantised.dequantise import in_usual_dtypes
from ckpttools.tensors.dtypes import FLOAT32, DType
from ckpttools.tensors.lazy import LazyTensor, cast
from ckpttools.tensors.low_rank import LowRankSum, Product
from ckpttools.tensors.matrices import WithRowNorms
from ckpttools.tensors.weighted import WeightedSum


class _Term(NamedTuple):
    lora: DiffusionLora
    layer: Layer
    weight: float


def with_diffusion_loras(
    base: Model,
    loras: Sequence[DiffusionLora],
    weights: Sequence[float],
    dtype: DType | None,
    log: Log,
    *,
    measure_rounding: bool,
) -> Model:
    """Add the weighted updates, and round each tensor once. Given a `dtype`, the rounding is left to the writer."""
    terms: dict[str, list[_Term]] = defaultdict(list)
    for lora, weight in zip(loras, weights, strict=True):
        for component, layers in by_component(lora, base).items():
            terms[component] += [_Term(lora, layer, weight) for layer in layers]
        warn_if_untrained([layer.up for layer in lora.layers], log)
    changes: dict[LazyTensor, LazyTensor] = {}
    parts = {n: _merged(base if n == WHOLE else base.parts[n], own, dtype, changes, log) for n, own in terms.items()}
    rounded_to = dtype or main_dtype(all_tensors(replace(base, tensors={}, parts=parts))) or FLOAT32
    details: dict[str, object] = {
        "peft_type": "LORA",
        "base": str(base.path),
        "layers": {name or base.path.name: len(own) for name, own in terms.items()},
        "rounding_loss": measured_rounding(changes, rounded_to, log) if measure_rounding else None,
    }
    if list(weights) != [1]:
        details |= {"sources": [str(lora.path) for lora in loras], "weights": list(weights)}
    merged = parts.pop(WHOLE) if WHOLE in parts else replace(base, parts={**base.parts, **parts})
    files = (*base.origin.files, *(lora.path for lora in loras))
    return merged.with_origin(path=loras[-1].path, files=files, details=details)


def _merged(
    stored: Model, terms: Sequence[_Term], dtype: DType | None, changes: dict[LazyTensor, LazyTensor], log: Log
) -> Model:
    plain = plain_base(stored, (), None, log, is_residual=False)
    plain.report(str(stored.path), log)
    modules, tensors = Modules(plain.model), dict(plain.model.tensors)
    placed: dict[str, list[_Term]] = defaultdict(list)
    for term in terms:
        for module, layer in modules.place(term.layer, term.lora):
            if twin := next((other for other in placed[module] if other.lora is term.lora), None):
                raise damaged(term.lora.path, f"changes {module} twice, as {twin.layer.name} and as {layer.name}")
            placed[module].append(term._replace(layer=layer))
    usual = in_usual_dtypes(tensors)
    for module, own in placed.items():
        start = tensors[f"{module}.weight"]
        tensors[f"{module}.weight"] = result = _updated(start, own)
        changes[result] = start
        for lora, layer, weight in own:
            if layer.bias is None:
                continue
            if (bias := tensors.get(f"{module}.bias")) is None or bias.shape != layer.bias.shape:
                message = f"{lora.path} has a bias for {layer.name}, and {stored.path} has none to add that to."
                raise UnsupportedError("unmergeable", message, "Load it over its base instead.", lora.path)
            tensors[f"{module}.bias"] = WeightedSum([(1, bias), (weight * layer.scale, layer.bias)])
    if dtype is None:
        tensors = {name: cast(tensor, usual[name].dtype) for name, tensor in tensors.items()}
    return replace(plain.model, tensors=tensors)


def _updated(start: LazyTensor, terms: Sequence[_Term]) -> LazyTensor:
    products, doras = [], []
    for _, layer, weight in terms:
        product = Product(layer.up, layer.down, layer.scale)
        if layer.magnitude is None:
            products.append(product.times(weight))
        else:
            doras += [(weight, WithRowNorms(LowRankSum(start, [product]), layer.magnitude)), (-weight, start)]
    total = LowRankSum(start, products) if products else start
    return WeightedSum([(1, total), *doras]) if doras else total
