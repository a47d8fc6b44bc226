"""Building an adapter whose keys are the names in the base's files, from another program's factors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.from_training import PEFT_PREFIX
from ckpttools.adapters.names import BaseNames
from ckpttools.errors import MismatchError, UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.models.config import Config, text_config
from ckpttools.models.families.family import Family
from ckpttools.tensors.axes import concatenated, reshaped, stacked, swapped, unstacked
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import LazyTensor, TensorMap, Tensors
from ckpttools.tensors.matrices import transposed
from ckpttools.tensors.strided import zeros

_EXPERT_MATRICES = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
_ALTERNATING_GATE_AND_UP = ("gpt_oss",)


@dataclass(frozen=True)
class Factors:
    """The update `b @ a` of a matrix that is [out, in]."""

    a: LazyTensor
    b: LazyTensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]

    def transposed(self) -> Factors:
        return Factors(transposed(self.b), transposed(self.a))


def joined_by_rows(blocks: Sequence[Factors | int]) -> Factors:
    """Return one update for a matrix made of blocks of rows. A number stands for so many rows that do not change."""
    pairs = [block for block in blocks if isinstance(block, Factors)]
    rank, done, rows = sum(pair.a.shape[0] for pair in pairs), 0, []
    for block in blocks:
        if isinstance(block, int):
            rows.append(_zeros(block, rank))
            continue
        height, width = block.b.shape
        row = (_zeros(height, done), block.b, _zeros(height, rank - done - width))
        rows.append(concatenated([part for part in row if part.numel], 1) if width < rank else block.b)
        done += width
    return Factors(concatenated([pair.a for pair in pairs], 0), concatenated([row for row in rows if row.numel], 0))


def _zeros(rows: int, columns: int) -> LazyTensor:
    return reshaped(zeros(FLOAT32, rows * columns), (rows, columns))


def _alternating(halves: LazyTensor) -> LazyTensor:
    """Return the rows of the first half and of the second in turn."""
    rows = halves.shape[0]
    return reshaped(swapped(reshaped(halves, (2, rows // 2, halves.numel // rows)), 0, 1), halves.shape)


class Restatement:
    """Collects the new adapter. Experts are given as one matrix each, however the base holds them."""

    def __init__(self, adapter: Adapter, tool: str, own_merge: str, base: Tensors, config: Config) -> None:
        """`own_merge` is the tool's own way to merge, for what ckpt cannot place."""
        self._adapter, self._tool, self._own_merge = adapter, tool, own_merge
        self.base = base
        self.family = str(text_config(config).get("model_type")).removesuffix("_text")
        self.names = BaseNames(base, Family(config), from_memory=False)
        self._tensors: TensorMap = {}
        self._parameters: list[str] = []
        self._fused_factors: dict[str, dict[str, list[Factors]]] = defaultdict(dict)
        self._fused_copies: dict[tuple[str, str], dict[str, LazyTensor]] = defaultdict(dict)

    def require(self, name: str) -> str:
        if (found := self.names.find(name)) is None:
            raise self.misfit(f"it changes {name}, which the base does not have")
        return found

    def add(self, key: str, tensor: LazyTensor) -> None:
        if self._tensors.setdefault(PEFT_PREFIX + key, tensor) is not tensor:
            raise self.misfit(f"two of its tensors would both be {key}")

    def add_factors(self, module: str, factors: Factors) -> None:
        self.add(f"{module}.lora_A.weight", factors.a)
        self.add(f"{module}.lora_B.weight", factors.b)

    def add_stack(self, parameter: str, experts: Sequence[Factors], *, is_inner: bool = False) -> None:
        """Add the updates of a tensor that is [experts, out, in]. PEFT nests a module's first parameter inside."""
        module = parameter.rpartition(".")[0] + (".base_layer" if is_inner else "")
        shapes = {(len(experts), *factors.shape) for factors in experts}
        if shapes != {self.base[parameter].shape}:
            raise self.misshapen(parameter, min(shapes))
        self._parameters.append(parameter)
        self.add_factors(module, Factors(stacked([f.a for f in experts], 0), stacked([f.b for f in experts], 0)))

    def has_experts(self, block: str, role: str) -> bool:
        return bool(self._separate(block, role, "weight") or self.names.find(f"{block}.gate_up_proj"))

    def add_expert_factors(self, block: str, role: str, a: LazyTensor, b: LazyTensor) -> None:
        """Add factors [experts, r, in] and [experts, out, r]. One that has a single expert is shared by all."""
        experts = self.by_expert(block, a, b)
        if names := self._separate(block, role, "weight", len(experts)):
            for name, factors in zip(names, experts, strict=True):
                self.add_factors(name.removesuffix(".weight"), factors)
        else:
            self._fused_factors[block][role] = experts

    def add_expert_copies(self, block: str, role: str, kind: str, tensor: LazyTensor) -> None:
        """Add the whole weights or biases of a layer's experts."""
        if names := self._separate(block, role, kind, tensor.shape[0]):
            for name, own in zip(names, unstacked(tensor, 0), strict=True):
                self.add(name, own)
        else:
            self._fused_copies[block, kind][role] = tensor

    def by_expert(self, module: str, a: LazyTensor, b: LazyTensor) -> list[Factors]:
        is_sound = len(a.shape) == len(b.shape) == 3 and a.shape[1] == b.shape[2] and a.numel and b.numel
        if not is_sound or (a.shape[0] != b.shape[0] and 1 not in (a.shape[0], b.shape[0])):
            raise self.misfit(f"the factors of {module} have shapes {list(a.shape)} and {list(b.shape)}")
        firsts, seconds = unstacked(a, 0), unstacked(b, 0)
        count = max(len(firsts), len(seconds))
        return [Factors(firsts[e % len(firsts)], seconds[e % len(seconds)]) for e in range(count)]

    def adapter(self, scale: float) -> Adapter:
        """Return the result, in which every product is multiplied by `scale`."""
        for block, by_role in self._fused_factors.items():
            self._fuse_factors(block, by_role)
        for (block, kind), copies in self._fused_copies.items():
            self._fuse_copies(block, kind, copies)
        old = self._adapter
        fields = old.config.fields | {"target_modules": None, "target_parameters": self._parameters}
        config = replace(old.config, fields=fields, tool=self._tool, common_scale=scale)
        return replace(old, model=replace(old.model, tensors=self._tensors, roles={}), config=config)

    def misfit(self, evidence: str) -> MismatchError:
        path = self._adapter.model.path
        fix = UseOption("Pass {} the model that it was trained on.", "base")
        return MismatchError(
            "wrong_base",
            f"The {self._tool} adapter in {path} does not fit the base: {evidence}.",
            (fix, f"If this is that model, {self._tool} arranges it in a way of its own: use {self._own_merge}."),
            path,
        )

    def misshapen(self, name: str, wanted: Sequence[int]) -> MismatchError:
        found = list(self.base[name].shape)
        return self.misfit(f"it needs {name} to have shape {list(wanted)}, but the base's is {found}")

    def unsupported(self, what: str) -> UnsupportedError:
        path = self._adapter.model.path
        message = f"The {self._tool} adapter in {path} has {what}."
        return UnsupportedError("unsupported", message, f"Merge it with {self._own_merge}.", path)

    def _separate(self, block: str, role: str, kind: str, count: int | None = None) -> list[str]:
        """Return the name of each expert's own tensor, if the base has them apart. Without `count`, the first."""
        for matrix in _EXPERT_MATRICES[role]:
            if self.names.find(f"{block}.0.{matrix}.{kind}"):
                if count is not None and self.names.find(f"{block}.{count}.{matrix}.{kind}"):
                    raise self.misfit(f"{block} has more experts than the adapter's {count}")
                return [self.require(f"{block}.{e}.{matrix}.{kind}") for e in range(count or 1)]
        return []

    def _fused(self, block: str) -> tuple[str, str, bool]:
        """Return the names of the two fused tensors, and whether their matrices are [in, out]."""
        gate_up, down = (self.require(f"{block}.{name}") for name in ("gate_up_proj", "down_proj"))
        if len(self.base[gate_up].shape) != 3 or len(self.base[down].shape) != 3:
            raise self.misfit(f"{gate_up} is not a stack of experts")
        return gate_up, down, self.base[gate_up].shape[2] == 2 * self.base[down].shape[1]

    def _fuse_factors(self, block: str, by_role: dict[str, list[Factors]]) -> None:
        gate_up, down, is_input_first = self._fused(block)
        stacks = {down: by_role["down"]} if "down" in by_role else {}
        if halves := [by_role[role] for role in ("gate", "up") if role in by_role]:
            if len({(len(half), half[0].shape) for half in halves}) > 1:
                raise self.misfit(f"the gate and up factors of {block} differ in shape")
            stacks[gate_up] = []
            for e, present in enumerate(halves[0]):
                both = joined_by_rows([by_role[r][e] if r in by_role else present.shape[0] for r in ("gate", "up")])
                stacks[gate_up].append(replace(both, b=self._gate_and_up(both.b)))
        for name, experts in stacks.items():
            experts = [factors.transposed() for factors in experts] if is_input_first else experts
            self.add_stack(name, experts, is_inner=name == gate_up and down in stacks)

    def _fuse_copies(self, block: str, kind: str, copies: dict[str, LazyTensor]) -> None:
        gate_up, down, is_input_first = self._fused(block)
        if copies.keys() != _EXPERT_MATRICES.keys() or copies["gate"].shape != copies["up"].shape:
            raise self.unsupported(f"only a part of the fused experts of {block}")
        pairs = zip(unstacked(copies["gate"], 0), unstacked(copies["up"], 0), strict=True)
        both = [self._gate_and_up(concatenated(pair, 0)) for pair in pairs]
        for name, experts in ((gate_up, both), (down, unstacked(copies["down"], 0))):
            experts = list(map(transposed, experts)) if is_input_first and kind == "weight" else experts
            self.add(name if kind == "weight" else self.require(f"{name}_{kind}"), stacked(experts, 0))

    def _gate_and_up(self, halves: LazyTensor) -> LazyTensor:
        return _alternating(halves) if self.family in _ALTERNATING_GATE_AND_UP else halves
