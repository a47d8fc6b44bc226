"""What a layout has to say about tensors that are in a trainer's own form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ckpttools.log import Entry
from ckpttools.tensors.lazy import Tensors

QkvOrder = Literal["grouped", "by-rank"]
RotaryOrder = Literal["halves", "pairs"]


@dataclass(frozen=True)
class Native:
    """None of this shows in the shapes, and a wrong value gives a model that loads and is wrong."""

    trainer: str
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Architecture` that the checkpoint states. A config must agree with them."""
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """Fields that stand only where there is no config."""
    inexpressible: tuple[str, ...] = ()
    """Arguments that change the computation in a way that no supported family has, each with its value."""
    qkv: Literal["grouped", "stacked", "alternating", "by-head"] = "grouped"
    """Each group's queries, key and value; all queries, all keys, all values; those three, row by row; or each
    query head with an equal share of the keys' and the values' rows."""
    rotary: RotaryOrder | None = "halves"
    """Which rows of a head turn together. None where the trainer's code for each family decides."""
    is_up_before_gate: bool = False
    has_norms_minus_one: bool = False
    summed_biases: Tensors = field(default_factory=dict)
    """The sums over the ranks, which stand in for those tensors under a parallel residual."""
    padding_unit: int | None = 1
    """The vocabulary was padded to a multiple of this. None if that is not recorded."""
    least_vocab_size: int = 0
    trained_length: int | None = None
    remarks: tuple[Entry, ...] = ()
    """To tell the user who takes the published form."""

    @property
    def is_described(self) -> bool:
        """True if it records enough for a config, and not only some sizes."""
        return {"heads", "norm_epsilon"} <= self.recorded.keys()
