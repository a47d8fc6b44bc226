"""LoRA on the fused experts of transformers 5 (`target_parameters`), whether or not the base's files fuse them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpttools.adapters.adapter import Update
from ckpttools.adapters.draft import Draft
from ckpttools.adapters.updates import factors
from ckpttools.errors import UnsupportedError
from ckpttools.layouts.model_config import text_config
from ckpttools.tensors.lazy import Joined, LazyTensor, Window
from ckpttools.tensors.low_rank import LowRankSum, Product
from ckpttools.tensors.matrices import slice_rows
from ckpttools.tensors.strided import Strided

# Keys do not name the parameter. PEFT wraps them in the order that the module defines them, the first innermost.
_DEFINITION_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_HALVES = {"gate_up_proj": ("gate_proj", "up_proj")}
_INPUT_FIRST_FAMILIES = ("gpt_oss", "aria_text", "ergo", "openai_privacy_filter")
_FILES_TRANSPOSE_MEMORY = ("qwen3_vl_moe_text",)


@dataclass(frozen=True)
class _Target:
    name: str
    a: LazyTensor
    b: LazyTensor
    fused: str | None
    separate: list[list[str]]
    """If not fused: for each expert, the matrices whose rows make up its part."""
    experts: int
    matrix_shape: tuple[int, ...]

    @property
    def is_transposed(self) -> bool | None:
        """Whether each expert's product is. None where a square shape cannot tell."""
        return None if len(set(self.matrix_shape)) == 1 else self.b.shape[0] != self.matrix_shape[0]


def targets_experts(module: str, draft: Draft) -> bool:
    return any(name != "weight" for name in draft.adapter.config.parameters_of(module))


def merge_experts(updates: Sequence[Update], draft: Draft) -> None:
    """`updates` are all those of one module."""
    module, config = updates[0].module, draft.adapter.config
    parameters = config.parameters_of(module)
    is_ordered = not parameters[1:] or set(parameters) <= set(_DEFINITION_ORDER)
    if len(parameters) != len(updates) or not is_ordered or config.base_change:
        raise _needs_peft(draft, f"which parameter of {module} each pair of factors belongs to")
    parameters.sort(key=lambda name: _DEFINITION_ORDER.index(name) if name in _DEFINITION_ORDER else 0)
    innermost_first = sorted(updates, key=lambda update: -update.depth)
    targets = [_target(update, name, draft) for update, name in zip(innermost_first, parameters, strict=True)]
    evident = [target.is_transposed for target in targets if target.is_transposed is not None]
    for target in targets:
        if target.is_transposed is not None:
            _merge(target, target.is_transposed, draft)
        else:
            _merge(target, evident[0] if evident else _square_is_transposed(target, draft), draft)


def _target(update: Update, parameter: str, draft: Draft) -> _Target:
    name, (a, b) = f"{update.module}.{parameter}", factors(update, draft)
    if fused := draft.names.find(name):
        shape = draft.tensors[fused].shape
        return _Target(name, a, b, fused, [], shape[0] if len(shape) > 2 else 1, shape[-2:])
    halves = _HALVES.get(parameter, (parameter,))
    separate: list[list[str]] = []
    while draft.names.find(f"{update.module}.{len(separate)}.{halves[0]}.weight"):
        separate.append([draft.require(f"{update.module}.{len(separate)}.{half}.weight") for half in halves])
    if not separate:
        raise draft.absent(name)
    first = [draft.tensors[matrix] for matrix in separate[0]]
    return _Target(name, a, b, None, separate, len(separate), (sum(t.shape[0] for t in first), *first[0].shape[1:]))


def _square_is_transposed(target: _Target, draft: Draft) -> bool:
    family = text_config(draft.config).get("model_type")
    if family in _FILES_TRANSPOSE_MEMORY:
        raise _needs_peft(draft, f"which way round the square matrices of {target.name} are")
    has_experts = target.fused is None or len(draft.tensors[target.fused].shape) > 2
    return has_experts and (draft.adapter.config.release < (0, 19) or family in _INPUT_FIRST_FAMILIES)


def _merge(target: _Target, is_transposed: bool, draft: Draft) -> None:
    a, b, experts = target.a, target.b, target.experts
    rank, surplus = divmod(a.shape[0], experts)
    wanted = (b.shape[0], *a.shape[1:])
    if surplus or target.matrix_shape != (wanted[::-1] if is_transposed else wanted):
        raise draft.misshapen(target.name, (experts, *wanted), (experts, *target.matrix_shape))
    scale = draft.adapter.config.scale(target.name, rank)
    # An expert's rows of A are consecutive, but its columns of B are interleaved with the others'.
    products = [
        Product(Strided(b, e, (b.shape[0], rank), (rank * experts, experts)), slice_rows(a, e * rank, rank), scale)
        for e in range(experts)
    ]
    products = [product.transposed() for product in products] if is_transposed else products
    if target.fused:
        whole = draft.tensors[target.fused]
        matrices = (Window(whole, e * whole.numel // experts, target.matrix_shape) for e in range(experts))
        result = Joined([LowRankSum(matrix, [p]) for matrix, p in zip(matrices, products, strict=True)], whole.shape)
        draft.tensors[target.fused], draft.changes[result] = result, whole
        return
    for names, product in zip(target.separate, products, strict=True):
        first_row = 0
        for name in names:
            matrix = draft.tensors[name]
            if matrix.shape != (shape := (target.matrix_shape[0] // len(names), target.matrix_shape[1])):
                raise draft.misshapen(name, shape, matrix.shape)
            rows = Product(slice_rows(product.left, first_row, shape[0]), product.right, scale)
            draft.tensors[name] = LowRankSum(matrix, [rows])
            draft.changes[draft.tensors[name]] = matrix
            first_row += shape[0]


def _needs_peft(draft: Draft, question: str) -> UnsupportedError:
    path = draft.adapter.checkpoint.path
    return UnsupportedError("needs_peft", f"The files in {path} do not show {question}.", "Add `--use-peft`.", path)
