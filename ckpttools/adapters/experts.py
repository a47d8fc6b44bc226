"""LoRA on the fused experts of transformers 5 (`target_parameters`)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpttools.adapters.adapter import Update
from ckpttools.adapters.draft import Draft
from ckpttools.adapters.foreign.unsloth import has_grouped_columns
from ckpttools.adapters.updates import factors
from ckpttools.errors import UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.models.config import text_config
from ckpttools.tensors.axes import reshaped, unstacked
from ckpttools.tensors.lazy import Joined, LazyTensor
from ckpttools.tensors.low_rank import LowRankSum, Product
from ckpttools.tensors.matrices import slice_rows
from ckpttools.tensors.strided import Strided

# Keys do not name the parameter. PEFT wraps them in the order that the module defines them, the first innermost.
_DEFINITION_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_INPUT_FIRST_FAMILIES = ("gpt_oss", "aria_text", "ergo", "openai_privacy_filter")
_FILES_TRANSPOSE_MEMORY = ("qwen3_vl_moe_text",)


@dataclass(frozen=True)
class _Target:
    name: str
    a: LazyTensor
    b: LazyTensor
    fused: str
    """The name that the draft has for it."""
    experts: int
    matrix_shape: tuple[int, ...]

    @property
    def is_transposed(self) -> bool | None:
        """Whether each expert's product is. None where a square shape cannot tell."""
        return None if len(set(self.matrix_shape)) == 1 else self.b.shape[0] != self.matrix_shape[0]


def targets_experts(module: str, draft: Draft) -> bool:
    parameters = draft.parameters_of(module)
    weight = draft.names.find(f"{module}.weight") if parameters else None
    return any(name != "weight" for name in parameters) or bool(weight and len(draft.tensors[weight].shape) == 3)


def merge_experts(updates: Sequence[Update], draft: Draft) -> None:
    """Apply all the updates of one module."""
    module, config = updates[0].module, draft.adapter.config
    parameters = draft.parameters_of(module)
    is_ordered = not parameters[1:] or set(parameters) <= set(_DEFINITION_ORDER)
    if len(parameters) != len(updates) or not is_ordered or config.base_change:
        raise _needs_peft(draft, f"which parameter of {module} each pair of factors belongs to")
    parameters.sort(key=lambda name: _DEFINITION_ORDER.index(name) if name in _DEFINITION_ORDER else 0)
    innermost_first = sorted(updates, key=lambda update: -update.depth)
    if config.tool is not None:
        for update, name in zip(innermost_first, parameters, strict=True):
            _merge_restated(update, f"{module}.{name}", draft)
        return
    targets = [_target(update, name, draft) for update, name in zip(innermost_first, parameters, strict=True)]
    evident = [target.is_transposed for target in targets if target.is_transposed is not None]
    for target in targets:
        if target.is_transposed is not None:
            _merge(target, target.is_transposed, draft)
        else:
            _merge(target, evident[0] if evident else _square_is_transposed(target, draft), draft)


def _target(update: Update, parameter: str, draft: Draft) -> _Target:
    name, (a, b) = f"{update.module}.{parameter}", factors(update, draft)
    shape = draft.tensors[fused := draft.require(name)].shape
    return _Target(name, a, b, fused, shape[0] if len(shape) > 2 else 1, shape[-2:])


def _square_is_transposed(target: _Target, draft: Draft) -> bool:
    family = text_config(draft.config).get("model_type")
    if family in _FILES_TRANSPOSE_MEMORY:
        raise _needs_peft(draft, f"which way round the square matrices of {target.name} are")
    has_experts = len(draft.tensors[target.fused].shape) > 2
    return has_experts and (draft.adapter.config.release < (0, 19) or family in _INPUT_FIRST_FAMILIES)


def _merge(target: _Target, is_transposed: bool, draft: Draft) -> None:
    a, b, experts = target.a, target.b, target.experts
    rank, surplus = divmod(a.shape[0], experts)
    wanted = (b.shape[0], *a.shape[1:])
    if surplus or target.matrix_shape != (wanted[::-1] if is_transposed else wanted):
        raise draft.misshapen(target.name, (experts, *wanted), (experts, *target.matrix_shape))
    scale = draft.adapter.config.scale(target.name, rank)
    # An expert's rows of A are consecutive, but PEFT interleaves its columns of B with the others'.
    parameter = target.name.rpartition(".")[2]
    is_grouped = experts > 1 and has_grouped_columns(draft.adapter, parameter, b, draft.config, draft.log)
    first, step = (rank, 1) if is_grouped else (1, experts)
    columns = [Strided(b, e * first, (b.shape[0], rank), (rank * experts, step)) for e in range(experts)]
    products = [Product(own, slice_rows(a, e * rank, rank), scale) for e, own in enumerate(columns)]
    _add(target.fused, [product.transposed() for product in products] if is_transposed else products, draft)


def _merge_restated(update: Update, name: str, draft: Draft) -> None:
    """Apply another program's factors, which have an axis of experts and fit the base's tensor as it is stored."""
    firsts, seconds = (unstacked(update.parts[f"lora_{factor}.weight"], 0) for factor in "AB")
    scale = draft.adapter.config.scale(name, firsts[0].shape[0])
    _add(draft.require(name), [Product(b, a, scale) for a, b in zip(firsts, seconds, strict=True)], draft)


def _add(name: str, products: Sequence[Product], draft: Draft) -> None:
    whole = draft.tensors[name]
    matrices = unstacked(reshaped(whole, (len(products), *whole.shape[-2:])), 0)
    result = Joined([LowRankSum(matrix, [p]) for matrix, p in zip(matrices, products, strict=True)], whole.shape)
    draft.tensors[name], draft.changes[result] = result, whole


def _needs_peft(draft: Draft, question: str) -> UnsupportedError:
    path = draft.adapter.model.path
    return UnsupportedError(
        "needs_peft", f"The files in {path} do not show {question}.", UseOption("Add {}.", "use_peft"), path
    )
