"""One module's update applied to its weight and bias: LoRA, DoRA, IA3 and trainable tokens."""

from __future__ import annotations

from ckpttools.adapters.adapter import TOKEN_ROWS, Update
from ckpttools.adapters.config import KEEP_AS_ADAPTER
from ckpttools.adapters.draft import Draft
from ckpttools.adapters.initial_weights import initial_removal
from ckpttools.errors import CkptError, UnsupportedError, damaged
from ckpttools.fixes import UseOption
from ckpttools.models.config import CONV1D_FAMILIES, CONV1D_MODULES, text_config
from ckpttools.tensors.lazy import LazyTensor, Window
from ckpttools.tensors.low_rank import LowRankSum, Product
from ckpttools.tensors.matrices import (
    Added,
    Divided,
    Multiplied,
    WithRowNorms,
    replace_rows,
    row_length,
    scaled,
    transposed,
)
from ckpttools.tensors.reductions import column_norms

_LINEAR, _EMBEDDING = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
_MAGNITUDE, _BIAS, _IA3 = "lora_magnitude_vector", "lora_B.bias", "ia3_l"


def factors(update: Update, draft: Draft) -> tuple[LazyTensor, LazyTensor]:
    """Return the factors A and B."""
    names = _EMBEDDING if update.parts.keys() & set(_EMBEDDING) else _LINEAR
    path = draft.adapter.model.path
    if lacking := [name for name in names if name not in update.parts]:
        raise damaged(path, f"has no {update.module}.{lacking[0]}, though it has the rest of that layer")
    if surplus := update.parts.keys() - {*names, _MAGNITUDE, _BIAS, TOKEN_ROWS}:
        raise damaged(path, f"has {update.module}.{min(surplus)} beside factors of another kind")
    a, b = (update.parts[name] for name in names)
    if len(a.shape) > 2 and len(b.shape) > 2 and b.shape[1] < a.shape[0]:
        raise _unmergeable(draft, f"{update.module} is a grouped convolution, and its update mixes the groups")
    if len(a.shape) < 2 or len(b.shape) < 2 or not a.numel or row_length(b) != a.shape[0]:
        raise damaged(path, f"has factors of shapes {list(a.shape)} and {list(b.shape)} for {update.module}")
    return a, b


def rows_needed(update: Update, draft: Draft) -> int | None:
    """Return the rows of an embedding or a head, as the update's shapes show them. Trainable tokens do not."""
    if not update.parts.keys() - {TOKEN_ROWS}:
        return None
    if _IA3 in update.parts:
        return update.parts[_IA3].shape[0] if update.parts[_IA3].shape[0] > 1 else None
    a, b = factors(update, draft)
    return a.shape[1] if _EMBEDDING[0] in update.parts else b.shape[0]


def token_indices(update: Update, draft: Draft) -> list[int]:
    rows = update.parts.get(TOKEN_ROWS)
    return [] if rows is None else draft.adapter.config.token_indices(update.module, rows.shape[0])


def updated_weight(weight: LazyTensor, name: str, update: Update, draft: Draft, *, is_residual: bool) -> LazyTensor:
    """Apply an update to the base's weight `name`. `is_residual` says that what the initialisation took out is gone."""
    if (rows := update.parts.get(TOKEN_ROWS)) is not None:
        indices = token_indices(update, draft)
        if rows.shape[1:] != weight.shape[1:] or max(indices) >= weight.shape[0]:
            raise draft.misshapen(name, (max(weight.shape[0], max(indices) + 1), *rows.shape[1:]), weight.shape)
        weight = replace_rows(weight, indices, rows)
        if len(update.parts) == 1:
            return weight
    is_transposed = _EMBEDDING[0] in update.parts or _is_conv1d(name, update, draft)
    if update.parts.keys() == {_IA3}:
        return _scaled_by_ia3(weight, name, update.parts[_IA3], is_transposed, draft)
    a, b = factors(update, draft)
    wanted = (b.shape[0], *a.shape[1:])
    if weight.shape != (wanted[::-1] if is_transposed else wanted):
        raise draft.misshapen(name, wanted[::-1] if is_transposed else wanted, weight.shape)
    config, products = draft.adapter.config, [Product(b, a, _scale(update, a.shape[0], draft))]
    if not is_residual:
        products += removals(transposed(weight) if is_transposed else weight, update, draft)
    result: LazyTensor = LowRankSum(weight, [p.transposed() for p in products] if is_transposed else products)
    magnitude = update.parts.get(_MAGNITUDE)
    if (magnitude is None and config.fields.get("use_dora")) or (magnitude and magnitude.numel != wanted[0]):
        raise damaged(draft.adapter.model.path, f"lacks the {wanted[0]} DoRA magnitudes of {update.module}")
    if magnitude and is_transposed:
        result = Multiplied(result, Divided(Window(magnitude, 0, (1, wanted[0])), column_norms(result)))
    elif magnitude:
        result = WithRowNorms(result, Window(magnitude, 0, wanted[:1]))
    draft.changes[result] = weight
    return result


def removals(weight: LazyTensor, update: Update, draft: Draft) -> list[Product]:
    """Return what the initialisation took out of `weight`, which is [out, in]. Only linear layers have that."""
    init = draft.adapter.config.base_change
    if init is None or _LINEAR[0] not in update.parts or len(weight.shape) != 2:
        return []
    rank = factors(update, draft)[0].shape[0]
    return [initial_removal(weight, init, rank, _scale(update, rank, draft))]


def updated_bias(bias: LazyTensor | None, update: Update, draft: Draft) -> LazyTensor | None:
    if (extra := update.parts.get(_BIAS)) is not None:
        if bias is None:
            raise _unmergeable(draft, f"it was trained with lora_bias, and {update.module} has no bias to add that to")
        if extra.shape != bias.shape:
            raise draft.misshapen(f"{update.module}.bias", extra.shape, bias.shape)
        return Added(bias, scaled(extra, _scale(update, factors(update, draft)[0].shape[0], draft)))
    vector = update.parts.get(_IA3)
    if bias is not None and vector is not None and vector.shape == (bias.numel, 1):
        return Multiplied(bias, vector)
    return bias


def _scale(update: Update, rank: int, draft: Draft) -> float:
    config = draft.adapter.config
    parameters = draft.parameters_of(update.module)
    return config.scale(f"{update.module}.{parameters[0]}" if parameters else update.module, rank)


def _scaled_by_ia3(weight: LazyTensor, name: str, vector: LazyTensor, is_transposed: bool, draft: Draft) -> LazyTensor:
    if len(vector.shape) != 2 or len(weight.shape) != 2:
        message = f"{draft.adapter.model.path} has IA3 on the convolution {name}, which has no streaming merge."
        raise UnsupportedError("needs_peft", message, UseOption("Add {}.", "use_peft"), draft.adapter.model.path)
    vector = Window(vector, 0, vector.shape[::-1]) if is_transposed else vector
    if vector.shape not in ((weight.shape[0], 1), (1, weight.shape[1])):
        wanted = [size if size > 1 else have for size, have in zip(vector.shape, weight.shape, strict=True)]
        raise draft.misshapen(name, wanted, weight.shape)
    return Multiplied(weight, vector)


def _is_conv1d(name: str, update: Update, draft: Draft) -> bool:
    """Return True for a layer that stores [in, out]. PEFT's `fan_in_fan_out` is only that of the last it wrapped."""
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    if name not in draft.tensors or len(draft.tensors[name].shape) != 2 or draft.parameters_of(update.module):
        return False
    is_gpt2_layer = leaf in CONV1D_MODULES
    # A bias beside a matrix that is not square shows which axis is the output.
    for module in (leaf, *(CONV1D_MODULES if is_gpt2_layer else ())):
        weight, bias = (draft.tensors.get(f"{parent}.{module}.{part}") for part in ("weight", "bias"))
        if weight and bias and len(weight.shape) == 2 and weight.shape[0] != weight.shape[1]:
            return bias.numel == weight.shape[1]
    is_stated = bool(draft.adapter.config.fields.get("fan_in_fan_out"))
    return is_gpt2_layer and (is_stated or text_config(draft.config).get("model_type") in CONV1D_FAMILIES)


def _unmergeable(draft: Draft, reason: str) -> CkptError:
    path = draft.adapter.model.path
    return UnsupportedError("unmergeable", f"The adapter in {path} cannot be merged: {reason}.", KEEP_AS_ADAPTER, path)
