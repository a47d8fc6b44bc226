"""The rearrangements in transformers' table, over lazy tensors. Each can be undone exactly."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import Config, text_config
from ckpttools.tensors.axes import concatenated, reshaped, split, stacked, swapped, unstacked
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.matrices import append_rows, row_length, slice_rows
from ckpttools.tensors.strided import zeros

Slots = list[list[LazyTensor]]
"""For each pattern of a rule, the tensors that match it: one, or one for each expert."""


@dataclass(frozen=True)
class Step:
    """One step of a rule. `patterns` say what each slot holds, and `targets` are the rule's."""

    settings: dict[str, Any]
    patterns: list[str]
    targets: list[str]
    config: Config

    @property
    def is_known(self) -> bool:
        return self.settings["kind"] in _STEPS

    def apply(self, slots: Slots) -> Slots:
        """Raises `ValueError` if the tensors' shapes or the config do not allow it."""
        return _STEPS[self.settings["kind"]][0](self, slots)

    def undo(self, slots: Slots, before: Slots) -> Slots:
        """Return what gives `slots`, arranged as `before` was."""
        return _STEPS[self.settings["kind"]][1](self, slots, before)

    @property
    def axis(self) -> int:
        return int(self.settings.get("dim", 0))

    def size(self, key: str) -> int:
        """Return a size from the language model's config."""
        if type(value := text_config(self.config).get(key)) is not int or value < 1:
            raise ValueError(f"the config gives no {key}")
        return value


def _each(slots: Slots, change: Callable[[LazyTensor], LazyTensor]) -> Slots:
    return [list(map(change, slot)) for slot in slots]


def _stack(step: Step, slots: Slots, _: Slots | None = None) -> Slots:
    return [[stacked(slot, step.axis)] for slot in slots]


def _unstack(step: Step, slots: Slots, _: Slots | None = None) -> Slots:
    return [unstacked(slot[0], step.axis) for slot in slots]


def _join(step: Step, slots: Slots, _: Slots | None = None) -> Slots:
    return [[concatenated([tensor for slot in slots for tensor in slot], step.axis)]]


def _unjoin(step: Step, slots: Slots, before: Slots) -> Slots:
    parts = iter(split(slots[0][0], [tensor.shape[step.axis] for slot in before for tensor in slot], step.axis))
    return [[next(parts) for _ in slot] for slot in before]


def _chunk(step: Step, slots: Slots) -> Slots:
    attribute = step.settings.get("num_shards_attribute")
    count, tensor = text_config(step.config).get(attribute) if attribute else len(step.targets), slots[0][0]
    length = tensor.shape[step.axis]
    if type(count) is not int or count < 1 or (each := -(-length // count)) * (count - 1) >= length:
        raise ValueError(f"{tensor!r} has no {count} parts")
    parts = split(tensor, [each] * (count - 1) + [length - each * (count - 1)], step.axis)  # As `torch.chunk` does.
    return [parts] if attribute else [[part] for part in parts]


def _split(step: Step, slots: Slots) -> Slots:
    """Cut a fused projection. transformers takes the sizes from the built model, and these are the same."""
    tensor, modules = slots[0][0], [target.removesuffix(".weight").rpartition(".")[2] for target in step.targets]
    if modules == ["q_proj", "k_proj", "v_proj"]:
        heads = [step.size("num_attention_heads"), *[step.size("num_key_value_heads")] * 2]
        sizes = [count * (tensor.shape[step.axis] // sum(heads)) for count in heads]
    elif modules == ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]:
        value_heads = step.size("linear_num_value_heads")
        keys = step.size("linear_num_key_heads") * step.size("linear_key_head_dim")
        values = value_heads * step.size("linear_value_head_dim")
        sizes = [2 * keys + values, values, value_heads, value_heads]
    else:
        raise ValueError(f"the sizes of {modules} are not known")
    if sum(sizes) != tensor.shape[step.axis]:
        raise ValueError(f"{tensor!r} has no parts of {sizes}")
    return [[part] for part in split(tensor, sizes, step.axis)]


def _fuse_sets(step: Step, slots: Slots, before: Slots | None = None) -> Slots:
    """Deal the experts into sets, such as for text and for images, and fuse the projections of each set."""
    count = len(step.targets if before is None else before)
    each, rest = divmod(len(slots[0]), count)
    if rest:
        raise ValueError(f"the experts make no {count} equal sets")
    stacks = ([stacked(s[n * each : (n + 1) * each], step.settings["stack_dim"]) for s in slots] for n in range(count))
    return [[concatenated(projections, step.settings["concat_dim"])] for projections in stacks]


def _unfuse_sets(step: Step, slots: Slots, before: Slots | None = None) -> Slots:
    count, axis = len(step.targets if before is None else before), step.settings["concat_dim"]
    sets = [split(fused, [fused.shape[axis] // count] * count, axis) for (fused,) in slots]
    return [[e for parts in sets for e in unstacked(parts[n], step.settings["stack_dim"])] for n in range(count)]


def _fit_rows(step: Step, slots: Slots) -> Slots:
    """Cut the padding off a head, or add it."""
    head = slots[0][0]
    if not step.settings["inverse"]:
        return [[slice_rows(head, 0, min(head.shape[0], step.size("unpadded_vocab_size")))]]
    padding = step.size("vocab_size") - head.shape[0]
    return [[append_rows(head, zeros(head.dtype, row_length(head)), padding) if padding > 0 else head]]


def _restore_rows(_: Step, slots: Slots, before: Slots) -> Slots:
    head, old = slots[0][0], before[0][0]
    if head.shape[0] >= old.shape[0]:
        return slots
    return [[concatenated([head, slice_rows(old, head.shape[0], old.shape[0] - head.shape[0])], 0)]]


def _transpose(step: Step, slots: Slots) -> Slots:
    # With `check_dims`, transformers turns only a tensor of the wrong shape, which the files alone do not show.
    turn = not step.settings.get("check_dims")
    return _each(slots, lambda t: swapped(t, step.settings["dim0"], step.settings["dim1"]) if turn else t)


def _untranspose(step: Step, slots: Slots, before: Slots) -> Slots:
    turn = not step.settings.get("check_dims") or slots[0][0].shape != before[0][0].shape
    return _each(slots, lambda t: swapped(t, step.settings["dim0"], step.settings["dim1"]) if turn else t)


def _interleaved(tensor: LazyTensor, axis: int, groups: int, *, from_halves: bool) -> LazyTensor:
    """Within each group along the axis, turn alternating elements into two halves, or the reverse."""
    axis %= len(tensor.shape)
    half, rest = divmod(tensor.shape[axis], 2 * groups)
    if rest:
        raise ValueError(f"{tensor!r} has no {groups} groups of pairs")
    inner = (2, half) if from_halves else (half, 2)
    parts = reshaped(tensor, (*tensor.shape[:axis], groups, *inner, *tensor.shape[axis + 1 :]))
    return reshaped(swapped(parts, axis + 1, axis + 2), tensor.shape)


def _interleave(step: Step, slots: Slots, before: Slots | None = None) -> Slots:
    from_halves = bool(step.settings.get("inverse")) == (before is None)
    return _each(slots, lambda tensor: _interleaved(tensor, step.axis, 1, from_halves=from_halves))


def _permute_for_rope(step: Step, slots: Slots, before: Slots | None = None) -> Slots:
    config = mapping_of(step.config.get(step.settings.get("subconfig_key", ""))) or step.config
    heads = next((config[key] for key in ("num_attention_heads", "num_heads") if key in config), None)
    if type(heads) is not int or heads < 1:
        raise ValueError("the config gives no number of attention heads")
    from_halves, only = bool(step.settings.get("inverse")) == (before is None), step.settings.get("permute_layer_names")
    return [
        [_interleaved(t, 0, heads, from_halves=from_halves) for t in slot]
        if only is None or any(name in pattern for name in only)
        else slot
        for pattern, slot in zip(step.patterns, slots, strict=True)
    ]


def _flatten_kernel(step: Step, slots: Slots) -> Slots:
    return _each(slots, lambda tensor: reshaped(tensor, (tensor.shape[0], tensor.numel // tensor.shape[0])))


def _unflatten_kernel(step: Step, slots: Slots) -> Slots:
    kernel = (step.settings["in_channels"], *step.settings["kernel_size"])
    return _each(slots, lambda tensor: reshaped(tensor, (tensor.shape[0], *kernel)))


def _as_before(step: Step, slots: Slots, before: Slots) -> Slots:
    return [[reshaped(slots[0][0], before[0][0].shape)]]


_STEPS: dict[str, tuple[Callable[[Step, Slots], Slots], Callable[[Step, Slots, Slots], Slots]]] = {
    "MergeModulelist": (_stack, _unstack),
    "SplitModulelist": (_unstack, _stack),
    "Concatenate": (_join, _unjoin),
    "Chunk": (_chunk, _join),
    "Split": (_split, _join),
    "ErnieFuseAndSplitTextVisionExperts": (_fuse_sets, _unfuse_sets),
    "ErnieSplitAndDecoupleTextVisionExperts": (_unfuse_sets, _fuse_sets),
    "Inkling2UnpadVocab": (_fit_rows, _restore_rows),
    "Transpose": (_transpose, _untranspose),
    "Interleave": (_interleave, _interleave),
    "PermuteForRope": (_permute_for_rope, _permute_for_rope),
    "Conv3dToLinear": (_flatten_kernel, _as_before),
    "LinearToConv3d": (_unflatten_kernel, _as_before),
}
