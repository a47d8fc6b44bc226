"""Joining the slices of tensor parallelism. The files do not record the cuts, but each tensor's place settles them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ckpttools.errors import MismatchError
from ckpttools.log import Log
from ckpttools.models.trainers.names import by_pipeline_place, common_name, is_no_weight
from ckpttools.tensors.axes import concatenated, split
from ckpttools.tensors.lazy import Shape, TensorMap, Tensors
from ckpttools.tensors.stream import same_bits
from ckpttools.tensors.weighted import WeightedSum
from ckpttools.wording import listed

_BY_ROWS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "gate_up_proj")
_BY_COLUMNS = ("o_proj", "down_proj")


class Slices:
    """The state dicts of the tensor-parallel ranks, in order, each with the path that it came from."""

    def __init__(self, ranks: Sequence[Tensors], paths: Sequence[Path]) -> None:
        self._ranks, self._path = ranks, paths[0]
        for rank, path in zip(ranks, paths, strict=True):
            odd = rank.keys() ^ ranks[0].keys() or {n for n, t in rank.items() if t.shape != ranks[0][n].shape}
            if odd := {name for name in odd if not is_no_weight(name)}:
                message = f"{path} is not from the same save as {paths[0]}: they differ in {listed(sorted(odd), 2)}."
                raise MismatchError("stale_shard", message, "Gather the files of one save.", path)
        self._common = {name: common_name(plain) for name, plain in by_pipeline_place(ranks[0]).items()}
        self._shapes = {common: ranks[0][name].shape for name, common in self._common.items() if common}
        self._width = next(
            (shape[0] for name, shape in self._shapes.items() if name.endswith("input_layernorm.weight")), 0
        )

    def joined(self, log: Log, *, qkv_by_rank: bool = False, compare_copies: bool = True) -> TensorMap:
        """Return whole tensors. A projection that each rank fused by itself has all of one part, then the next."""
        if len(self._ranks) == 1:
            return dict(self._ranks[0])
        whole: TensorMap = {}
        unknown, drifted = [], []
        for name, common in self._common.items():
            parts = [rank[name] for rank in self._ranks if name in rank]
            if common is None and not is_no_weight(name):
                unknown.append(name)
                whole |= {f"{name}.slice_{index}": part for index, part in enumerate(parts)}
            elif common and (cut := self._cut(common, qkv_by_rank)):
                axis, sizes = cut
                pieces = [split(part, sizes, axis) if sizes[1:] else [part] for part in parts]
                whole[name] = concatenated([piece for kind in zip(*pieces, strict=True) for piece in kind], axis)
            else:
                whole[name] = parts[0]
                if compare_copies and common and not all(same_bits(parts[0], part) for part in parts[1:]):
                    drifted.append(name)
        if unknown:
            log.warn(
                f"ckpt does not know how {listed(unknown, 3)} was cut, so each rank's slice keeps a name of its own."
            )
        if drifted:
            log.warn(f"The ranks hold different values of {listed(drifted, 3)}; those of {self._path} are used.")
        return whole

    def summed_biases(self) -> TensorMap:
        """Return the sum over the ranks of each bias that follows a projection which was cut by columns."""
        names = (name for name, common in self._common.items() if re.search(r"(o|down)_proj\.bias$", common or ""))
        return {name: WeightedSum([(1, rank[name]) for rank in self._ranks]) for name in names if self._ranks[1:]}

    def _cut(self, common: str, qkv_by_rank: bool) -> tuple[int, list[int]] | None:
        """Return the axis, and the sizes of the parts that each slice has along it. None stands for copies."""
        holder, module, parameter = f".{common}".rsplit(".", 2)
        shape = self._shapes[common]

        def columns_of(other: str) -> int:
            return self._shapes.get(f"{holder[1:]}.{other}.weight", (0, 0))[-1]

        if not shape:
            return None
        if module in ("embed_tokens", "lm_head"):
            return (1, [shape[1]]) if len(shape) == 2 and shape[1] < self._width else (0, [shape[0]])
        if module in _BY_COLUMNS:
            return (1, [shape[1]]) if parameter == "weight" and len(shape) == 2 else None
        if module == "gate_up_proj" and shape[0] == 2 * columns_of("down_proj"):
            return 0, [shape[0] // 2] * 2
        if module == "qkv_proj" and qkv_by_rank:
            return 0, _thirds(shape, columns_of("o_proj"))
        # Latent attention's down projections are whole on each rank under Transformer Engine, and cut otherwise.
        is_cut_latent = {"q_a_proj": columns_of("q_b_proj"), "kv_a_proj_with_mqa": columns_of("kv_b_proj") + 1}
        return (0, [shape[0]]) if module in _BY_ROWS or shape[0] < is_cut_latent.get(module, 0) else None


def is_copy(name: str) -> bool:
    """Return True for a tensor that every rank holds whole. The name may start with its entry in the file."""
    common = common_name(re.sub(r"^model\d*\.", "", name)) or ""
    return bool(re.search(r"norm\.\w+$|^embed_positions|mlp\.gate\.|(o|down)_proj\.bias$", common))


def slices_by_shapes(tensors: Tensors) -> int:
    """Return how many ranks an early Megatron had, given one's tensors. Whole, the attention's output is square."""
    output = next((tensor for name, tensor in tensors.items() if name.endswith("attention.dense.weight")), None)
    return output.shape[0] // output.shape[1] if output and len(output.shape) == 2 and output.numel else 1


def _thirds(shape: Shape, query_rows: int) -> list[int]:
    keys = (shape[0] - query_rows) // 2
    return [query_rows, keys, shape[0] - query_rows - keys] if keys > 0 else [shape[0]]
